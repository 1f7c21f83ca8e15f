"""The suite's awkward inputs once more, through the other ways in: FA2, FA3, sdpa and NumPy.

Each way stands in for oneflash's own functions while a test of another file runs.
"""

import functools
import math

import pytest
import test_cache
import test_dense
import test_edges
import test_errors
import test_indices
import test_limits
import test_memory
import test_options
import test_varlen
import torch
from checks import BF16, FP16, assert_same_bits, name_of
from inputs import blank

import flash_attn as fa2
import flash_attn_interface as fa3
import oneflash

pytestmark = pytest.mark.per_device


def through_flash_attn(module):
    names = dict(scale="softmax_scale", window="window_size", dropout="dropout_p")
    names["block_table"] = "block_table" if module is fa2 else "page_table"

    def call(function, *tensors, return_lse=False, lse_flag="return_attn_probs", **options):
        options = {names.get(name, name): value for name, value in options.items()}
        found = function(*tensors, **options, **{lse_flag: return_lse})
        if not return_lse:
            return found
        return found[0], found[1].masked_fill(found[1] == math.inf, -math.inf)

    def attention(q, k, v, **options):
        return call(module.flash_attn_func, q, k, v, **options)

    def varlen_attention(q, k, v, offsets, key_offsets=None, **options):
        offsets = offsets, offsets if key_offsets is None else key_offsets
        too_small = 128, torch.tensor([1], device=q.device)
        return call(module.flash_attn_varlen_func, q, k, v, *offsets, *too_small, **options)

    def cache_attention(q, k, v, lengths, /, **options):
        options.update(cache_seqlens=lengths, lse_flag="return_softmax_lse")
        return call(module.flash_attn_with_kvcache, q, k, v, **options)

    return attention, varlen_attention, cache_attention


def through_sdpa():
    direct = oneflash.attention

    def attention(q, k, v, return_lse=False, **options):
        queries, keys = q.shape[1], k.shape[1]
        theirs = dict(scale=options.get("scale"), dropout_p=options.get("dropout", 0.0))
        if options.get("causal") and queries == keys:
            theirs["is_causal"] = True
        elif options.get("causal") or "window" in options:
            left, right = options.get("window", (keys, 0))
            visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
            theirs["attn_mask"] = visible.triu(keys - queries - left).tril(keys - queries + right)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = oneflash.scaled_dot_product_attention(*heads_first, enable_gqa=True, **theirs)
        if not return_lse:
            return out.transpose(1, 2)
        return out.transpose(1, 2), direct(q, k, v, return_lse=True, **options)[1].detach()

    return (attention,)


def through_numpy():
    """NumPy has no gradients, so each call is made again with torch, and must give its bits."""
    pytest.importorskip("ml_dtypes")

    def as_numpy(x):
        if not isinstance(x, torch.Tensor):
            return x
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        return x.detach().view(bits).numpy().view(str(x.dtype).removeprefix("torch."))

    def mirrored(function):
        @functools.wraps(function)
        def call(*arrays, **options):
            found = function(*map(as_numpy, arrays), **{k: as_numpy(x) for k, x in options.items()})
            caches = [(x, x.clone()) for x in arrays[1:3] if "k" in options]
            expected = function(*arrays, **options)
            pairs = zip(found, expected) if options.get("return_lse") else [(found, expected)]
            assert all(ours.tobytes() == as_numpy(theirs).tobytes() for ours, theirs in pairs)
            for cache, after_numpy in caches:
                assert_same_bits("the cache", cache.nan_to_num(), after_numpy.nan_to_num())
            return expected

        return call

    return map(mirrored, (oneflash.attention, oneflash.varlen_attention, oneflash.cache_attention))


WAYS = dict(
    fa2=lambda: through_flash_attn(fa2),
    fa3=lambda: through_flash_attn(fa3),
    sdpa=through_sdpa,
    numpy=through_numpy,
)
ALL, NOT_SDPA = "fa2 fa3 sdpa numpy", "fa2 fa3 numpy"


def go_through(way, monkeypatch):
    for function in WAYS[way]():
        monkeypatch.setattr(oneflash, function.__name__, function)


