"""Packed batches, and sequences that use only some of their rows."""

import pytest
import reference
import torch
from checks import (
    BF16,
    CAUSAL,
    FP16,
    FP32,
    assert_same_bits,
    assert_same_but_for_order,
    cases,
    check,
    results_of,
)

import oneflash

LENGTHS = [130, 1, 0, 64, 257, 17, 128]


def packed(target, query_lengths, key_lengths, heads=4, kv_heads=2, dim=64, **rest):
    inputs = target.qkv(None, sum(query_lengths), sum(key_lengths), heads, kv_heads, dim, **rest)
    return (*inputs, target.offsets(query_lengths), target.offsets(key_lengths))


@pytest.mark.required
@CAUSAL
@cases("dim", [64, 128, 256])
def test_what_each_back_end_must_take(target, dim, causal):
    check(*packed(target, LENGTHS, LENGTHS, 2, 1, dim, dtype=FP16), causal=causal)


@cases("dtype", [BF16, FP32])
@cases("dim", [32, 59, 72, 96, 160])
def test_head_sizes(target, dim, dtype):
    check(*packed(target, LENGTHS, LENGTHS, 2, 2, dim, dtype=dtype), causal=True)


@cases("dim", [64, 128])
@cases(
    "options",
    [{}, dict(causal=True), dict(window=(40, 3)), dict(chunk=48), dict(causal=True, top_left=True)],
)
def test_unequal_lengths(target, options, dim):
    check(*packed(target, LENGTHS, [5, 300, 40, 0, 257, 129, 90], dim=dim), **options)


def test_key_offsets_default_to_the_queries(target):
    *inputs, offsets, _ = packed(target, LENGTHS, LENGTHS)
    check(*inputs, offsets, causal=True)


@CAUSAL
def test_one_query_a_sequence(target, causal):
    check(*packed(target, [1] * 5, [300, 1, 77, 0, 512], 8, 2, 128), causal=causal)


@pytest.mark.large
@CAUSAL
def test_many_short_sequences(target, causal):
    lengths = [20 + 37 * index % 300 for index in range(70)]
    check(*packed(target, lengths, lengths, 6, 6), causal=causal)


@pytest.mark.huge
@cases("dim", [64, 128, 256])
@cases("options", [{}, dict(causal=True), dict(causal=True, deterministic=True)])
def test_mixed_lengths_with_several_tiles_for_every_block(target, options, dim):
    lengths = [2048, 1777, 37, 1200, 0, 900, 650, 512, 1, 300, 210, 150]
    check(*packed(target, lengths, lengths, 16, 4, dim), **options)


def poison_unused(x, spans):
    used = torch.zeros(x.shape[:-2], dtype=torch.bool, device=x.device)
    for start, length in spans:
        used.view(-1)[start : start + length] = True
    x[~used] = torch.nan


@CAUSAL
@cases("dim", [64, 128])
@cases("form", ["dense", "packed"])
def test_unused_rows_may_hold_nan(target, form, dim, causal):
    used = dict(seqused_q=target.ints([100, 0, 150, 7]), seqused_k=target.ints([129, 50, 200, 0]))
    if form == "dense":
        (q, k, v), offsets = target.qkv(4, 150, 200, 2, 1, dim), ()
    else:
        q, k, v, *offsets = packed(target, [120, 9, 150, 70], [140, 64, 200, 30], 2, 1, dim)
    dout = torch.randn_like(q)
    query_offsets, key_offsets = offsets or (None, None)
    for x in (q, dout):
        poison_unused(x, reference.spans_of(x, query_offsets, used["seqused_q"]))
    for x in (k, v):
        poison_unused(x, reference.spans_of(x, key_offsets, used["seqused_k"]))
    check(q, k, v, *offsets, dout=dout, causal=causal, **used)


@cases("dim", [64, 128, 256])
@cases("spoiled", [0, 1])
def test_nan_in_one_sequence_stays_there(target, spoiled, dim):
    q, k, v, *offsets = packed(target, [70, 70], [70, 70], 2, 1, dim)
    dout = torch.randn_like(q)
    clean = check(q, k, v, *offsets, dout=dout)
    bad, good = (slice(0, 70), slice(70, 140))[:: 1 - 2 * spoiled]
    for x in (q, k, v, dout):
        x[bad] = torch.nan
    found = results_of(q, k, v, *offsets, dout=dout)
    assert_same_bits("out", found["out"][good], clean["out"][good])
    for name in ("dq", "dk", "dv"):
        assert_same_but_for_order(found[name][good], clean[name][good])


@cases("offsets", [[0, 144, 432, 944], [3, 144, 432, 946]])
def test_rows_outside_every_sequence_are_zero(target, offsets):
    found = check(*target.qkv(None, 946, 946, 2, 1, 64), target.ints(offsets), causal=True)
    for name in ("out", "dq", "dk", "dv"):
        assert not found[name][: offsets[0]].any()
        assert not found[name][offsets[-1] :].any()


@pytest.mark.large
@cases("deterministic", [False, True])
def test_empty_sequences_before_a_long_one(target, deterministic):
    inputs = packed(target, [0, 0, 1023], [0, 1, 2045], 2, 2, 128)
    found = check(*inputs, deterministic=deterministic)
    assert not found["dk"][0].any()
    assert not found["dv"][0].any()


@cases("lengths", [([], []), ([0, 0], [0, 0]), ([0, 0], [3, 4]), ([3, 4], [0, 0])])
def test_no_tokens(target, lengths):
    check(*packed(target, *lengths))


def test_offsets_may_be_int64_or_strided(target):
    q, k, v, offsets, _ = packed(target, LENGTHS, LENGTHS)
    expected = oneflash.varlen_attention(q, k, v, offsets)
    for other in (offsets.long(), offsets.repeat_interleave(3)[::3]):
        assert_same_bits("out", oneflash.varlen_attention(q, k, v, other, offsets), expected)
        assert_same_bits("out", oneflash.varlen_attention(q, k, v, offsets, other), expected)
