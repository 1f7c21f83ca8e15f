"""return_max_scores: each row's largest score."""

import math

import numpy
import pytest
import reference
import torch
from checks import BF16, CAUSAL, FP8, FP16, FP32, assert_max_scores, assert_same_bits, cases
from inputs import OPTIONS, make_cache, make_option, new_keys, rotary
from plans import launches, plans_of

import oneflash


def check_max(entry, *inputs, **options):
    out, largest = getattr(oneflash, entry)(*inputs, return_max_scores=True, **options)
    assert_max_scores(largest, entry, inputs, options)
    return out, largest


@CAUSAL
@cases("dtype", [BF16, FP16, FP32, FP8])
@cases("queries,keys,dim", [(1, 700, 64), (150, 90, 128), (70, 200, 19), (5, 70, 300), (3, 0, 8)])
def test_dense(target, queries, keys, dim, dtype, causal):
    check_max("attention", *target.qkv(2, queries, keys, 4, 2, dim, dtype=dtype), causal=causal)


@cases("name", [name for name in OPTIONS if name != "lse"])
@cases("scale", [None, -0.2, 0.0])
def test_with_each_option(target, name, scale):
    inputs = target.qkv(2, 140, 200, 2, 1, 64, dtype=FP16)
    options = make_option(target, name, 2, 140, 200, 2)
    check_max("attention", *inputs, scale=scale, window=(90, 20), **options)


def test_packed_with_rows_of_no_sequence(target):
    offsets = target.offsets([70, 0, 133, 9]), target.offsets([20, 5, 140, 0])
    _, largest = check_max("varlen_attention", *target.qkv(None, 220, 170, 2, 2, 64), *offsets)
    assert (largest[:, 203:] == -math.inf).all()


@cases("page", [None, 5])
@cases("rotates", [False, True])
def test_a_cache_with_new_keys(target, page, rotates):
    (*caches, lengths), options = make_cache(target, [300, 17], 320, page, 1, 64, FP16, room=3)
    options.update(new_keys(target, 2, 3, 1, 64, dtype=FP16), causal=True)
    options.update(rotary(target, 320, 32, FP16) if rotates else {})
    q, copies = target.randn(2, 3, 4, 64, dtype=FP16), [x.clone() for x in caches]
    out, _ = check_max("cache_attention", q, *caches, lengths, **options)
    assert_same_bits("out", out, oneflash.cache_attention(q, *copies, lengths, **options))
    torch.testing.assert_close(caches, copies, rtol=0, atol=0, equal_nan=True)


def test_qv_and_descales(target):
    descales = {f"{x}_descale": torch.rand(2, 2, device=target.device) + 0.5 for x in "qkv"}
    inputs = target.qkv(2, 20, 90, 4, 2, 32, 80)
    check_max("attention", *inputs, qv=target.randn(2, 20, 4, 80), **descales)


def test_a_nan_shows_and_the_least_float_stays(target):
    q, k, v = target.qkv(1, 3, 200, 2, 2, 32)
    k[0, 130, 1] = math.nan
    bias = torch.zeros(3, 1, device=target.device)
    bias[1] = torch.finfo(FP32).min
    _, largest = oneflash.attention(q, k, v, bias=bias, return_max_scores=True)
    assert largest[0, 1].isnan().all()
    assert largest[0, 0].isfinite().all()
    assert largest[0, 0, 1] == torch.finfo(FP32).min


@pytest.mark.per_device
def test_it_changes_nothing_else(target):
    inputs = [x.requires_grad_() for x in target.qkv(2, 70, 70, 2, 2, 32)]
    results = []
    for wanted in (False, True):
        torch.manual_seed(1)
        out, lse, *largest = oneflash.attention(
            *inputs, dropout=0.2, deterministic=True, return_lse=True, return_max_scores=wanted
        )
        results.append((out, lse, *torch.autograd.grad(out.sum(), inputs), torch.rand(1)))
    assert not largest[0].requires_grad
    assert all(map(torch.equal, *results))


@pytest.mark.per_device
def test_into_out_and_heads_first(target):
    q, k, v = target.qkv(2, 30, 40, 2, 2, 32)
    _, expected = check_max("attention", q, k, v)
    swapped = [x.transpose(1, 2) for x in (q, k, v)]
    buffer = torch.empty_like(swapped[0])
    out, largest = oneflash.attention(*swapped, layout="bhsd", out=buffer, return_max_scores=True)
    assert out is buffer
    assert torch.equal(largest, expected)


@pytest.mark.per_device
@pytest.mark.large
@pytest.mark.unguarded
@pytest.mark.filterwarnings("ignore")
def test_under_transforms(target):
    def attend(q, k, v):
        return oneflash.attention(q, k, v, causal=True, return_max_scores=True)

    inputs = tuple(target.qkv(2, 30, 40, 2, 1, 32, dtype=FP32))
    expected = attend(*inputs)[1]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out, largest = compiled(inputs[0].clone().requires_grad_(), *inputs[1:])
    assert out.requires_grad
    assert not largest.requires_grad
    mapped = torch.func.vmap(attend)(*(x[:, None] for x in inputs))[1][:, 0]
    _, _, beside_tangent = torch.func.jvp(attend, inputs, inputs, has_aux=True)
    for found in (largest, mapped, beside_tangent):
        torch.testing.assert_close(found, expected)


def test_a_gpu_takes_a_kernel_of_its_own(target):
    inputs = target.qkv(1, 70, 70, 1, 1, 64, dtype=FP16)
    _, second = plans_of(lambda: oneflash.attention(*inputs, return_max_scores=True))
    assert second.features == ("max_scores",)
    assert target.backend == "cpu" or launches(second, "max_scores")


def test_numpy():
    q, k, v = numpy.random.standard_normal((3, 2, 50, 2, 16)).astype("float32")
    _, _, largest = oneflash.attention(q, k, v, return_lse=True, return_max_scores=True)
    exact = reference.attention(*map(torch.from_numpy, (q, k, v)), largest=True)[1]
    numpy.testing.assert_allclose(largest, exact, atol=1e-5)
