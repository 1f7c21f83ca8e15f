"""Heads of 129 to 256, whose dk and dv come from the two thread blocks of a cluster on Hopper."""

import pytest
import torch
from checks import BF16, CAUSAL, FP16, assert_same_bits, cases, check, results_of
from plans import check_plans


@pytest.fixture(autouse=True)
def _on_hopper(target):
    if target.backend != "sm90":
        pytest.skip("only Hopper has clusters")


def is_paired(plan):
    return any(launch.cluster == 2 for launch in plan.launches)


@CAUSAL
@cases("dim, value_dim, dtype", [(256, 256, BF16), (136, 192, FP16), (248, 64, BF16)])
def test_each_split_of_a_group(target, dim, value_dim, dtype, causal):
    inputs = target.qkv(1, 150, 260, 4, 1, dim, value_dim, dtype)
    check_plans(is_paired, check, *inputs, causal=causal)


def test_more_tiles_than_clusters_and_some_that_see_nothing(target):
    lengths = [(70, 300), (0, 129), (5, 0), (1, 1)] * (2 if target.chip else 60)
    queries, keys = zip(*lengths)
    inputs = target.qkv(None, sum(queries), sum(keys) + 3, 2, 2, 256)
    offsets = target.offsets(queries), target.offsets(keys)
    check_plans(is_paired, check, *inputs, *offsets, window=(30, 0))


def test_small_weights_reach_dk(target):
    """P travels as float16, whose own range ends at 6e-8."""
    q, k, v = target.qkv(1, 64, 128, 1, 1, 256, dtype=BF16)
    q, k = q * 0.1, k * 0.1
    q[..., 0], k[:, :64, :, 0], k[:, 64:, :, 0] = 16, 0, -14  # weights of e^-14 / 64
    dout = torch.randn_like(q)
    wide = [x.double().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    exact = torch.nn.functional.scaled_dot_product_attention(*wide).transpose(1, 2)
    expected = torch.autograd.grad(exact, wide[1], dout.double())[0].transpose(1, 2)[:, 64:]
    found = results_of(q, k, v, dout=dout)["dk"][:, 64:]
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_it_repeats_bit_for_bit(target):
    inputs = target.qkv(2, 200, 300, 2, 2, 192)
    dout = torch.randn_like(inputs[0])
    first, second = (results_of(*inputs, dout=dout, causal=True) for _ in range(2))
    for name in ("dq", "dk", "dv"):
        assert_same_bits(name, first[name], second[name])
