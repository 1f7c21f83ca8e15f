"""`indices`: each query attends to the keys in its own list."""

import numpy
import pytest
import torch
from checks import (
    BF16,
    FP8,
    FP16,
    FP32,
    TAKES_GIGABYTES,
    assert_same_bits,
    cases,
    check,
    check_cache,
    results_of,
)
from inputs import OPTIONS, key_lists, latent, make_cache, make_option, new_keys, rotary, view_of
from plans import launches, plans_of
from test_max_scores import check_max

import oneflash


@cases(
    "heads, kv_heads, dims, count, dtype",
    [
        (12, 1, (128,), 70, BF16),
        (4, 2, (64,), 33, FP16),
        (3, 3, (20, 36), 1, BF16),
        (40, 2, (256,), 64, BF16),
        (70, 1, (192, 128), 130, FP16),
        (6, 2, (40,), 200, FP32),
    ],
)
def test_shapes(target, heads, kv_heads, dims, count, dtype):
    inputs = target.qkv(2, 3, 90, heads, kv_heads, *dims, dtype=dtype)
    indices = key_lists(target, (2, 3, kv_heads, count), 90)
    check(*inputs, indices=indices, normal=count > 1)


@cases("heads, dim, dtype", [(64, 576, BF16), (70, 512, FP16), (16, 576, FP16)])
def test_latent_keys(target, heads, dim, dtype):
    inputs, indices = (
        latent(target, 1, 2, 300, heads, dim, dtype),
        key_lists(target, (1, 2, 200), 300),
    )
    plans = plans_of(lambda: check(*inputs, indices=indices, causal=True))
    assert target.backend != "sm90" or all(launches(plan, "wgmma_wide") for plan in plans)


@TAKES_GIGABYTES
@cases("count", [70, 300])  # fewer than the sort has buckets, and more
@cases("dim, form", [(128, "int64"), (128, "shared"), (72, "packed"), (576, "strided")])
def test_lists_that_are_sorted_first(target, dim, form, count):
    keys, kv_heads = (
        700 if target.chip or target.backend == "cpu" else 40_000,
        1 if dim == 576 else 2,
    )
    inputs = latent(target, 2, 2, keys, 8) if dim == 576 else target.qkv(2, 2, keys, 8, 2, dim)
    indices, offsets = key_lists(target, (2, 2, kv_heads, 600), keys, torch.int64), []
    indices[..., 4] = 2**32 + 5
    indices = indices[..., : 2 * count : 2] if form == "strided" else indices[..., :count]
    if form == "shared":
        indices = indices[:, :, 0].clamp(max=keys).int()
    if form == "packed":
        *inputs, indices = (x.flatten(0, 1) for x in (*inputs, indices))
        offsets = [target.offsets([1, 3]), target.offsets([keys + 9, keys - 9])]
    _, backward = plans_of(lambda: check(*inputs, *offsets, indices=indices, causal=True))
    assert backward.backend == "cpu" or launches(backward, "sort_lists")


def test_wide_values_of_their_own(target):
    check(*target.qkv(1, 2, 99, 8, 2, 512), indices=key_lists(target, (1, 2, 2, 140), 99))


@cases("name", OPTIONS)
def test_with_each_option(target, name):
    options = make_option(target, name, 2, 5, 60, 4)
    check(*target.qkv(2, 5, 60, 4, 2, 64), indices=key_lists(target, (2, 5, 40), 60), **options)


@cases("options", [dict(window=(9, 2)), dict(chunk=16), dict(causal=True, top_left=True)])
def test_positions_are_those_of_the_keys(target, options):
    indices = key_lists(target, (1, 20, 50), 40, torch.int64)
    check(*target.qkv(1, 20, 40, 2, 1, 32), indices=indices, **options)


def test_a_block_mask_and_a_capped_broadcast_bias(target):
    mask = oneflash.BlockMask.from_dense(target.randn(3, 140) > -0.5)
    options = dict(mask=mask, bias=target.randn(1, 1, 1, 140, dtype=FP32), softcap=5.0)
    check(*target.qkv(2, 3, 140, 4, 1, 32), indices=key_lists(target, (2, 3, 70), 140), **options)


def test_a_row_that_a_huge_bias_pads(target):
    bias = target.randn(1, 1, 3, 30, dtype=FP32)
    bias[:, :, 1] = torch.finfo(FP32).min
    q, k, v = target.qkv(1, 3, 30, 2, 1, 32, dtype=FP32)
    indices = torch.randperm(30, device=target.device)[:20].expand(1, 3, 20)
    check(q, k, v, indices=indices, bias=bias, learned=())


def test_packed_sequences(target):
    offsets = target.offsets([4, 0, 3, 2]), target.offsets([50, 7, 20, 0])
    q, k, v = target.qkv(None, 11, 80, 4, 2, 64)
    q[9:] = k[77:] = v[77:] = torch.nan
    check(q, k, v, *offsets, indices=key_lists(target, (11, 2, 40), 50), causal=True)


