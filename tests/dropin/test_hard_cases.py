"""The suite's awkward inputs once more, with flash-attn's functions in place of oneflash's."""

import math

import pytest
import test_cache
import test_dense
import test_edges
import test_errors
import test_memory
import test_varlen
import torch
from checks import BF16, cases, name_of

import flash_attn as fa2
import flash_attn_interface as fa3
import oneflash

pytestmark = pytest.mark.per_device

RENAMED = dict(scale="softmax_scale", window="window_size", dropout="dropout_p")


@pytest.fixture(params=[fa2, fa3], ids=["fa2", "fa3"])
def interface(request, monkeypatch):
    module = request.param
    names = dict(RENAMED, block_table="block_table" if module is fa2 else "page_table")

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

    for function in (attention, varlen_attention, cache_attention):
        monkeypatch.setattr(oneflash, function.__name__, function)
    return module


REPEATED = [
    (test_edges.test_rows_that_see_no_key,),
    (test_edges.test_a_window_of_one_key_returns_v,),
    (test_edges.test_window_bounds_are_inclusive, 63),
    (test_edges.test_no_work, (0, 8, 8), True),
    (test_edges.test_no_work, (2, 0, 8), True),
    (test_edges.test_no_work, (2, 8, 0), True),
    (test_edges.test_the_top_score_less_the_maximum_is_exactly_zero, 1, 64),
    (test_edges.test_no_finite_number_stands_for_minus_infinity, False),
    (test_edges.test_tile_padding_does_not_overflow_in_the_backward,),
    (test_edges.test_any_scale, -0.5, 64),
    (test_edges.test_any_scale, 0.0, 64),
    (test_edges.test_softcap_keeps_masked_keys_masked,),
    (test_dense.test_odd_and_wide_head_sizes, 1, BF16),
    (test_dense.test_odd_and_wide_head_sizes, 59, BF16),
    (test_dense.test_odd_and_wide_head_sizes, 512, BF16),
    (test_dense.test_values_of_another_size, (192, 128), True),
    (test_varlen.test_nan_in_one_sequence_stays_there, 1, 64),
    (test_varlen.test_rows_outside_every_sequence_are_zero, [0, 144, 432, 944]),
    (test_varlen.test_no_tokens, ([0, 0], [3, 4])),
    (test_varlen.test_offsets_may_be_int64_or_strided,),
    (test_memory.test_views_give_the_result_of_dense_copies, "every other", 72, False),
    (test_memory.test_views_give_the_result_of_dense_copies, "misaligned", 128, True),
    (test_memory.test_broadcast_inputs_and_the_dout_of_a_sum,),
    (test_cache.test_unused_slots_do_not_change_a_bit, "left padding", math.nan),
    (test_cache.test_unused_table_entries_are_not_followed, [-1, -1]),
    (test_cache.test_lengths_and_tables_in_any_form,),
    (test_cache.test_a_strided_cache_is_updated_in_place,),
]


@pytest.mark.parametrize(
    "case", REPEATED, ids=lambda case: f"{case[0].__name__[5:]} {name_of(case[1:])}"
)
def test_hard_case(target, interface, case):
    test, *arguments = case
    test(target, *arguments)


@cases("fault", ["too long for its pages", "appended past its pages"])
def test_a_full_page_names_the_table(target, interface, monkeypatch, fault):
    test_errors.test_a_bad_cache_index_spoils_only_its_own_sequence(
        target, monkeypatch, fault, "block_table", 1
    )


@pytest.mark.parametrize(
    "case", ["mixed dtypes", "6 heads on 4", "v shorter than k", "another device", "NaN scale"]
)
def test_a_wrong_argument_is_named(interface, case):
    test_errors.test_a_wrong_argument_is_named(case)


@cases("share", [-0.1, 1.0, math.nan])
def test_dropout_outside_its_range(share):
    with pytest.raises(ValueError, match=f"dropout is {share:g}"):
        fa2.flash_attn_func(*torch.ones(3, 1, 4, 2, 8), dropout_p=share)
