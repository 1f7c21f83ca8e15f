"""Empty work and the ends of the numerical range."""

import math

import pytest
import reference
import torch
from checks import (
    BF16,
    EPS,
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

import oneflash


def test_rows_that_see_no_key(target):
    found = check(*target.qkv(1, 5, 2, 2, 2, 64), causal=True)
    assert not found["out"][:, :3].any()
    assert not found["dq"][:, :3].any()
    assert (found["lse"][..., :3] == -math.inf).all()


def test_a_window_of_one_key_returns_v(target):
    q, k, v = target.qkv(1, 130, 130, 2, 2, 64)
    assert_same_bits("out", oneflash.attention(q, k, v, window=(0, 0)), v)


@cases("left", [63, 64])
def test_window_bounds_are_inclusive(target, left):
    q, k, v = target.qkv(1, 130, 130, 1, 1, 64)
    _, lse = oneflash.attention(q.zero_(), k, v, window=(left, 0), return_lse=True)
    assert lse.exp().round().flatten().tolist() == [min(row, left) + 1 for row in range(130)]


@cases("causal", [False, True])
@cases("shape", [(0, 8, 8), (2, 0, 8), (2, 8, 0), (2, 0, 0)])
def test_no_work(target, shape, causal):
    found = check(*target.qkv(*shape, 2, 1, 64), causal=causal)
    assert not any(found[name].any() for name in ("out", "dq", "dk", "dv"))


@cases("dim", [64, 128])
@cases("rows", [1, 200])
def test_the_top_score_less_the_maximum_is_exactly_zero(target, rows, dim):
    q, k, v = (x.fill_(133120) for x in target.qkv(1, rows, 1, 1, 1, dim))
    found = results_of(q, k, v, dout=torch.randn_like(q))
    assert_same_bits("out", found["out"], v.expand_as(q))
    assert all(found[name].isfinite().all() for name in ("dq", "dk", "dv"))


@cases("causal", [False, True])
def test_no_finite_number_stands_for_minus_infinity(target, causal):
    q, k, v = target.qkv(1, 64, 64, 1, 1, 128)
    q[..., 0], k[..., 0] = 448, -1880
    exact, _ = reference.attention(q, k, v, causal=causal)
    assert (oneflash.attention(q, k, v, causal=causal) - exact).abs().max() < 0.1


def test_tile_padding_does_not_overflow_in_the_backward(target):
    q, k, v = target.qkv(1, 1, 1, 1, 1, 16, dtype=FP16)
    dout = torch.randn_like(q)
    found = results_of(q.fill_(6), k.fill_(-6), v, dout=dout)
    assert found["dq"].abs().max() < 1e-3
    assert found["dk"].abs().max() < 1e-3
    assert_same_bits("dv", found["dv"], dout)


@cases("dim", [64, 128])
@cases("scale", [-0.5, 0.0, 0.03, 1.0])
def test_any_scale(target, scale, dim):
    q, k, v = target.qkv(1, 130, 130, 2, 2, dim, dtype=FP16)
    found = check(q, k, v, scale=scale, causal=True, normal=abs(scale) < 0.1)
    if scale == 0:
        mean = v.double().cumsum(1) / torch.arange(1, 131, device=v.device)[:, None, None]
        assert (found["out"] - mean).abs().max() < 2e-3


@cases("dtype", [BF16, FP16])
@cases("factor", [8, 15])
def test_large_scores(target, factor, dtype):
    q, k, v = target.qkv(1, 200, 400, 2, 2, 64, dtype=dtype)
    check(q * factor, k * factor, v, causal=True, normal=False)


@cases("order", [1, -1])
@cases("steepness", [8, 40])
@cases("dtype", [BF16, FP16])
def test_scores_that_keep_rising_or_falling(target, order, steepness, dtype):
    q, k, v = target.qkv(1, 130, 900, 1, 1, 64, dtype=dtype)
    q[..., 0] = steepness
    k[0, :, 0, 0] = order * torch.linspace(-40, 40, 900)
    check(q, k, v, backward=False)


def test_softcap_keeps_masked_keys_masked(target):
    q, k, v = target.qkv(1, 200, 200, 2, 2, 64)
    check(q * 20, k, v, softcap=30.0, causal=True, normal=False)


@pytest.mark.large
@cases("queries", [1, 130])
def test_sums_are_float32(target, queries):
    q, k, v = target.qkv(1, queries, 65536, 1, 1, 64, dtype=FP16)
    assert (oneflash.attention(q.zero_(), k, v.fill_(8)) == 8).all()


def test_center_keys_removes_a_common_offset_from_dq(target):
    q, k, v = target.qkv(1, 256, 256, 2, 2, 64)
    k, v, dout = k + 8, v + 8, torch.randn_like(q)
    wide = q.double().requires_grad_()
    (exact,) = torch.autograd.grad(reference.attention(wide, k, v)[0], wide, dout.double())
    dq = results_of(q, k, v, dout=dout, center_keys=True)["dq"]
    assert (dq - exact).norm() <= 0.05 * exact.norm()


@pytest.mark.large
@cases("dim", [128, 256])
def test_fp8_error_does_not_grow_with_length(target, dim):
    def error(keys):
        q, k, v = target.qkv(1, 130, keys, 1, 1, dim, dtype=FP32)
        q, k, v = q.to(FP8), k.to(FP8), (v + 1).to(FP8)
        return (oneflash.attention(q, k, v) - reference.attention(q, k, v)[0]).abs().mean()

    assert error(131072) <= error(1024)


def padded_rows(target, dtype, fill, queries, keys=150):
    """Some rows have no ordinary key, and the others are padded at both ends."""
    bias = target.randn(2, 1, queries, keys, dtype=dtype)
    bias[..., :9] = bias[..., -20:] = fill
    bias[0, :, 0] = bias[:, :, -1] = fill
    return bias


def in_float32(q, k, v, bias):
    """As torch's math kernel, where a huge bias absorbs the scores."""
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias.float()
    return (scores.softmax(-1) @ v).transpose(1, 2)


@cases("queries", [2, 140])
@cases("dim", [32, 128, 192])
@cases(
    "dtype, bias_dtype, fill",
    [
        (FP32, FP32, None),
        (BF16, BF16, None),
        (FP16, FP32, None),
        (BF16, BF16, -1e9),
        (FP32, FP32, -1e9),
    ],
)
def test_rows_that_a_huge_bias_pads_give_the_mean(target, dtype, bias_dtype, fill, dim, queries):
    inputs = target.qkv(2, queries, 150, 2, 2, dim, dtype=dtype)
    bias = padded_rows(target, bias_dtype, fill or torch.finfo(bias_dtype).min, queries)
    ours, theirs = ([x.detach().requires_grad_() for x in (*inputs, bias)] for _ in range(2))
    out, lse = oneflash.attention(*ours[:3], bias=ours[3], return_lse=True)
    expected = in_float32(*theirs)
    assert_within("out", out, expected, 3 * EPS[dtype] * expected.abs().max())
    assert_within("the mean", out[:, -1], inputs[2].double().mean(1), 3 * EPS[dtype])
    assert_within("lse", lse[..., -1], bias[..., -1, 0].expand(2, 2), 1e-6 * -bias.min().double())
    dout = torch.randn_like(out)
    found, wanted = (
        torch.autograd.grad(out, ours, dout),
        torch.autograd.grad(expected, theirs, dout.float()),
    )
    for name, gradient, exact in zip(("dq", "dk", "dv", "dbias"), found, wanted):
        assert_gradient(name, gradient, exact, dtype)


def test_the_same_when_packed_and_causal(target):
    q, k, v = target.qkv(None, 200, 200, 2, 1, 64)
    bias = torch.full((1, 1, 1, 200), -1e9, device=target.device)
    offsets, dout = target.offsets([70, 130]), torch.randn_like(q)
    found = results_of(q, k, v, offsets, dout=dout, bias=bias, causal=True)
    expected = results_of(q, k, v, offsets, dout=dout, scale=0.0, causal=True)
    for name in ("out", "dv"):
        assert_gradient(name, found[name], expected[name], BF16)


def test_a_part_of_the_keys_keeps_its_share_of_a_huge_lse(target):
    q, k, v = target.qkv(1, 70, 200, 1, 1, 64, dtype=FP32)
    bias = torch.full((1, 1, 1, 1), -1e5, device=target.device)
    dout = torch.randn_like(q)

    def dv(parts):
        leaf = v.detach().requires_grad_()
        halves = [
            oneflash.attention(q, keys, values, bias=bias, return_lse=True)
            for keys, values in zip(k.chunk(parts, 1), leaf.chunk(parts, 1))
        ]
        return torch.autograd.grad(oneflash.merge(*zip(*halves))[0], leaf, dout)[0]

    assert_within("dv", dv(2), dv(1), 0.03 * dv(1).abs().max())


@cases("scale", [1e30, -1e30, 2.0**120])
def test_a_huge_scale_picks_one_key(target, scale):
    q, k, v = target.qkv(1, 70, 150, 1, 1, 64, dtype=FP16)
    top = (math.copysign(1, scale) * q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(-1)
    assert_same_bits("out", oneflash.attention(q, k, v, scale=scale), v[:, top])


@cases("scale", [3e38, -1e37])
def test_a_scale_whose_scores_overflow_is_refused(target, scale):
    with pytest.raises(
        ValueError, match=r"scale is -?\de\+3\d; it must be finite, and at most 2\^120"
    ):
        oneflash.attention(*target.qkv(1, 4, 4, 1, 1, 64), scale=scale)


@pytest.mark.large
@cases("dim", [128, 256])
def test_16_bit_queries_keep_the_tail_of_fp8_keys(target, dim):
    """docs/python.md offers this where FP8 queries would lose it."""
    q, k, v = target.qkv(1, 130, 32768, 1, 1, dim, dtype=FP32)
    q, k, v = q.zero_(), k.zero_(), v + 1
    q[..., 0], k[:, -1, :, 0], v[:, -1] = 1, 13, 0
    k, v = k.to(FP8), v.to(FP8)
    exact, _ = reference.attention(q, k, v, scale=1.0)
    assert (oneflash.attention(q.to(BF16), k, v, scale=1.0) - exact).norm() <= 0.01 * exact.norm()
