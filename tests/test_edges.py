"""Empty work and the ends of the numerical range."""

import math

import pytest
import reference
import torch
from checks import BF16, FP8, FP16, FP32, assert_same_bits, cases, check, results_of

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
def test_scores_that_keep_rising_or_falling(target, order):
    q, k, v = target.qkv(1, 130, 900, 1, 1, 64)
    q[..., 0] = 8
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
