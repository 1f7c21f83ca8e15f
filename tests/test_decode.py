"""How calls with few queries are shared out over a GPU and joined again."""

import random

import pytest
import torch
from checks import BF16, CAUSAL, FP16, FP32, assert_same_bits, assert_within, cases, check_cache
from inputs import FORMS, make_cache, new_keys, view_of
from plans import candidate, check_plans, launches, plans_of

import oneflash


def check_decode(target, *arguments, **options):
    def is_decode(plan):
        return not has_decode(target) or launches(plan, "decode")

    check_plans(is_decode, check_cache, *arguments, **options, most=1)


def has_decode(target):
    """Without tensor cores it is built only for the chips before Ampere."""
    return target.backend in ("", "mma") or (target.backend == "simt" and target.architecture < 80)


@cases("kv_heads,dim", [(1, 128), (2, 64), (3, 72), (8, 64)])
def test_one_sequence_in_many_parts(target, kv_heads, dim):
    length = 12000 // kv_heads
    cache, _ = make_cache(target, [length], length + 9, kv_heads=kv_heads, dim=dim)
    check_decode(target, target.randn(1, 1, 3 * kv_heads, dim), *cache)


@cases("seed", range(6))
def test_ragged_batches(target, seed):
    draw = random.Random(seed)
    batch, queries, group = [2, 7, 33, 131][seed % 4], draw.randint(1, 3), draw.choice([1, 4, 7])
    lengths = [draw.choice([0, 1, 63, 64, 65, 200]) for _ in range(batch)]
    lengths[draw.randrange(batch)] = 900
    dtype, page = draw.choice([BF16, FP16]), draw.choice([None, 16, 40])
    cache, options = make_cache(target, lengths, 910, page, 1, 64, dtype, room=queries)
    options.update(new_keys(target, batch, queries, 1, 64, dtype=dtype))
    q = target.randn(batch, queries, group, 64, dtype=dtype)
    check_decode(target, q, *cache, causal=True, window=draw.choice([None, (300, 0)]), **options)


@cases("page", [None, 16])
@cases("dim, dtype", [(64, FP16), (128, BF16)])
@cases("counts", [[1, 1, 1, 1], [1, 9, 0, 2]])
def test_packed_queries(target, counts, dim, dtype, page):
    cache, options = make_cache(target, [900, 700, 5, 0], 900, page, 1, dim, dtype)
    q = target.randn(sum(counts), 4, dim, dtype=dtype)
    check_decode(target, q, *cache, cu_seqlens_q=target.offsets(counts), causal=True, **options)


@cases("dtype", [FP16, BF16, FP32])
@cases("dim,value_dim", [(64, 64), (128, 72), (200, 256)])
@cases("rows", [1, 4, 5, 11, 16, 19])
def test_any_count_of_rows(target, rows, dim, value_dim, dtype):
    if dtype == FP32 and target.architecture >= 80:
        pytest.skip("tensor cores leave float32 to the tiled kernels")
    q, k, v = target.qkv(2, 1, 420, rows, 1, dim, value_dim, dtype)
    k[:, 300:] *= 4  # so that the running max is raised
    check_decode(target, q, k, v, target.ints([420, 77]))


@cases("dim", [64, 128])
def test_an_index_that_changes_nothing_changes_no_bit(target, dim):
    cache, _ = make_cache(target, [700, 3, 450], 700, dim=dim)
    q = target.randn(3, 2, 8, dim)
    with candidate(0):  # decode is offered first
        plain = oneflash.cache_attention(q, *cache, causal=True)
        indexed = oneflash.cache_attention(
            q, *cache, causal=True, cache_batch_idx=target.ints([0, 1, 2])
        )
    assert_same_bits("out", indexed, plain)


@CAUSAL
@cases("shape", [(2, 1, 1, 700), (1, 6, 3, 700), (2, 6, 1, 700), (1, 1, 3, 1)])
@cases("name", ["mask", "bias"])
def test_masks_and_biases(target, name, shape, causal):
    cache, _ = make_cache(target, [700, 450], 700, dim=64)
    values = target.randn(*shape)
    option = {name: values > -0.5 if name == "mask" else values}
    check_decode(target, target.randn(2, 3, 6, 64), *cache, causal=causal, **option)


