"""Everything that acts between q.k and the weighted sum, alone and together."""

import math

import pytest
import torch
from checks import (
    BF16,
    CAUSAL,
    FP8,
    FP16,
    FP32,
    assert_gradient,
    assert_same_bits,
    assert_within,
    cases,
    check,
    results_of,
)
from inputs import OPTIONS, make_option
from plans import check_plans

import oneflash

BATCH, QUERIES, KEYS, HEADS = 2, 150, 270, 4


def option(target, name, batch=BATCH, queries=QUERIES, keys=KEYS, heads=HEADS):
    return make_option(target, name, batch, queries, keys, heads)


@CAUSAL
@cases("dim", [64, 128, 256])
@cases("name", OPTIONS)
def test_each_option(target, name, dim, causal):
    inputs = target.qkv(BATCH, QUERIES, KEYS, HEADS, 2, dim, dtype=BF16 if causal else FP16)
    check(*inputs, causal=causal, **option(target, name))


@cases("name", OPTIONS)
def test_each_option_packed(target, name):
    inputs = target.qkv(None, 230, 420, HEADS, 2, 64)
    offsets = target.offsets([150, 0, 80]), target.offsets([270, 90, 60])
    check(*inputs, *offsets, causal=True, **option(target, name, batch=3))


@cases("name", OPTIONS)
def test_each_option_with_few_queries(target, name):
    inputs = target.qkv(BATCH, 2, 700, HEADS, 1, 128)
    check(*inputs, causal=True, **option(target, name, queries=2, keys=700))


@cases("dtype,dim", [(BF16, 64), (FP16, 128), (BF16, 72), (BF16, 256), (FP32, 64), (FP32, 59)])
def test_all_options_together(target, dtype, dim):
    options = {key: value for name in OPTIONS for key, value in option(target, name).items()}
    check(*target.qkv(BATCH, QUERIES, KEYS, HEADS, 2, dim, dtype=dtype), window=(200, 9), **options)


@pytest.mark.huge
@cases("name", OPTIONS)
def test_each_option_with_several_tiles_for_every_block(target, name):
    inputs = target.qkv(5, 900, 900, 12, 4, 128)
    check(*inputs, causal=True, **option(target, name, 5, 900, 900, 12))


@pytest.mark.large
@CAUSAL
@cases("name", ["dropout", "mask"])
def test_options_on_long_sequences(target, name, causal):
    inputs = target.qkv(1, 1700, 1900, 4, 2, 128)
    check(*inputs, causal=causal, **option(target, name, 1, 1700, 1900))


@cases("dtype", [BF16, FP16])
def test_sinks_may_be_16_bit_and_are_all_that_an_empty_row_sees(target, dtype):
    sinks = target.randn(2, dtype=dtype)
    found = check(*target.qkv(1, 40, 20, 2, 1, 64), causal=True, sinks=sinks)
    torch.testing.assert_close(found["lse"][0, :, 0], sinks.float())


SHAPES = [(QUERIES, KEYS), (HEADS, QUERIES, KEYS), (BATCH, 1, 1, KEYS), (BATCH, 1, QUERIES, KEYS)]


@cases("dtype", [BF16, FP32])
@cases("shape", [*SHAPES, (1, HEADS, 1, KEYS)])
def test_bias_broadcasts(target, shape, dtype):
    inputs = target.qkv(BATCH, QUERIES, KEYS, HEADS, 2, 64)
    check(*inputs, bias=target.randn(*shape, dtype=dtype), causal=True)


@cases("dim, heads, dtype", [(64, 1, BF16), (128, HEADS, FP16), (256, 1, FP32)])
@cases("causal", [False, True])
def test_a_per_key_bias_that_pads_whole_tiles(target, dim, heads, dtype, causal):
    bias = torch.zeros(3, heads, 1, 700, dtype=dtype, device=target.device)
    bias[0, ..., 290:] = bias[1, -1, :, :400] = torch.finfo(dtype).min
    bias[1, 0, :, 500:650] = target.randn(150, dtype=dtype)
    bias[2, ..., :690] = -math.inf
    inputs = target.qkv(3, 150, 700, HEADS, 2, dim)
    check(*inputs, bias=bias, causal=causal, learned=())


def check_key_bias_kernels(target, checker, *inputs, **options):
    if target.backend != "sm90":
        pytest.skip("only Hopper has kernels for a per-key bias alone")

    def uses_them(plan):
        return all("key_bias" in name for name in plan.kernels if name.startswith("sm90_"))

    check_plans(uses_them, checker, *inputs, most=2, **options)


