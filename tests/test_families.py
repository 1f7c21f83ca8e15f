"""Small calls that together reach every family of GPU kernels, few enough for a sanitizer."""

import itertools
from functools import partial

import pytest
import test_layer_kernels
import torch
from checks import BF16, FP8, FP16, FP32, assert_within, cases, check, check_cache
from inputs import key_lists, latent, make_cache
from plans import check_plans, launches
from targets import allocate_with
from test_max_scores import check_max
from test_tangents import check_tangents
from test_wide_heads import split_wide_keys

import oneflash


def small(target, dim=64, **options):
    check(*target.qkv(1, 70, 90, 2, 1, dim, dtype=FP16), causal=True, **options)


def packed(target):
    check(*target.qkv(None, 90, 90, 1, 1, 59), target.offsets([70, 20]))


def with_options(target):
    mask, bias, sinks = target.randn(70, 90) < 0.5, target.randn(1, 2, 1, 90), target.randn(2)
    small(target, mask=mask, bias=bias, sinks=sinks, dropout=0.2, deterministic=True)


def capped_bias(target):
    small(target, bias=target.randn(70, 90), softcap=9.0)


def shared_bias(target):
    check(*target.qkv(2, 70, 96, 1, 1, 64), bias=target.randn(1, 1, 70, 96))


def padding_bias(target):
    bias = (target.ints([list(range(300))]) > 200) * -1e38
    check(*target.qkv(1, 70, 300, 2, 1, 64), bias=bias, learned=())


def fused(target):
    inputs = target.qkv(1, 260, 300, 2, 1, 64, dtype=FP16)
    check_plans(lambda plan: launches(plan, "sm90_fused"), check, *inputs)


def many_heads(target):
    batch = 2 if target.chip else 40
    check(*target.qkv(batch, 128, 20, 8, 8, 128))
    check(*target.qkv(batch, 250, 20, 8, 1, 64, dtype=FP8), backward=False)


def one_key_head(target):
    check_plans(
        lambda plan: plan.gqa_splits == 3, check, *target.qkv(1, 300, 100, 6, 1, 64), most=1
    )


def split_keys(target):
    def is_split(plan):
        return plan.packed_heads > 1 and plan.splits != 1

    inputs = target.qkv(1, 9, 1100, 3, 1, 64, dtype=FP16)
    check_plans(is_split, check, *inputs, backward=False, most=1)
    cache, where = make_cache(target, [1100, 9], 1100, 1, 1, 64)
    check_plans(is_split, check_cache, target.randn(2, 9, 3, 64), *cache, **where, most=1)


def mma_kernels(target):
    for family, dtype in itertools.product(("mma_short", "mma_f"), (BF16, FP16)):
        for backward in (False, True):
            inputs = target.qkv(1, 20, 20, 1, 1, 32, dtype=dtype)
            check_plans(partial(launches, text=family), check, *inputs, backward=backward, most=1)
    check(*target.qkv(1, 20, 20, 1, 1, 32, dtype=FP32))


def widening_fp8(target):
    check(*target.qkv(1, 70, 90, 2, 1, 64, dtype=FP8), backward=False)


def carrying_fp8(target):
    check(*target.qkv(1, 70, 2100, 1, 1, 256, dtype=FP8), backward=False)


def appending(target, family, queries=1, dtype=BF16, **options):
    q, k, v = target.qkv(2, queries, 600, 4, 2, 64, dtype=dtype)
    _, options["k"], options["v"] = target.qkv(2, 1, queries, 4, 2, 64, dtype=dtype)
    arguments = q, k, v, target.ints([500, 3])
    check_plans(partial(launches, text=family), check_cache, *arguments, **options, most=1)


def decoding(target):
    for dtype in (BF16, FP16):
        appending(target, "decode", dtype=dtype)
        arguments = (
            target.randn(3, 4, 64, dtype=dtype),
            *make_cache(target, [500, 3], 500, None, 1, 64, dtype)[0],
        )
        check_plans(
            partial(launches, text="decode"),
            check_cache,
            *arguments,
            cu_seqlens_q=target.offsets([1, 2]),
        )
    appending(target, "decode", softcap=9.0, mask=target.randn(1, 600) > -1)
    q, k, v = target.qkv(1, 1, 70, 2, 1, 64, 512)
    check_cache(q, k, v, None, qv=target.randn(1, 1, 2, 512))


def one_token(target):
    check_cache(*target.qkv(1, 1, 600, 4, 1, 64), None)


