"""Heads of 512, and latent attention's of 576 with values of 512."""

import pytest
import torch
from checks import BF16, CAUSAL, FP16, FP32, cases, check, check_cache
from inputs import key_lists, latent, make_cache, new_keys
from plans import check_plans, launches, plans_of

import oneflash


def check_wide(target, checker, *arguments, **options):
    """On Hopper, by the kernels that are meant for it."""
    plans = plans_of(lambda: checker(*arguments, **options))
    assert target.backend != "sm90" or all(launches(plan, "wgmma_wide") for plan in plans)


@CAUSAL
@cases("dims, dtype", [((512,), BF16), ((576, 512), FP16), ((320, 264), BF16), ((64, 512), FP16)])
def test_values_of_their_own(target, dims, dtype, causal):
    check_wide(target, check, *target.qkv(1, 70, 200, 2, 1, *dims, dtype=dtype), causal=causal)


@cases("dim", [512, 576])
def test_values_in_the_keys(target, dim):
    check_wide(target, check, *latent(target, 1, 70, 330, 2, dim), causal=True)


def test_a_window_and_sinks_on_packed_sequences(target):
    offsets = target.offsets([70, 0, 9]), target.offsets([100, 5, 40])
    q, k, v = target.qkv(None, 81, 150, 2, 2, 512)
    q[79:] = k[145:] = v[145:] = torch.nan
    sinks = target.randn(2, dtype=FP32)
    check_wide(target, check, q, k, v, *offsets, window=(30, 0), sinks=sinks, through_lse=True)


@cases("dims", [(264, 328), (576, 512)])
def test_split_groups(target, dims):
    def is_split(plan):
        return target.backend != "sm90" or (launches(plan, "wgmma_wide") and plan.gqa_splits > 1)

    offsets = target.offsets([40, 0, 9]), target.offsets([70, 5, 40])
    q, k, v = target.qkv(None, 51, 120, 8, 2, *dims)
    check_plans(is_split, check, q, k, v, *offsets, causal=True, deterministic=True, most=1)


@cases("in_keys", [False, True])
def test_a_thread_block_takes_tiles_with_and_without_keys(target, in_keys):
    repeats = 1 if target.device != "cuda" else 30
    offsets = target.offsets([70, 5, 3] * repeats), target.offsets([1, 0, 130] * repeats)
    q, k, v = target.qkv(None, 78 * repeats, 131 * repeats, 2, 2, 512)
    check_wide(target, check, q, k, k if in_keys else v, *offsets, causal=True)


def test_scores_that_keep_rising(target):
    q, k, v = target.qkv(1, 9, 260, 1, 1, 512, dtype=FP16)
    q[..., 0], k[0, :, 0, 0] = 16, torch.arange(260, 0, -1) * 0.25
    check_wide(target, check, q, k, v, normal=False)


@cases("dims", [(64, 512), (64, 264), (24, 40)])
def test_qv_has_gradients(target, dims):
    check(*target.qkv(1, 40, 70, 2, 1, *dims), qv=target.randn(1, 40, 2, dims[1]), causal=True)


def test_qv_needs_one_sum_for_dk_and_dv(target):
    q, k, v = target.qkv(1, 3, 90, 20, 1, 64, 512)
    options = dict(qv=target.randn(1, 3, 20, 512), indices=key_lists(target, (1, 3, 50), 90))
    plan = plans_of(lambda: check(q, k, v, **options))[-1]
    assert target.backend != "sm90" or plan.kernels.count("round_sums") == 1


@cases("page, heads, queries", [(64, 128, 1), (5, 24, 3), (None, 64, 2)])
def test_latent_decode(target, page, heads, queries):
    (k, _, lengths), where = make_cache(target, [200, 1], 210, page, 1, 576, room=queries)
    q = target.randn(2, queries, heads, 576)
    check_wide(target, check_cache, q, k, k[..., :512], lengths, causal=True, **where)
    added = new_keys(target, 2, queries, 1, 576)
    where.update(k=added["k"][..., 512:], v=added["v"][..., :512], qv=q[..., :512])
    check_wide(target, check_cache, q[..., 512:], k[..., 512:], k[..., :512], lengths, **where)


def split_wide_keys(target):
    def is_split(plan):
        return launches(plan, "wgmma_wide") and plan.splits != 1 and plan.packed_heads > 1

    check_plans(is_split, check, *latent(target, 1, 2, 600, 20), backward=False, most=1)
    cache, where = make_cache(target, [600, 9], 600, 16, 1, 512)
    check_plans(is_split, check_cache, target.randn(2, 1, 8, 512), *cache, **where, most=1)


def test_a_page_that_does_not_exist_spoils_its_sequence(target):
    if target.refuses_bad_indices:
        pytest.skip("it raises")
    (k, _, lengths), where = make_cache(target, [130, 130], 130, 16, 1, 576)
    where["block_table"][0, 3] = 2**30
    out = oneflash.cache_attention(target.randn(2, 5, 64, 576), k, k[..., :512], lengths, **where)
    assert out[0].isnan().all() and not out[1].isnan().any()