@cases("dim, dtype", [(32, BF16), (64, FP16)])
@cases("deviation", [0, 1])
@cases("backward", [False, True])
def test_the_kernels_for_a_per_key_bias(target, backward, deviation, dim, dtype):
    bias = target.randn(2, 1, 1, 300, dtype=FP32) * deviation
    bias[0, ..., 200:] = -1e9
    inputs = target.qkv(2, 200, 300, 4, 2, dim, dtype=dtype)
    check_key_bias_kernels(target, check, *inputs, bias=bias, backward=backward, learned=())


def test_they_give_the_mean_where_every_key_is_padding(target):
    def check_mean(q, k, v, bias):
        dout = torch.randn_like(q)
        found = results_of(q, k, v, dout=dout, bias=bias)
        expected = results_of(q, k, v, dout=dout, scale=0.0)
        for name in ("out", "dv"):
            assert_gradient(name, found[name], expected[name], BF16)

    bias = torch.full((1, 1, 1, 300), -1e9, device=target.device)
    check_key_bias_kernels(target, check_mean, *target.qkv(1, 200, 300, 2, 1, 64), bias=bias)


def test_padding_still_counts_for_a_query_that_sees_nothing_else(target):
    q, k, v = target.qkv(2, 300, 300, 1, 1, 64)
    bias = torch.full((2, 1, 1, 300), torch.finfo(FP32).min, device=target.device)
    bias[0, ..., 280:] = 0
    assert_within("out", oneflash.attention(q, k, v, bias=bias)[1, 0], v[1].float().mean(0), 0.01)
    out = oneflash.attention(q, k, v, bias=bias, causal=True)
    assert_within("out", out[:, 199], v[:, :200].float().mean(1), 0.01)


def test_bias_may_be_strided_and_hold_minus_infinity(target):
    bias = target.randn(BATCH, KEYS, QUERIES, HEADS).permute(0, 3, 2, 1)
    bias[:, :, :, :140] = bias[:, :, 7] = -math.inf
    found = check(*target.qkv(BATCH, QUERIES, KEYS, HEADS, 2, 64), bias=bias)
    assert not found["out"][:, 7].any()


@cases("dtype", [BF16, FP16, FP32])
def test_bias_may_hold_the_lowest_finite_number(target, dtype):
    bias = torch.zeros(BATCH, 1, 1, KEYS, dtype=dtype, device=target.device)
    bias[0, ..., :140] = bias[1, ..., 200:] = torch.finfo(dtype).min
    check(*target.qkv(BATCH, QUERIES, KEYS, HEADS, 2, 64, dtype=dtype), bias=bias)


@cases("shape", [*SHAPES, (BATCH, HEADS, QUERIES, 1)])
def test_mask_broadcasts(target, shape):
    mask = torch.rand(shape, device=target.device) < 0.5
    check(*target.qkv(BATCH, QUERIES, KEYS, HEADS, 2, 64), mask=mask)


@pytest.mark.per_device
def test_a_mask_or_bias_may_have_no_axes(target):
    inputs = target.qkv(1, 5, 7, 2, 1, 64)
    assert not oneflash.attention(*inputs, mask=target.ints(0).bool()).any()
    _, lse = oneflash.attention(*inputs, return_lse=True)
    _, raised = oneflash.attention(*inputs, bias=target.ints(3).float(), return_lse=True)
    torch.testing.assert_close(raised, lse + 3, atol=0.01, rtol=0)