def test_keys_that_a_mask_hides_are_not_read(target):
    if not has_decode(target):
        pytest.skip("other kernels read whole blocks")
    q, k, v = target.qkv(2, 1, 900, 4, 2, 128, dtype=FP16)
    mask = torch.zeros(2, 1, 1, 900, dtype=torch.bool, device=target.device)
    mask[0, ..., :77] = mask[1, ..., 500:] = True
    hidden = ~mask.view(2, 900, 1, 1)
    spoiled = [x.masked_fill(hidden, torch.nan) for x in (k, v)]
    with candidate(0):
        (plan,) = plans_of(lambda: oneflash.attention(q, k, v, mask=mask))
        assert launches(plan, "decode")
        assert_same_bits(
            "out",
            oneflash.attention(q, *spoiled, mask=mask),
            oneflash.attention(q, k, v, mask=mask),
        )


@cases("lowest", [-torch.inf, -3e38])
@cases("dim, bias_dtype", [(64, BF16), (128, FP32)])
def test_keys_that_a_bias_pads_are_not_read(target, dim, bias_dtype, lowest):
    if target.architecture != 90 or not has_decode(target):
        pytest.skip("only Hopper's decode kernels look for them")
    q, k, v = target.qkv(3, 1, 900, 4, 2, dim)
    bias = target.randn(3, 1, 1, 900, dtype=bias_dtype)
    bias[0, ..., 77:] = bias[1, ..., :500] = bias[2, ..., 100:650] = lowest
    spoiled = [x.masked_fill(bias.view(3, 900, 1, 1) < -1e38, torch.nan) for x in (k, v)]
    with candidate(0):
        expected, _ = check_cache(q, k, v, None, bias=bias)
        assert_same_bits("out", oneflash.cache_attention(q, *spoiled, None, bias=bias), expected)


def test_a_lowest_bias_hides_nothing_if_all_visible_keys_have_it(target):
    q, k, v = target.qkv(2, 1, 700, 4, 2, 64)
    bias = torch.full((2, 1, 1, 700), -3e38, device=target.device)
    bias[0, ..., 600:] = bias[1, ..., :50] = 0  # past the length, and before the window
    with candidate(0):
        out = oneflash.cache_attention(q, k, v, target.ints([600, 700]), bias=bias, window=(299, 0))
    means = torch.stack([v[0, 300:600], v[1, 400:]]).double().mean(1, keepdim=True)
    assert_within("out", out, means.repeat_interleave(2, 2), 2e-3)


@cases("form", FORMS)
@cases("name", ["k", "v"])
def test_new_keys_in_any_layout(target, name, form):
    k_cache, v_cache = target.randn(2, 400, 2, 128), target.randn(2, 400, 2, 40)
    new = dict(k=target.randn(2, 2, 2, 128), v=target.randn(2, 2, 2, 40))
    new[name] = view_of(target, form, new[name])
    check_decode(
        target, target.randn(2, 2, 4, 128), k_cache, v_cache, target.ints([398, 63]), **new
    )
    assert torch.equal(v_cache[1, 63:65], new["v"][1])


@pytest.mark.cuda
@pytest.mark.per_device
@cases("page", [None, 64])
def test_lengths_that_the_kernel_before_is_still_writing(target, page):
    """oneflash's own kernels let the next one start early, so one of those writes the lengths."""
    cache, where = make_cache(target, [4000] * 4, 4000, page)
    q = target.randn(4, 1, 8, 128)
    # With equal weights the output is V's one row, whose bits are four lengths.
    zeros = torch.zeros(1, 2**18, 1, 8, dtype=FP16, device=target.device)
    lengths = target.ints([4000] * 4)
    row = lengths.view(FP16).expand(zeros.shape)

    def decode(lengths):
        return oneflash.cache_attention(q, *cache[:2], lengths, **where)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        written = oneflash.attention(zeros[:, :1], zeros, row).flatten().view(torch.int32)
        out = decode(written)
    for _ in range(20):
        lengths.random_(1100, 3900)  # much smaller ones would be subnormal in float16
        graph.replay()
        assert (written - lengths).abs().max() < 64  # the mean is rounded
        assert_same_bits("out", out, decode(written))
