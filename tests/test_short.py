"""The kernels for short sequences, whose backward has all the keys in one tile."""

import pytest
from checks import BF16, CAUSAL, FP16, cases, check
from inputs import make_option
from plans import check_plans, launches


@pytest.fixture(autouse=True)
def _where_there_are_such_kernels(target):
    if target.backend != "mma" or not target.has_ampere_instructions():
        pytest.skip("they are mma's, from sm_80")


def check_short(*arguments, **options):
    def is_short(plan):
        return launches(plan, "mma_short")

    check_plans(is_short, check, *arguments, **options, backward=False)
    check_plans(is_short, check, *arguments, **options)


@CAUSAL
@cases("queries, keys", [(8, 8), (49, 49), (90, 20), (17, 64)])
@cases("dim, dtype", [(16, BF16), (40, FP16), (128, BF16)])
def test_shapes(target, dim, dtype, queries, keys, causal):
    check_short(*target.qkv(2, queries, keys, 4, 2, dim, dtype=dtype), causal=causal)


def test_rows_that_are_not_in_use(target):
    used = dict(seqused_q=target.ints([70, 9, 0, 33]), seqused_k=target.ints([1, 0, 30, 60]))
    check_short(*target.qkv(4, 70, 60, 2, 2, 32), window=(20, 3), **used)


@cases("name", ["mask", "bias", "softcap", "alibi", "dropout", "sinks", "deterministic"])
def test_options(target, name):
    option = make_option(target, name, 2, 49, 49, 3)
    check_short(*target.qkv(2, 49, 49, 3, 3, 32), **option, learned=("sinks",))
