"""cache_attention: appending, pages, rotary, ragged queries."""

import math

import pytest
import reference
import torch
from checks import BF16, FP8, FP16, FP32, assert_output, assert_same_bits, cases, check_cache
from inputs import make_cache, new_keys, rotary

import oneflash

LENGTHS = [300, 0, 17, 128, 513]


@cases("page", [None, 1, 16, 48, 256])
@cases("dtype,dim", [(BF16, 128), (FP16, 64), (BF16, 256), (BF16, 72), (FP32, 64)])
def test_decode(target, dtype, dim, page):
    cache, options = make_cache(target, LENGTHS, 600, page, dim=dim, dtype=dtype)
    check_cache(target.randn(5, 1, 8, dim, dtype=dtype), *cache, **options)


@cases("queries", [1, 4])
@cases("heads", [(2, 2), (14, 2), (16, 1), (40, 1)])
def test_groups_and_speculative_tokens(target, heads, queries):
    cache, _ = make_cache(target, LENGTHS, 600, kv_heads=heads[1], dim=64)
    check_cache(target.randn(5, queries, heads[0], 64), *cache, causal=True)


@cases("page", [None, 16, 256])
@cases("tokens", [1, 3, 140])
def test_append(target, tokens, page):
    cache, options = make_cache(target, LENGTHS, 700, page, room=tokens)
    options.update(new_keys(target, 5, tokens, 2, 128))
    check_cache(target.randn(5, tokens, 4, 128), *cache, causal=True, **options)


@cases("mask", [{}, dict(causal=True), dict(window=(50, 0))])
@cases("rotary_dim", [32, 128])
@cases("interleaved", [False, True])
def test_rotary(target, interleaved, rotary_dim, mask):
    cache, options = make_cache(target, LENGTHS, 600, 16, dtype=FP16, room=3)
    options.update(
        new_keys(target, 5, 3, 2, 128, dtype=FP16), **rotary(target, 600, rotary_dim, FP16)
    )
    q = target.randn(5, 3, 4, 128, dtype=FP16)
    check_cache(q, *cache, rotary_interleaved=interleaved, **options, **mask)


def test_rotary_positions_of_their_own_in_a_prefill(target):
    cache, options = make_cache(target, [5, 100], 300)
    options.update(new_keys(target, 2, 150, 2, 128), **rotary(target, 900, 64, FP32))
    positions = target.ints([700, 0])
    check_cache(
        target.randn(2, 150, 4, 128), *cache, causal=True, rotary_seqlens=positions, **options
    )


@cases("queries", [1, 140])
def test_batch_index_and_left_padding(target, queries):
    (k_cache, v_cache, _), _ = make_cache(target, [200, 0, 300, 140], 500)
    for entry, padding in ((2, 131), (0, 7), (3, 140)):
        k_cache[entry, :padding] = v_cache[entry, :padding] = torch.nan
    options = dict(cache_batch_idx=target.ints([2, 0, 3]), cache_leftpad=target.ints([131, 7, 140]))
    options.update(new_keys(target, 3, queries, 2, 128))
    q = target.randn(3, queries, 4, 128)
    check_cache(q, k_cache, v_cache, target.ints([300, 200, 140]), causal=True, **options)


@cases("page", [None, 16, 256])
def test_prefill_and_decode_in_one_batch(target, page):
    counts = [1, 200, 0, 3, 1]
    cache, options = make_cache(target, LENGTHS, 800, page, room=200)
    offsets = target.offsets(counts)
    options.update(new_keys(target, 205, 2, 128), cu_seqlens_q=offsets, cu_seqlens_k_new=offsets)
    check_cache(target.randn(205, 4, 128), *cache, causal=True, **options)


@cases("page", [16, 256])
def test_varlen_attention_over_pages(target, page):
    (k_cache, v_cache, lengths), options = make_cache(target, LENGTHS, 600, page)
    q, offsets = target.randn(300, 4, 128), target.offsets([140, 0, 17, 3, 140])
    options["causal"] = True
    found = oneflash.varlen_attention(
        q, k_cache, v_cache, offsets, target.offsets(LENGTHS), return_lse=True, **options
    )
    exact = reference.cache_attention(q, k_cache, v_cache, lengths, cu_seqlens_q=offsets, **options)
    assert_output(*found, exact)


