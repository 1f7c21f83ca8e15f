"""Hopper's work before an attention kernel, delta or a copy of an FP8 V, with many heads."""

import pytest
import torch
from checks import BF16, CAUSAL, FP8, FP16, assert_same_bits, cases, check, results_of
from plans import check_plans, launches

ONE_AT_A_TIME = pytest.mark.xdist_group("huge0")  # their references take much of a GPU's memory


@pytest.fixture
def batch(target):
    """Enough for several tiles on each multiprocessor, of which the emulated chip has three."""
    if target.backend != "sm90":
        pytest.skip("other back ends run their kernels one after another")
    return 2 if target.chip else 40


def follows(first, reader):
    return lambda plan: launches(plan, first) and launches(plan, reader)


def makes_delta(plan):
    has_own = launches(plan, "sm90_backward") and "kOwnDeltaTile" in plan.cost_terms
    return has_own and launches(plan, "delta") == ("mean_key" in plan.features)  # which it finds


@ONE_AT_A_TIME
@CAUSAL
def test_delta_before_the_kernel_of_dq(target, batch, causal):
    inputs = target.qkv(batch, 130, 900 if target.chip else 1500, 8, 4, 136)
    wanted = follows("delta", "sm90_backward")
    check_plans(wanted, check, *inputs, causal=causal, through_lse=True, most=1)


@ONE_AT_A_TIME
@CAUSAL
def test_delta_before_the_fused_kernel(target, batch, causal):
    queries = 270 if target.chip else 1400  # so that the heads make several sections of L2
    inputs = target.qkv(
        min(batch, 16),  # the reference takes over a gigabyte for each sequence
        queries,
        1400 if target.chip else 2000,
        4 if target.chip else 8,
        4 if target.chip else 8,
        64,
    )
    check_plans(follows("delta", "sm90_fused"), check, *inputs, causal=causal)


@CAUSAL
@cases("dim, dtype", [(56, BF16), (96, FP16), (128, BF16)])
def test_delta_within_the_kernel_of_dq(target, batch, dim, dtype, causal):
    inputs = target.qkv(batch, 250, 140, 8, 4, dim, dtype=dtype)
    check_plans(makes_delta, check, *inputs, causal=causal, through_lse=True, most=1)


def test_the_same_when_packed(target, batch):
    lengths = [0, 40, 470, 129] * (batch // 2)
    inputs = target.qkv(None, sum(lengths) + 9, sum(lengths) + 9, 8, 8, 128)
    check_plans(makes_delta, check, *inputs, target.offsets(lengths), causal=True)


@ONE_AT_A_TIME
@cases("dim, causal", [(48, False), (128, True), (256, False)])
def test_copying_fp8_values_before_the_forward(target, batch, dim, causal):
    keys = 700 if target.chip else 4400
    inputs = target.qkv(batch, 330, keys, 8, 1, dim, dtype=FP8)
    wanted = follows("_values", "sm90_forward")
    check_plans(wanted, check, *inputs, causal=causal, backward=False)


def test_no_fp8_values_to_copy(target, batch):
    check(*target.qkv(batch, 330, 0, 8, 1, 64, dtype=FP8), backward=False)


def test_with_one_split_no_bit_depends_on_the_batch(target, batch):
    inputs = target.qkv(2 * batch, 250, 140, 8, 1, 128)
    dout = torch.randn_like(inputs[0])
    options = dict(num_splits=1, deterministic=True)
    together = results_of(*inputs, dout=dout, **options)
    alone = results_of(*(x[:1] for x in inputs), dout=dout[:1], **options)
    for name, result in alone.items():
        assert_same_bits(name, result, together[name][:1])


@pytest.mark.cuda
@pytest.mark.unguarded
@cases("keys", [100, 2000])
def test_nothing_of_the_call_before_is_read(target, batch, keys):
    """Calls that follow at once get the same workspace, and find the other's delta in it."""
    inputs = target.qkv(batch, 203, keys, 8, 8, 128)
    douts = [torch.randn_like(inputs[0]) * size for size in (1, 64)]
    first = [results_of(*inputs, dout=dout, deterministic=True) for dout in douts]
    for index in range(20):
        results = results_of(*inputs, dout=douts[index % 2], deterministic=True)
        for name in ("dq", "dk"):
            assert_same_bits(name, results[name], first[index % 2][name])