def tiled_mask(target, batch, heads, queries, keys):
    """Hidden, visible and partly visible tiles, and a row and a column of hidden tiles."""
    states = torch.randint(3, (batch, heads, -(-queries // 128), -(-keys // 128)))
    states[0, 0, 1] = states[0, 0, :, 1] = 0
    share = states.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :queries, :keys] / 2
    return (torch.rand(share.shape) < share).to(target.device)


@CAUSAL
@cases("dim", [64, 128, 256])
@cases("form", ["dense", "block"])
def test_masks_with_whole_tiles(target, form, dim, causal):
    mask = tiled_mask(target, 1, 2, 400, 600)
    mask = oneflash.BlockMask.from_dense(mask) if form == "block" else mask
    check(*target.qkv(1, 400, 600, 2, 1, dim), mask=mask, causal=causal)


@pytest.mark.huge
@cases("deterministic", [False, True])
def test_block_mask_with_several_tiles_for_every_block(target, deterministic):
    mask = oneflash.BlockMask.from_dense(tiled_mask(target, 3, 1, 1500, 1500))
    check(*target.qkv(3, 1500, 1500, 12, 4, 128), mask=mask, deterministic=deterministic)


@cases("dropout", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently(target, dropout):
    def draw(seed, offset):
        state = target.ints([seed, offset], torch.int64)
        return ~oneflash.dropout_mask(state, (2, 2, 200, 300), dropout)

    dropped = draw(1, 0)
    assert torch.equal(dropped, draw(1, 0))
    assert abs(dropped.float().mean() - dropout) < 0.005
    others = [draw(2, 0), draw(1, 1), dropped.flip(0), dropped.flip(1)]
    others += [dropped.roll(shift, axis) for shift in (1, 8) for axis in (2, 3)]
    for other in others:
        assert abs((dropped & other).float().mean() - dropout**2) < 0.005


def test_dropout_follows_torchs_generator(target):
    q, k, v = (x.expand(2, 100, 2, 64) for x in target.qkv(1, 100, 100, 1, 1, 64))
    torch.manual_seed(7)
    first, second = (oneflash.attention(q, k, v, dropout=0.1) for _ in range(2))
    torch.manual_seed(7)
    assert_same_bits("out", oneflash.attention(q, k, v, dropout=0.1), first)
    assert not torch.equal(first, second)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[:, :, 0], first[:, :, 1])


@cases("dropout", [0, 1e-30])
def test_negligible_dropout_is_none(target, dropout):
    inputs = target.qkv(1, 100, 100, 1, 1, 64)
    assert_same_bits(
        "out", oneflash.attention(*inputs, dropout=dropout), oneflash.attention(*inputs)
    )


@pytest.mark.large
@cases("how", ["argument", "torch mode"])
@cases("dim", [64, 128, 256])
def test_deterministic_backward_repeats(target, dim, how):
    inputs = target.qkv(2, 700, 900, 8, 2, dim)
    options = dict(dout=torch.randn_like(inputs[0]), causal=True, deterministic=how == "argument")
    torch.use_deterministic_algorithms(how == "torch mode")
    try:
        first, *others = (results_of(*inputs, **options) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    for other in others:
        for name, value in other.items():
            assert_same_bits(name, value, first[name])


def descales(target, batch, kv_heads, names="qkv"):
    return {f"{x}_descale": torch.rand(batch, kv_heads, device=target.device) + 0.5 for x in names}


@CAUSAL
@cases("dim", [64, 128, 256])
def test_fp8(target, dim, causal):
    inputs = target.qkv(2, 200, 450, 4, 2, dim, dtype=FP8)
    check(*inputs, causal=causal, backward=False, **descales(target, 2, 2))


@cases("dim", [48, 128, 256])
def test_fp8_long_rows_with_a_rising_maximum(target, dim):
    q, k, v = target.qkv(1, 70, 2300, 1, 1, dim, dtype=FP32)
    k[:, :900] *= 2
    k[:, 1500:1600] *= 1.5
    check(q.to(FP8), k.to(FP8), v.to(FP8), backward=False)


@cases("dim", [64, 208])
def test_fp8_sequences_that_see_nothing(target, dim):
    inputs = target.qkv(None, 400, 300, 2, 1, dim, dtype=FP8)
    offsets = target.offsets([70, 300, 30]), target.offsets([0, 20, 280])
    check(*inputs, *offsets, causal=True, backward=False)


def test_fp8_packed_without_descales(target):
    inputs = target.qkv(None, 400, 400, 4, 2, 128, dtype=FP8)
    check(*inputs, target.offsets([130, 1, 269]), causal=True, backward=False)


@pytest.mark.huge
@CAUSAL
@cases("dim", [128, 256])
def test_fp8_with_several_tiles_for_every_block(target, dim, causal):
    inputs = target.qkv(4, 1500, 1500, 12, 4, dim, dtype=FP8)
    check(*inputs, causal=causal, backward=False, **descales(target, 4, 4))


@cases("queries", [1, 150])
def test_fp8_keys_and_values_under_16_bit_queries(target, queries):
    _, k, v = target.qkv(2, 1, 450, 1, 2, 128, dtype=FP8)
    q = target.randn(2, queries, 4, 128)
    check(q, k, v, causal=True, backward=False, **descales(target, 2, 2, "kv"))


@cases("queries", [1, 70])
@cases("dims", [(64, 512), (64, 256), (32, 64)])
def test_qv(target, dims, queries):
    qv = target.randn(2, queries, 4, dims[1])
    check(*target.qkv(2, queries, 200, 4, 1, *dims), qv=qv, causal=True, backward=False)


@cases("dim", [64, 128])
def test_a_softcapped_score_does_not_depend_on_its_neighbours(target, dim):
    q, k, v = target.qkv(1, 100, 100, 1, 1, dim)
    usual = oneflash.attention(q, k, v, softcap=8.0, causal=True)
    k[:, 70:] *= 4  # which takes many of their scores close to the cap
    check(q, k, v, softcap=8.0, causal=True, normal=False)
    assert torch.equal(oneflash.attention(q, k, v, softcap=8.0, causal=True)[:, :64], usual[:, :64])
