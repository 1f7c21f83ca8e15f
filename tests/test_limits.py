"""Each limit of docs/c-api.md, at the limit and one past it. test_arrays.py has the span's.

Rows that share one place in memory make the largest sizes cheap.
"""

import pytest
import reference
import torch
from checks import FP32, assert_output, cases, check
from inputs import blank

import oneflash
from oneflash import _abi, _calls
from oneflash._options import make_options
from oneflash._torch.arrays import TORCH

LONGEST, MOST_TOKENS, MOST_SEQUENCES = 2**30, 2**31 - 1, 2**31 - 2


@cases("dims", [(1, 1024), (1024, 1)])
def test_the_extreme_head_dims_apart(target, dims):
    check(*target.qkv(1, 70, 133, 2, 1, *dims), causal=True)


@pytest.mark.large
@cases("kv_heads", [1, 21845, 65535])
def test_the_most_heads(target, kv_heads):
    check(*target.qkv(1, 2, 3, 65535, kv_heads, 32))


def check_repeated_key(target, shape, attend):
    """Every key is the same one, and a window shows the last 200."""
    q, k, v = target.qkv(1, 3, 1, 1, 1, 64)
    caches = (x[0, 0].expand(*shape, 1, 64) for x in (k, v))
    out, lse = attend(q if len(shape) == 2 else q[0], *caches, window=(199, 0), return_lse=True)
    assert lse.dtype == FP32
    exact = reference.attention(q, *(x.expand(1, 300, 1, 64) for x in (k, v)), window=(199, 0))
    assert_output(out.view_as(q), lse.view(1, 1, 3), exact)


def test_the_longest_sequence(target):
    check_repeated_key(target, (1, LONGEST), oneflash.attention)


def test_the_longest_packed_sequence_at_the_end_of_the_most_tokens(target):
    offsets = target.ints([0, 3]), target.ints([MOST_TOKENS - LONGEST, MOST_TOKENS])

    def attend(*inputs, **options):
        return oneflash.varlen_attention(*inputs, *offsets, **options)

    check_repeated_key(target, (MOST_TOKENS,), attend)


@cases("pages,size", [(2, LONGEST), (MOST_TOKENS, 1), (MOST_TOKENS, 256)])
def test_the_last_of_the_largest_and_of_the_most_pages(target, pages, size):
    table = target.ints([[pages - 1]]).expand(1, LONGEST // size)
    length = LONGEST if size > 1 else 300  # a CPU checks every entry in use

    def attend(*inputs, **options):
        return oneflash.cache_attention(*inputs, length, block_table=table, **options)

    check_repeated_key(target, (pages, size), attend)


def planned(rows, **arrays):
    """Only planned: a CPU would take minutes to visit so many sequences or queries."""
    arrays.update(dict.fromkeys("qkv", blank(*rows, 1, 1)))
    arrays["out"] = torch.empty(*rows, 1, 1, dtype=torch.float16)
    return _calls.plan(TORCH, make_options(), arrays, _abi.FORWARD)


def test_the_largest_batch_and_the_most_queries_are_accepted():
    offsets = blank(MOST_SEQUENCES + 1, dtype=torch.int32)
    assert planned((MOST_SEQUENCES, 0)) == ("cpu", 0)
    assert planned((0,), cu_seqlens_q=offsets, cu_seqlens_k=offsets) == ("cpu", 0)
    assert planned((1, LONGEST)) == ("cpu", 0)


ONE, OFFSETS = blank(1, 1, 1, 8), torch.tensor([0, 1])
DENSE = oneflash.attention, dict(q=ONE, k=ONE, v=ONE)
PACKED = oneflash.varlen_attention, dict(q=ONE[0], k=ONE[0], v=ONE[0], cu_seqlens_q=OFFSETS)
PAGED = (
    oneflash.cache_attention,
    dict(q=ONE, k_cache=ONE, v_cache=ONE, cache_seqlens=1, block_table=OFFSETS[None]),
)
ONE_PAST = {
    "no head dim": (*DENSE, "q", (1, 1, 1, 0), 1024),
    "head dim": (*DENSE, "q", (1, 1, 1, 1025), 1024),
    "value dim": (*DENSE, "v", (1, 1, 1, 1025), 1024),
    "heads": (*DENSE, "q", (1, 1, 65536, 8), 65535),
    "batch": (*DENSE, "q", (MOST_SEQUENCES + 1, 0, 1, 8), MOST_SEQUENCES),
    "queries": (*DENSE, "q", (0, LONGEST + 1, 1, 8), LONGEST),
    "keys": (*DENSE, "k", (1, LONGEST + 1, 1, 8), LONGEST),
    "packed sequences": (*PACKED, "cu_seqlens_q", (MOST_SEQUENCES + 2,), MOST_SEQUENCES + 1),
    "packed tokens": (*PACKED, "k", (MOST_TOKENS + 1, 1, 8), MOST_TOKENS),
    "pages": (*PAGED, "k_cache", (MOST_TOKENS + 1, 1, 1, 8), MOST_TOKENS),
    "no page size": (*PAGED, "k_cache", (1, 0, 1, 8), LONGEST),
    "page size": (*PAGED, "k_cache", (1, LONGEST + 1, 1, 8), LONGEST),
}


@pytest.mark.parametrize("case", ONE_PAST)
def test_one_past_a_limit_names_the_argument_and_the_limit(case):
    function, arguments, name, shape, limit = ONE_PAST[case]
    with pytest.raises(ValueError, match=rf"^{name} has shape .* to {limit}$"):
        function(**{**arguments, name: blank(*shape, dtype=arguments[name].dtype)})


def test_one_key_past_the_longest_packed_or_paged_sequence():
    k, message = blank(LONGEST + 1, 1, 8), f"{LONGEST + 1}.*{LONGEST}"
    with pytest.raises(RuntimeError, match=message):
        oneflash.varlen_attention(ONE[0], k, k, OFFSETS, OFFSETS * len(k))
    pages = k[None, 1:]
    with pytest.raises(RuntimeError, match=message):
        oneflash.cache_attention(ONE, pages, pages, len(k), block_table=OFFSETS[None] * 0)