@cases("name", ["window", "chunk", "softcap", "alibi_slopes", "sinks"])
def test_options(target, name):
    cache, options = make_cache(target, LENGTHS, 600, 16)
    per_head = torch.rand(8, device=target.device)
    values = dict(
        window=(100, 0), chunk=96, softcap=2.0, alibi_slopes=per_head / 8, sinks=per_head * 4
    )
    check_cache(target.randn(5, 2, 8, 128), *cache, causal=True, **options, **{name: values[name]})


@cases("page", [None, 16])
@cases("q_dtype", [BF16, FP16, FP8])
def test_fp8_cache(target, q_dtype, page):
    cache, options = make_cache(target, LENGTHS, 600, page, dtype=FP8)
    for name in "kv":
        options[f"{name}_descale"] = torch.rand(5, 2, device=target.device) + 0.5
    check_cache(target.randn(5, 1, 8, 128, dtype=q_dtype), *cache, **options)


def test_rows_appended_to_an_fp8_cache_are_divided_by_its_descale(target):
    (k_cache, v_cache, lengths), _ = make_cache(target, [40, 40], 64, dtype=FP8)
    q, new = target.randn(2, 1, 8, 128), new_keys(target, 2, 1, 2, 128)
    new["v"][0, 0, 0, 0] = 1000  # beyond FP8's range
    scales = dict(k_descale=target.ints([[2, 4], [1, 8]]).float() / 4)
    scales["v_descale"] = 2 * scales["k_descale"]
    found = oneflash.cache_attention(q, k_cache, v_cache, lengths, return_lse=True, **new, **scales)
    for name, cache in dict(k=k_cache, v=v_cache).items():
        stored = (new[name][:, 0] / scales[name + "_descale"][..., None]).clamp(-448, 448)
        assert_same_bits(name, cache[:, 40], stored.to(FP8))
    caches = k_cache.float(), v_cache.float()
    assert_output(*found, reference.cache_attention(q, *caches, lengths + 1, **scales))


@cases("page", [None, 64])
@cases("heads", [16, pytest.param(128, marks=pytest.mark.large)])
def test_latent_attention_with_shared_storage(target, heads, page):
    (latent, _, lengths), options = make_cache(target, [300, 65], 320, page, kv_heads=1, dim=576)
    q = target.randn(2, 1, heads, 576)
    check_cache(q, latent, latent[..., :512], lengths, **options)
    check_cache(
        q[..., 512:], latent[..., 512:], latent[..., :512], lengths, qv=q[..., :512], **options
    )


@pytest.mark.large
@cases("num_splits", [0, 1, 7])
@cases("page", [None, 16])
def test_one_long_sequence_among_short_ones(target, page, num_splits):
    cache, options = make_cache(target, [50, 20000, 0, 700, 3], 20000, page, dim=64)
    check_cache(target.randn(5, 1, 8, 64), *cache, num_splits=num_splits, **options)


@pytest.mark.huge
@cases("page", [None, 16])
def test_a_large_batch(target, page):
    lengths = [index * 131 % 2000 for index in range(100)]
    cache, options = make_cache(target, lengths, 2000, page, kv_heads=4)
    check_cache(target.randn(100, 1, 16, 128), *cache, **options)


@cases("filler", [math.nan, math.inf])
@cases("place", ["after the keys", "page tail", "left padding"])
def test_unused_slots_do_not_change_a_bit(target, place, filler):
    page = 2 if place == "page tail" else None
    (k_cache, v_cache, lengths), options = make_cache(target, [1, 3], 3, page, 1, 64, FP16)
    if place == "left padding":
        options["cache_leftpad"] = target.ints([0, 2])
        k_cache[1, :2] = v_cache[1, :2] = torch.nan
    q = target.randn(2, 1, 1, 64, dtype=FP16)

    def attend(value):
        caches = (cache.masked_fill(cache.isnan(), value) for cache in (k_cache, v_cache))
        return oneflash.cache_attention(q, *caches, lengths, **options)

    assert_same_bits("out", attend(filler), attend(0))