# The ways that have the options needed, the test, and its arguments after `target`.
REPEATED = [
    (ALL, test_edges.test_rows_that_see_no_key),
    (ALL, test_edges.test_a_window_of_one_key_returns_v),
    (NOT_SDPA, test_edges.test_window_bounds_are_inclusive, 63),
    (ALL, test_edges.test_no_work, (0, 8, 8), True),
    (ALL, test_edges.test_no_work, (2, 0, 8), True),
    (ALL, test_edges.test_no_work, (2, 8, 0), True),
    (ALL, test_edges.test_the_top_score_less_the_maximum_is_exactly_zero, 1, 64),
    (ALL, test_edges.test_no_finite_number_stands_for_minus_infinity, False),
    (ALL, test_edges.test_tile_padding_does_not_overflow_in_the_backward),
    (ALL, test_edges.test_any_scale, -0.5, 64),
    (ALL, test_edges.test_any_scale, 0.0, 64),
    (NOT_SDPA, test_edges.test_softcap_keeps_masked_keys_masked),
    (ALL, test_edges.test_sums_are_float32, 1),
    ("fa3 numpy", test_edges.test_fp8_error_does_not_grow_with_length, 128),
    *((ALL, test_dense.test_odd_and_wide_head_sizes, dim, BF16) for dim in (1, 59, 512, 1024)),
    *((ALL, test_dense.test_head_sizes, dim, FP16, False) for dim in (72, 104)),
    (ALL, test_dense.test_values_of_another_size, (192, 128), True),
    (NOT_SDPA, test_varlen.test_empty_sequences_before_a_long_one, True),
    (NOT_SDPA, test_varlen.test_nan_in_one_sequence_stays_there, 1, 64),
    ("fa3 numpy", test_varlen.test_unused_rows_may_hold_nan, "packed", 64, True),
    (NOT_SDPA, test_varlen.test_rows_outside_every_sequence_are_zero, [0, 144, 432, 944]),
    (NOT_SDPA, test_varlen.test_no_tokens, ([0, 0], [3, 4])),
    (NOT_SDPA, test_varlen.test_offsets_may_be_int64_or_strided),
    *(
        (ALL, test_memory.test_views_give_the_result_of_dense_copies, form, 72, False)
        for form in ("fused", "transposed", "every other", "misaligned")
    ),
    (NOT_SDPA, test_memory.test_views_give_the_result_of_dense_copies, "misaligned", 128, True),
    (ALL, test_memory.test_broadcast_inputs_and_the_dout_of_a_sum),
    (ALL, test_memory.test_a_batch_beyond_the_grid_limit),
    ("fa2 fa3", test_memory.test_80000_packed_sequences),
    (NOT_SDPA, test_memory.test_offsets_beyond_32_bits, 1),
    (NOT_SDPA, test_limits.test_the_longest_sequence),
    *(
        (NOT_SDPA, test_cache.test_unused_slots_do_not_change_a_bit, place, math.nan)
        for place in ("after the keys", "page tail", "left padding")
    ),
    (NOT_SDPA, test_cache.test_unused_table_entries_are_not_followed, [-1, -1]),
    (NOT_SDPA, test_cache.test_lengths_and_tables_in_any_form),
    (NOT_SDPA, test_cache.test_a_strided_cache_is_updated_in_place),
    (NOT_SDPA, test_cache.test_one_split_gives_the_same_bits_in_any_company, 1),
    ("fa2 sdpa", test_options.test_dropout_follows_torchs_generator),
    ("fa2 fa3", test_options.test_deterministic_backward_repeats, 64, "argument"),
    ("fa2 fa3 sdpa", test_options.test_deterministic_backward_repeats, 64, "torch mode"),
]


def repeated():
    for ways, test, *arguments in REPEATED:
        marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name != "parametrize"]
        for way in ways.split():
            name = f"{way} {test.__name__[5:]} {name_of(arguments)}"
            yield pytest.param(way, test, arguments, marks=marks, id=name)


def require_host_memory(way, target):
    if way == "numpy" and target.backend != "cpu":
        pytest.skip("NumPy arrays go to the CPU back end")


@pytest.mark.parametrize("way,test,arguments", list(repeated()))
def test_hard_case(target, monkeypatch, way, test, arguments):
    require_host_memory(way, target)
    go_through(way, monkeypatch)
    test(target, *arguments)


@pytest.mark.parametrize("way", NOT_SDPA.split())
def test_bad_indices(target, monkeypatch, way):
    require_host_memory(way, target)
    go_through(way, monkeypatch)
    for fault, message in test_indices.CACHE_FAULTS:
        message = message.replace("block_", "page_") if way == "fa3" else message
        test_indices.test_a_bad_cache_index_spoils_only_its_own_sequence(
            target, monkeypatch, fault, message, 1
        )
    for last in ([150, 120], [150, 301], [-3, 300]):
        test_indices.test_bad_offsets_stay_in_bounds(target, monkeypatch, last, "cu_seqlens_q")


@pytest.mark.parametrize("way", ["fa2", "fa3"])
@pytest.mark.parametrize(
    "case", ["mixed dtypes", "6 heads on 4", "v shorter than k", "another device", "NaN scale"]
)
def test_a_wrong_argument_is_named(monkeypatch, way, case):
    go_through(way, monkeypatch)
    test_errors.test_a_wrong_argument_is_named(case)


@pytest.mark.parametrize("way", ["fa2", "fa3"])
@pytest.mark.parametrize("case", ["head dim", "value dim", "heads", "batch", "queries", "keys"])
def test_one_past_a_limit(monkeypatch, way, case):
    go_through(way, monkeypatch)
    _, arguments, name, shape, limit = test_limits.ONE_PAST[case]
    with pytest.raises(ValueError, match=rf"^{name} has shape .* to {limit}$"):
        oneflash.attention(**{**arguments, name: blank(*shape)})


@pytest.mark.parametrize(
    "way,share",
    [("fa2", 1.0), *((way, x) for way in ("fa2", "sdpa") for x in (-0.1, 1.5, math.nan))],
)
def test_dropout_outside_its_range(monkeypatch, way, share):
    go_through(way, monkeypatch)
    with pytest.raises(ValueError, match=f"dropout_p is {share:g}"):
        oneflash.attention(*torch.ones(3, 1, 4, 2, 8), dropout=share)
