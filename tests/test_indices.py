"""Bad lengths, offsets and page numbers are refused, or else never reach outside a tensor."""

import pytest
import torch
from checks import assert_same_bits, cases, results_of

import oneflash

CACHE_FAULTS = [
    ("too long for its pages", "block_table"),
    ("appended past its pages", "block_table"),
    ("appended to a full cache", "cache_seqlens"),
    ("negative length", "cache_seqlens"),
    ("page too high", "block_table"),
    ("page negative", "block_table"),
    ("batch index", "cache_batch_idx"),
    ("batch index negative", "cache_batch_idx"),
    ("left padding", "cache_leftpad"),
    ("rotary position", "rotary"),
]


def refused_or_run(target, monkeypatch, message, call):
    """A checked call must raise. Where checks are off by default, returns the unchecked result."""
    monkeypatch.setenv("ONEFLASH_CHECK", "1")
    with pytest.raises(RuntimeError) as caught:
        call()
    if isinstance(caught.value, oneflash.UnsupportedError):
        raise caught.value
    caught.match(message)
    monkeypatch.delenv("ONEFLASH_CHECK")
    if not target.refuses_bad_indices:
        return call()
    with pytest.raises(RuntimeError, match=message):
        call()
    return None


@cases("queries", [1, 140])
@cases("fault,message", CACHE_FAULTS)
def test_a_bad_cache_index_spoils_only_its_own_sequence(
    target, monkeypatch, fault, message, queries
):
    q, k_cache, v_cache = target.qkv(2, queries, 256, 4, 2, 64)
    new = dict(k=target.randn(2, 1, 2, 64), v=target.randn(2, 1, 2, 64))
    table, angles = target.ints([[0], [1]]), target.randn(200, 16)
    length, options = {
        "too long for its pages": (257, dict(block_table=table)),
        "appended past its pages": (256, dict(new, block_table=table)),
        "appended to a full cache": (256, new),
        "negative length": (-5, new),
        "page too high": (9, dict(new, block_table=table * 2)),
        "page negative": (9, dict(new, block_table=table * -(2**30))),
        "batch index": (9, dict(new, cache_batch_idx=target.ints([0, 2**31 - 1]))),
        "batch index negative": (9, dict(new, cache_batch_idx=target.ints([0, -1]))),
        "left padding": (9, dict(cache_leftpad=target.ints([0, 10]))),
        "rotary position": (200, dict(new, rotary_cos=angles, rotary_sin=angles)),
    }[fault]
    before = [cache.clone() for cache in (k_cache, v_cache)]
    lengths = target.ints([100, length])
    out = refused_or_run(
        target,
        monkeypatch,
        message,
        lambda: oneflash.cache_attention(q, k_cache, v_cache, lengths, **options),
    )
    for cache, old in zip((k_cache, v_cache), before):
        if out is not None:
            old[0, 100] = cache[0, 100]  # the sound sequence's new row
        assert_same_bits("the cache", cache, old)
        whole = cache.new_empty(0).set_(cache.untyped_storage())
        assert (~whole.isnan()).sum() == cache.numel(), "a write strayed outside the cache"
    if out is not None:
        assert out[0].isfinite().all()
        assert out[1].isnan().all()


@cases("side", ["cu_seqlens_q", "cu_seqlens_k"])
@cases("last", [[150, 120], [150, 301], [150, 2**31 - 1], [-3, 300]])
def test_bad_offsets_stay_in_bounds(target, monkeypatch, last, side):
    q, k, v = target.qkv(None, 300, 300, 2, 1, 64)
    good, bad = target.ints([0, 40, 100, 150, 300]), target.ints([0, 40, 100, *last])
    offsets = (bad, good) if side == "cu_seqlens_q" else (good, bad)
    dout = torch.randn_like(q)
    found = refused_or_run(
        target, monkeypatch, side, lambda: results_of(q, k, v, *offsets, dout=dout)
    )
    if found is not None:
        assert found["out"].isnan().any()
        if last[0] > 0:  # a negative offset makes a sequence that overlaps the first
            assert all(found[name][:40].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@cases("name", ["seqused_q", "seqused_k"])
def test_more_rows_in_use_than_there_are(target, monkeypatch, name):
    inputs = target.qkv(2, 100, 100, 2, 1, 64)
    used = {name: target.ints([60, 101])}
    out = refused_or_run(target, monkeypatch, name, lambda: oneflash.attention(*inputs, **used))
    assert out is None or (out[0].isfinite().all() and out[1].isnan().all())