def test_unlisted_keys_may_hold_nan(target):
    q, k, v = target.qkv(1, 4, 64, 4, 1, 64)
    indices, dout = key_lists(target, (1, 4, 20), 32) * 2, torch.randn_like(q)
    clean = results_of(q, k, v, dout=dout, indices=indices, deterministic=True)
    k[:, 1::2] = v[:, 1::2] = torch.nan
    for name, x in results_of(q, k, v, dout=dout, indices=indices, deterministic=True).items():
        assert_same_bits(name, x, clean[name])


@cases("page, dtype", [(None, BF16), (16, FP16), (7, FP8)])
def test_a_cache(target, page, dtype):
    cache, where = make_cache(target, [90, 31], 100, page, 2, 64, dtype, room=2)
    options = dict(indices=key_lists(target, (2, 2, 50), 92), causal=True, **where)
    if dtype != FP8:
        options.update(new_keys(target, 2, 2, 2, 64, dtype=dtype), **rotary(target, 100, 32, dtype))
    check_cache(target.randn(2, 2, 8, 64, dtype=BF16 if dtype == FP8 else dtype), *cache, **options)


def test_a_paged_latent_cache_with_qv(target):
    (k, _, lengths), where = make_cache(target, [200, 70], 200, 64, 1, 576)
    q, where["indices"] = target.randn(2, 1, 64, 576), key_lists(target, (2, 1, 150), 200)
    check_cache(q[..., 512:], k[..., 512:], k[..., :512], lengths, qv=q[..., :512], **where)


def test_max_scores(target):
    check_max(
        "attention", *target.qkv(1, 5, 50, 4, 2, 32), indices=key_lists(target, (1, 5, 9), 50)
    )


def test_no_index_leaves_the_tensors(target):
    wild = [-(2**63), -(2**32) + 3, -1, 2**31, 2**32 + 5, 2**63 - 1, 30, 4]
    indices = target.ints([[wild, wild[:-1] + wild[:1]]], torch.int64)
    found = check(*target.qkv(1, 2, 30, 2, 1, 32), indices=indices, normal=False)
    assert not found["out"][:, 1].any() and found["dv"][:, 4].any()


def test_empty_lists(target):
    assert not check(*target.qkv(1, 3, 9, 2, 1, 32), indices=target.ints([[[]] * 3]))["dk"].any()


def test_any_strides(target):
    inputs = [view_of(target, "every other", x) for x in target.qkv(2, 3, 40, 4, 2, 32)]
    check(*inputs, indices=key_lists(target, (60, 2, 3, 2), 40).permute(3, 2, 1, 0)[..., ::2])


@cases("scale", [1e-20, 1.0, 1e20])
def test_deterministic_sums_repeat_and_keep_their_accuracy(target, scale):
    q, k, v = target.qkv(1, 40, 8, 2, 1, 32, dtype=FP32)
    options = dict(indices=key_lists(target, (1, 40, 70), 8), deterministic=True)
    options.update(dout=torch.randn_like(q) * scale, bias=target.randn(1, 1, 1, 8, dtype=FP32))
    first, second = (check(q, k, v, **options) for _ in range(2))
    for name in first:
        assert_same_bits(name, first[name], second[name])
    ordinary = results_of(q, k, v, **{**options, "deterministic": False})
    torch.testing.assert_close(first["dk"] / scale, ordinary["dk"] / scale, atol=1e-4, rtol=1e-4)


@pytest.mark.huge
@pytest.mark.per_device
def test_memory_follows_the_count(target):
    q, k, v = target.qkv(1, 4096, 2**20, 8, 1, 64)
    (plan,) = plans_of(
        lambda: oneflash.attention(q, k, v, indices=key_lists(target, (1, 4096, 64), 2**20))
    )
    assert plan.workspace_bytes == 0


def test_numpy_vmap_and_compile():
    q, k, indices = torch.randn(3, 4, 2, 8), torch.randn(3, 9, 1, 8), torch.randint(9, (3, 4, 5))

    def attend(q, k, indices):
        return oneflash.attention(q, k, k, indices=indices)

    expected = attend(q, k, indices)
    assert numpy.array_equal(attend(q.numpy(), k.numpy(), indices.numpy()), expected)
    assert torch.equal(torch.vmap(attend)(q[:, None], k[:, None], indices[:, None])[:, 0], expected)
    assert torch.equal(
        torch.compile(attend, backend="aot_eager", fullgraph=True)(q, k, indices), expected
    )


@pytest.mark.parametrize(
    "error, message, indices",
    [
        (TypeError, "indices has dtype float32.*int32", torch.zeros(1, 4, 5)),
        (ValueError, r"indices has shape \(1, 3, 1, 5\)", torch.zeros(1, 3, 5).int()),
        (ValueError, r"indices has shape \(1, 4, 4, 5\)", torch.zeros(1, 4, 4, 5).int()),
        (TypeError, "indices is a builtins.list", [[0]]),
    ],
)
def test_errors(error, message, indices):
    q, k = torch.zeros(1, 4, 4, 8), torch.zeros(1, 9, 2, 8)
    with pytest.raises(error, match=message):
        oneflash.attention(q, k, k, indices=indices)
