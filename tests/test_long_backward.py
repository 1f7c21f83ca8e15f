"""Queries that see enough keys for Hopper's fused backward, which sums dq in a workspace."""

import pytest
import torch
from checks import CAUSAL, FP16, cases, check, results_of
from plans import candidate, check_plans, launches
from test_indices import refused_or_run

import oneflash


@pytest.fixture(autouse=True)
def _where_it_repays(target):
    if target.chip and target.backend != "sm90":
        pytest.skip("other back ends take no new path here, and are slow to emulate")


def check_fused(target, *arguments, **options):
    def is_fused(plan):
        return target.backend != "sm90" or launches(plan, "sm90_fused")

    check_plans(
        is_fused, check, *arguments, **options, most=None if target.backend == "sm90" else 1
    )


@cases("dim", [40, 64, 72, 128])
def test_head_sizes(target, dim):
    check_fused(target, *target.qkv(1, 270, 1450, 2, 2, dim, dtype=FP16))


@CAUSAL
@cases("dim", [56, 96, 128])
def test_each_split_of_a_group(target, dim, causal):
    check_fused(target, *target.qkv(1, 260, 200, 6, 1, dim), causal=causal)


def test_a_narrow_window_over_few_tiles(target):
    check_fused(target, *target.qkv(2, 600, 600, 4, 2, 128), window=(100, 0))


def test_each_split_of_a_packed_group(target):
    inputs = target.qkv(None, 900, 900, 4, 2, 72, 40)
    check_fused(target, *inputs, target.offsets([600, 0, 270]), causal=True)


def test_sequences_without_queries_or_keys(target):
    offsets = target.offsets([500, 0, 200, 330]), target.offsets([1000, 4000, 0, 700])
    check_fused(target, *target.qkv(None, 1030, 5700, 2, 1, 64), *offsets)


def test_rows_that_are_not_in_use(target):
    used = dict(seqused_q=target.ints([65, 260, 0]), seqused_k=target.ints([1600, 129, 700]))
    check_fused(target, *target.qkv(3, 260, 1600, 2, 2, 128), causal=True, **used)


@cases("side", ["cu_seqlens_q", "cu_seqlens_k"])
@cases("overlap", [False, True])
def test_bad_offsets_give_nan(target, monkeypatch, side, overlap):
    """Offsets that fall back can give the sound sequences more tiles than there is room for."""
    inputs = target.qkv(None, 1400, 7000, 1, 1, 64)
    offsets = dict(cu_seqlens_q=[0, 9, 9, 9, 9, 1400], cu_seqlens_k=[0, 300, 300, 300, 300, 7000])
    *start, end = offsets[side]
    offsets[side] = [0, end, end, 0, 0, end] if overlap else [*start, end + 1]
    arguments = (*inputs, *map(target.ints, offsets.values()))
    dout = torch.randn_like(inputs[0])
    with candidate(0), oneflash.record_plans() as plans:  # the fused kernel is offered first
        found = refused_or_run(target, monkeypatch, side, lambda: results_of(*arguments, dout=dout))
    assert target.backend != "sm90" or any(launches(plan, "sm90_fused") for plan in plans)
    if found is not None:
        assert found["dq" if side == "cu_seqlens_q" else "dk"][-1].isnan().all()
        assert overlap or found["dq"][:9].isfinite().all()


@pytest.mark.huge
@CAUSAL
@cases("dim", [64, 96, 128])
def test_several_tiles_for_every_block(target, dim, causal):
    check_fused(target, *target.qkv(5, 1000, 2100, 16, 8, dim), causal=causal)


@CAUSAL
@cases("dim", [64, 128])
def test_splits_of_the_queries(target, dim, causal):
    if target.backend != "sm90":
        pytest.skip("only Hopper's fused kernel splits them")
    inputs = target.qkv(1, 900, 250, 2, 1, dim)
    window = (20, None) if causal else None
    check_plans(lambda plan: plan.query_splits > 1, check, *inputs, window=window)


def test_softcap(target):
    check_fused(target, *target.qkv(1, 270, 300, 2, 1, 128), causal=True, softcap=2.0)
