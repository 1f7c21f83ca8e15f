"""A repeated call skips its function's body, and must still give what the body would."""

import weakref

import pytest
import reference
import torch
from checks import FP32, assert_same_bits, assert_within

import oneflash
from flash_attn import flash_attn_func, flash_attn_with_kvcache
from oneflash import _attention
from oneflash._torch import dispatch

pytestmark = pytest.mark.per_device


def by_the_body(function, *args, **kwargs):
    return function.__wrapped__(*args, **kwargs)


def test_only_the_first_call_runs_the_body(target, monkeypatch):
    inputs = [target.qkv(None, 20, 20, 2, 2, 64) for _ in range(3)]
    offsets = target.offsets([5, 15])
    expected = [
        by_the_body(oneflash.varlen_attention, *x, offsets, return_lse=True) for x in inputs
    ]
    for each, (out, lse) in zip(inputs, expected):
        found = oneflash.varlen_attention(*each, offsets, return_lse=True)
        monkeypatch.setattr(_attention, "attend", None)
        assert_same_bits("out", found[0], out)
        assert_same_bits("lse", found[1], lse)


def test_arguments_that_were_one_tensor_may_differ_later(target):
    q, k, v = target.qkv(1, 20, 20, 2, 2, 64)
    for inputs in [(q, q, q), (q, k, k), (q, k, v), (k, k, v), (v, v, v)] * 2:
        expected = by_the_body(oneflash.attention, *inputs)
        assert_same_bits("out", oneflash.attention(*inputs), expected)


def test_values_that_the_body_reads_are_read_again(target):
    inputs = target.qkv(1, 20, 20, 2, 2, 64)
    scale, left, window = torch.tensor(0.1), torch.tensor(1), [1, 0]
    for _ in range(3):
        for options in (dict(scale=scale), dict(window=(left, 0)), dict(window=window)):
            expected = by_the_body(oneflash.attention, *inputs, **options)
            assert_same_bits("out", oneflash.attention(*inputs, **options), expected)
        scale, left, window[0] = scale.mul_(2), left.add_(3), window[0] + 3


@pytest.mark.parametrize("route", ["attention", "sdpa"])
def test_steps_over_a_growing_cache_are_prepared_once(target, monkeypatch, route):
    # A call is prepared for torch's order of kernels, which its first call on a GPU may change.
    torch.nn.functional.scaled_dot_product_attention(*target.qkv(1, 2, 2, 2, 2, 64))
    made, prepare = [], dispatch.prepare
    monkeypatch.setattr(dispatch, "prepare", lambda *all: made.append(all) or prepare(*all))

    def attend(q, k, v, mask):
        if route == "attention":
            return oneflash.attention(q, k, v, mask=mask)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return oneflash.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(
            1, 2
        )

    for keys in (5, 6, 900, 1, 7):
        inputs = target.qkv(2, 1, keys, 4, 2, 64, dtype=FP32)
        mask = target.randn(2, 1, 1, keys) > -1
        expected, _ = reference.attention(*(x.double() for x in inputs), mask=mask)
        assert_within("out", attend(*inputs, mask), expected, 1e-3)
    assert len(made) == 1
    with pytest.raises(ValueError, match=r"(value|v) has shape"):
        attend(*inputs[:2], inputs[2][:, :3], mask)


def test_an_error_in_a_repeated_call_has_the_callers_names(target, monkeypatch):
    monkeypatch.setenv("ONEFLASH_CHECK", "1")
    inputs = target.qkv(2, 1, 20, 2, 2, 64)
    for _ in range(2):
        oneflash.cache_attention(*inputs, target.ints([5, 9]))
    with pytest.raises(RuntimeError, match=r"^cache_seqlens"):
        oneflash.cache_attention(*inputs, target.ints([5, -9]))


def test_tensors_that_the_body_makes_are_made_again(target):
    q, k, v = target.qkv(2, 1, 20, 2, 2, 64)
    slopes = target.randn(2)  # flash-attn's functions convert it to float32
    for length in (5, 5, 9):
        options = dict(cache_seqlens=length, alibi_slopes=slopes.mul_(2))
        expected = by_the_body(flash_attn_with_kvcache, q, k, v, **options)
        assert_same_bits("out", flash_attn_with_kvcache(q, k, v, **options), expected)
    first, second, third = (flash_attn_func(k, k, v, 0.5) for _ in range(3))
    assert not (torch.equal(first, second) or torch.equal(second, third))


def test_what_changes_around_a_call_is_noticed(target, monkeypatch):
    q, k, v = target.qkv(1, 20, 20, 2, 2, 64, dtype=FP32)
    for _ in range(2):
        assert flash_attn_func(q, k, v).dtype == FP32
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(target.device, dtype):
                assert flash_attn_func(q, k, v).dtype == dtype
    monkeypatch.setenv("ONEFLASH_FORCE_TORCH", "1")
    with oneflash.record_plans() as plans:
        flash_attn_func(q, k, v)
    assert [plan.backend for plan in plans] == ["torch"]


def test_no_tensor_is_kept_alive(target):
    inputs = [x.clone() for x in target.qkv(1, 20, 20, 2, 2, 64)]
    for _ in range(2):
        oneflash.attention(inputs[0].requires_grad_(), *inputs[1:]).sum().backward()
        oneflash.scaled_dot_product_attention(*(x[0] for x in inputs)).sum().backward()
    references = list(map(weakref.ref, inputs))
    del inputs
    assert [each() for each in references] == [None] * 3
