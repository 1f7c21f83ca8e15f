"""The tiled forward kernels with a GQA group's heads packed, keys split, and pages gathered."""

import pytest
import torch
from checks import BF16, CAUSAL, FP16, assert_same_bits, cases, check, check_cache
from inputs import make_cache, make_option, new_keys
from plans import candidates_of, check_plans, first_candidate, launches, planning_only, plans_of

import oneflash


@pytest.fixture(autouse=True)
def _where_there_are_such_kernels(target):
    if target.backend not in ("sm90", "mma"):
        pytest.skip("it is for a forced back end with tensor cores")


def is_tiled(plan):
    return not launches(plan, "decode")


def splits(plan):
    return is_tiled(plan) and plan.splits != 1 and launches(plan, "combine")


def packs(plan):
    return plan.packed_heads > 1


def packs_and_splits(plan):
    return packs(plan) and splits(plan)


def few(target):
    return 1 if target.chip else None


@CAUSAL
@cases("group", [2, 3, 7, 64, 96])
@cases("dim", [64, 72, 128, 192, 256])
def test_packed_heads(target, dim, group, causal):
    if dim > 128 and not target.has_ampere_instructions():
        pytest.skip("wide heads go in panels there")
    queries = 200 // group + 1
    if dim > 128 and target.chip and target.backend != "sm90":
        queries = min(queries, 63)  # whole tiles would fill so small a chip without packing
    inputs = target.qkv(2, queries, 150, 2 * group, 2, dim, dtype=FP16)
    check_plans(packs, check, *inputs, causal=causal, backward=False, most=few(target))


@cases("name", ["softcap", "batch_alibi", "sinks", "window", "chunk", "float32 bias"])
def test_options_with_packed_heads_and_splits(target, name):
    inputs = target.qkv(1, 9, 1300, 5, 1, 128, dtype=FP16)
    option = {
        "window": dict(window=(900, 2)),
        "chunk": dict(chunk=1296),
        "float32 bias": dict(bias=target.randn(1, 5, 9, 1300, dtype=torch.float32)),
    }.get(name) or make_option(target, name, 1, 9, 1300, 5)
    check_plans(packs_and_splits, check, *inputs, backward=False, most=few(target), **option)


@cases("name", ["dropout", "mask", "bias"])
def test_options_with_splits_alone(target, name):
    option = make_option(target, name, 1, 70, 900, 1)
    inputs = target.qkv(1, 70, 900, 1, 1, 64, dtype=FP16)
    check_plans(splits, check, *inputs, backward=False, most=few(target), **option)


@CAUSAL
@cases("queries, heads, dim", [(17, 1, 40), (500, 1, 128), (130, 2, 96)])
def test_splits(target, queries, heads, dim, causal):
    inputs = target.qkv(1, queries, 1100, heads, 1, dim, dtype=FP16)
    check_plans(splits, check, *inputs, causal=causal, backward=False, most=few(target))


def test_splits_that_have_no_keys(target):
    inputs = target.qkv(1, 700, 700, 1, 1, 64, dtype=FP16)
    check_plans(splits, check, *inputs, causal=True, backward=False)


def mixed_batch(target, page, dtype=FP16, dim=128):
    counts, lengths = [1, 70, 0, 3, 1], [2900, 200, 50, 0, 1100]
    cache, options = make_cache(target, lengths, 3000, page, 1, dim, dtype, room=70)
    offsets = target.offsets(counts)
    options.update(cu_seqlens_q=offsets, cu_seqlens_k_new=offsets, causal=True)
    options.update(new_keys(target, sum(counts), 1, dim, dtype=dtype))
    return (target.randn(sum(counts), 4, dim, dtype=dtype), *cache), options


@cases("page", [None, 1, 16, 200])
def test_mixed_batches(target, page):
    arguments, options = mixed_batch(target, page)
    check_plans(packs_and_splits, check_cache, *arguments, most=few(target), **options)


@cases("counts", [[1, 1, 1], [45, 1, 2], [130, 0, 17]])
@cases("group, dim", [(1, 40), (7, 96), (4, 256)])
def test_split_tiles_of_any_fullness(target, group, dim, counts):
    if dim > 128 and not target.has_ampere_instructions():
        pytest.skip("wide heads go in panels there")
    cache, options = make_cache(target, [2900, 1700, 300], 2900, 16, 1, dim, FP16)
    options.update(cu_seqlens_q=target.offsets(counts), causal=True, most=few(target))
    check_plans(
        splits, check_cache, target.randn(sum(counts), group, dim, dtype=FP16), *cache, **options
    )


def splits_on_device(plan):
    return launches(plan, "prepare_splits")


def result_with_splits(call):
    with first_candidate(splits_on_device, call):
        return call()


@cases("batch", [9, 300])
def test_many_sequences_of_which_some_are_split(target, batch):
    lengths = [1500 if n % 140 == 3 else n % 7 for n in range(batch)]
    counts = [70 if n == 8 else n % 3 for n in range(batch)]
    counts[3] = 1
    cache, options = make_cache(target, lengths, 1500, 64, 1, 64, FP16)
    q = target.randn(sum(counts), 2, 64, dtype=FP16)
    options.update(cu_seqlens_q=target.offsets(counts), causal=True, most=1)
    check_plans(splits_on_device, check_cache, q, *cache, **options)