def max_scores(target):
    for dtype in (BF16, FP16, FP32):
        check_max("attention", *target.qkv(1, 70, 90, 2, 1, 64, dtype=dtype), causal=True)


def wide(target):
    check(*latent(target, 1, 70, 90, 1), causal=True)
    split_wide_keys(target)


def listed_keys(target):
    indices = key_lists(target, (1, 2, 70), 90)
    check(*latent(target, 1, 2, 90, 8), indices=indices)
    if target.backend != "sm90":
        options = dict(indices=indices, bias=target.randn(2, 90), deterministic=True)
        check(*target.qkv(1, 2, 90, 4, 1, 64), **options)
    if target.backend == "simt":
        check_max("attention", *target.qkv(1, 2, 90, 4, 1, 64), indices=indices)


def sorted_lists(target):
    keys = 400 if target.chip else 40_000  # whose gradients outgrow L2
    inputs, indices = target.qkv(1, 2, keys, 4, 1, 128), key_lists(target, (1, 2, 300), keys)
    check_plans(partial(launches, text="sort_lists"), check, *inputs, indices=indices)


def tangents(target):
    check_tangents(*target.qkv(1, 70, 90, 2, 1, 128), causal=True)


def fine_mask(target):
    mask = oneflash.BlockMask.from_blocks(target.ints([[0], [3]]), 100, 250, block_size=64)
    check(*target.qkv(1, 100, 250, 1, 1, 64), mask=mask)


def merging(target):
    outs, lses = target.randn(2, 1, 5, 3, 8, dtype=FP32), target.randn(2, 1, 3, 5, dtype=FP32)
    expected = (lses.softmax(0).mT[..., None] * outs).sum(0)
    assert_within("out", oneflash.merge(outs, lses)[0], expected, 1e-5)


# The back end, a chip on which the emulator takes the call, and the call. tests/emulator checks
# that no family is missing.
CALLS = {
    "sm90": ("sm90", 90, small),
    "sm90 bias": ("sm90", 90, shared_bias),
    "sm90 padding bias": ("sm90", 90, padding_bias),
    "sm90 fused": ("sm90", 90, fused),
    "sm90 many heads": ("sm90", 90, many_heads),
    "sm90 group parts": ("sm90", 90, one_key_head),
    "sm90 split keys": ("sm90", 90, split_keys),
    "mma split keys": ("mma", 80, split_keys),
    "mma short and fused": ("mma", 80, mma_kernels),
    "sm90 fp8": ("sm90", 90, widening_fp8),
    "sm90 wide fp8": ("sm90", 90, carrying_fp8),
    "mma packed": ("mma", 80, packed),
    "mma options": ("mma", 86, with_options),
    "mma wide": ("mma", 75, lambda target: small(target, 264)),
    "simt": ("simt", 70, capped_bias),
    "simt decode": ("simt", 70, one_token),
    "decode": ("", 90, decoding),
    "append": ("", 90, lambda target: appending(target, "append", 40)),
    "mma max scores": ("mma", 80, max_scores),
    "simt max scores": ("simt", 61, max_scores),
    "sm90 wide": ("sm90", 90, wide),
    "sm90 indices": ("sm90", 90, listed_keys),
    "mma indices": ("mma", 80, listed_keys),
    "mma sorted indices": ("mma", 90, sorted_lists),
    "simt indices": ("simt", 61, listed_keys),
    "sm90 tangents": ("sm90", 90, tangents),
    "mma tangents": ("mma", 86, tangents),
    "sm90 fine mask": ("sm90", 90, fine_mask),
    "merge": ("", 90, merging),
    "layers": ("", 90, test_layer_kernels.check_each_kernel),
}


def fill_results(monkeypatch):
    """initcheck does not see what TMA stores, so what may be written that way starts as NaN."""

    def empty(like, shape, dtype, strides):
        array = like.new_empty_strided(shape, strides, dtype=dtype)
        return array.fill_(torch.nan) if dtype in (BF16, FP16) else array

    allocate_with(empty, monkeypatch)


@pytest.mark.cuda
@pytest.mark.unguarded  # filling results with NaN would hide reads of them from initcheck
@cases("name", CALLS)
def test_family(target, monkeypatch, name):
    backend, _, call = CALLS[name]
    if target.backend != backend:
        pytest.skip("it is for another back end")
    if backend in ("sm90", ""):
        fill_results(monkeypatch)
    call(target)