@cases("rest", [[], [-1, -1], [2**31 - 1] * 2])
def test_unused_table_entries_are_not_followed(target, rest):
    k_cache, v_cache = (target.randn(3, 16, 2, 64) for _ in "kv")
    table = target.ints([[2, 0, *rest]])
    check_cache(target.randn(1, 1, 4, 64), k_cache, v_cache, target.ints([17]), block_table=table)


@cases("queries", [1, 140])
@cases("page", [None, 1, 16])
def test_a_length_of_minus_one_before_one_new_key_is_padding(target, monkeypatch, page, queries):
    (*caches, lengths), options = make_cache(target, [40, 0], 64, page, room=1)
    q, new = target.randn(2, queries, 4, 128), new_keys(target, 2, 1, 2, 128)
    alone = [cache.clone() for cache in caches]
    first = {name: x[:1] for name, x in {**new, **options}.items()}
    check_cache(q[:1], *(x if page else x[:1] for x in alone), lengths[:1], **first)
    exact = reference.cache_attention(q[:1], *alone, lengths[:1], **first)
    lengths[1] = -1
    if page:
        options["block_table"][1] = -1
    for checked in "01":
        monkeypatch.setenv("ONEFLASH_CHECK", checked)
        out, lse = oneflash.cache_attention(q, *caches, lengths, return_lse=True, **new, **options)
        assert_output(out[:1], lse[:1], exact)
        assert not out[1].any()
        assert (lse[1] == -math.inf).all()
        torch.testing.assert_close(caches, alone, atol=0, rtol=0, equal_nan=True)


def test_lengths_and_tables_in_any_form(target):
    (k_cache, v_cache, lengths), options = make_cache(target, [40, 40], 64, 16)
    q, table = target.randn(2, 1, 4, 128), options["block_table"]
    expected, _ = check_cache(q, k_cache, v_cache, lengths, block_table=table)
    tables = [table.long(), table.T.contiguous().T]
    for other in (40, lengths[0], lengths.long(), lengths.repeat_interleave(2)[::2]):
        for table in tables:
            found = oneflash.cache_attention(q, k_cache, v_cache, other, block_table=table)
            assert_same_bits("out", found, expected)


@cases("name", ["cache_batch_idx", "cache_leftpad", "seqused_q"])
def test_other_indices_in_any_form(target, name):
    inputs = *target.qkv(3, 2, 40, 4, 2, 64), target.ints([9, 40, 25])
    values = target.ints([2, 0, 1])
    expected, _ = check_cache(*inputs, **{name: values})
    for other in (values.long(), values.repeat_interleave(2)[::2]):
        assert_same_bits("out", oneflash.cache_attention(*inputs, **{name: other}), expected)


def test_a_strided_cache_is_updated_in_place(target):
    both = target.randn(2, 2, 2, 100, 64)
    k_cache, v_cache = both.transpose(2, 3)
    new = new_keys(target, 2, 1, 2, 64)
    check_cache(target.randn(2, 1, 4, 64), k_cache, v_cache, target.ints([9, 99]), **new)
    assert torch.equal(both[1, 1, :, 99], new["v"][1, 0])


@cases("queries", [1, 140])
def test_one_split_gives_the_same_bits_in_any_company(target, queries):
    lengths = [700] + [index * 37 % 300 for index in range(63 if queries == 1 else 3)]
    (k_cache, v_cache, lengths), _ = make_cache(target, lengths, 1500, kv_heads=1, dim=64)
    q = target.randn(len(lengths), queries, 4, 64)
    options = dict(causal=True, num_splits=1)
    among = oneflash.cache_attention(q, k_cache, v_cache, lengths, **options)
    for capacity in (700, 1500):
        own = (x[:1, :capacity].contiguous() for x in (k_cache, v_cache))
        assert_same_bits(
            "out", oneflash.cache_attention(q[:1], *own, lengths[:1], **options), among[:1]
        )