@cases("first, last", [(0, 9), (4, 12), (0, 12)])
def test_rows_of_no_sequence_are_zero_beside_splits(target, first, last):
    cache, options = make_cache(target, [1500, 90], 1500, 16, 1, 64)
    q, offsets = target.randn(12, 2, 64), target.ints([first, 5, last])
    out = result_with_splits(
        lambda: oneflash.cache_attention(
            q, *cache, cu_seqlens_q=offsets, out=torch.full_like(q, torch.nan), **options
        )
    )
    assert not out[:first].any() and not out[last:].any()
    expected, _ = check_cache(q[first:last], *cache, cu_seqlens_q=offsets - first, **options)
    torch.testing.assert_close(out[first:last], expected, atol=1e-2, rtol=0)


@cases("form", ["int64", "strided"])
def test_the_form_of_the_lengths_changes_no_split(target, form):
    (*caches, lengths), options = make_cache(target, [2900, 200, 1100], 2900, 16, 1, 64)
    q, offsets = target.randn(72, 2, 64), target.offsets([1, 70, 1])

    def result(change):
        return result_with_splits(
            lambda: oneflash.cache_attention(
                q, *caches, change(lengths), cu_seqlens_q=change(offsets), **options
            )
        )

    change = torch.Tensor.long if form == "int64" else lambda x: x.repeat_interleave(2)[::2]
    assert_same_bits("out", result(change), result(torch.clone))


def test_offsets_that_give_the_same_rows_to_many_spoil_all(target):
    batch, rows = 400, 2000
    k = target.randn(1, 1100, 1, 64).expand(batch, -1, -1, -1)
    q, lengths = target.randn(rows, 1, 64), target.ints([1100] * batch)
    offsets = target.ints([0, 0, rows, rows] * (batch // 4) + [rows])
    out = result_with_splits(
        lambda: oneflash.cache_attention(q, k, k, lengths, cu_seqlens_q=offsets)
    )
    assert out.isnan().all()


def test_a_batch_is_mixed_even_if_its_tokens_divide_evenly(target):
    if target.backend != "mma":
        pytest.skip("decode is mma's")
    cache, options = make_cache(target, [900] * 4, 900, 16, 1, 64, FP16)

    def splits_of_decode(counts):
        q = target.randn(sum(counts), 4, 64, dtype=FP16)
        options.update(cu_seqlens_q=target.offsets(counts))
        plans = candidates_of(lambda: oneflash.cache_attention(q, *cache, **options))
        return next(plan.splits for plan in plans if launches(plan, "decode"))

    assert splits_of_decode([1, 1, 1, 37]) == splits_of_decode([1, 1, 1, 38])
    assert splits_of_decode([1, 1, 1, 37]) > splits_of_decode([8] * 4)


def test_a_bad_length_spoils_only_its_own_sequence(target):
    (q, *caches, lengths), options = mixed_batch(target, 16)

    def call():
        return oneflash.cache_attention(q, *caches, lengths, **options)

    with first_candidate(packs_and_splits, call):
        expected = call()
        lengths[1] = 10**6
        found = call()
    assert found[1:71].isnan().all()
    torch.testing.assert_close(found[[0, 74]], expected[[0, 74]], atol=1e-3, rtol=0)


@cases("page, leftpad", [(1, False), (5, False), (16, True)])
@cases("dim, dtype", [(56, BF16), (128, FP16), (200, BF16)])
def test_gathered_pages(target, dim, dtype, page, leftpad):
    if target.backend != "sm90":
        pytest.skip("only Hopper has a kernel for it")
    cache, options = make_cache(target, [600, 90, 0], 610, page, 2, dim, dtype)
    if leftpad:
        options["cache_leftpad"] = target.ints([131, 3, 0])
    q = target.randn(3, 70, 4, dim, dtype=dtype)
    options.update(window=(300, 0), most=few(target))
    check_plans(lambda plan: launches(plan, "sm90_gather"), check_cache, q, *cache, **options)


def test_the_workspace_does_not_follow_the_keys(target):
    def workspaces(keys):
        q, k, v = target.qkv(1, 70, 1, 4, 1, 64, dtype=FP16)
        k, v = (x.expand(-1, keys, -1, -1) for x in (k, v))
        plans = candidates_of(lambda: oneflash.attention(q, k, v))
        return max(plan.workspace_bytes for plan in plans if splits(plan))

    assert workspaces(2**24) <= workspaces(2**18) + 256  # a counter of tiles


def test_one_split_means_neither_packing_nor_splits(target):
    inputs = target.qkv(1, 70, 9000, 4, 1, 64, dtype=FP16)
    with planning_only():
        (plan,) = plans_of(lambda: oneflash.attention(*inputs, num_splits=1))
    assert (plan.splits, plan.packed_heads) == (1, 1)


@pytest.mark.cuda
@cases("page", [1, 16])
def test_a_graph_replays_with_other_lengths(target, page):
    cache, options = make_cache(target, [20000] * 9, 20000, page, 2, 128)
    q, lengths = target.randn(308, 14, 128), cache[2]
    offsets = target.offsets([300] + [1] * 8)

    def call():
        return oneflash.cache_attention(q, *cache, cu_seqlens_q=offsets, causal=True, **options)

    with first_candidate(packs_and_splits, call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = call()
        for counts in ([1] * 8 + [300], [34] * 8 + [36], [0] * 7 + [8, 100]):
            offsets.copy_(target.offsets(counts))
            lengths.copy_((20000 * torch.rand(9) ** 3).int() + 1)
            graph.replay()
            expected, _ = check_cache(q, *cache, cu_seqlens_q=offsets, causal=True, **options)
            assert_same_bits("out", out, expected)
