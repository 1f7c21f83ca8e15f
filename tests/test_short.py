"""The kernels for short sequences, whose backward has all the keys in one tile."""

import pytest
from checks import BF16, CAUSAL, FP16, FP32, cases, check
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


@CAUSAL
@cases("queries, keys", [(81, 81), (50, 200)])
def test_blocks_of_96_keys(target, queries, keys, causal):
    if target.architecture != 90:
        pytest.skip("only Hopper has such a forward")
    inputs = target.qkv(2, queries, keys, 4, 2, 40)
    check_plans(
        lambda plan: launches(plan, "r48_c96"), check, *inputs, causal=causal, backward=False
    )


def test_rows_that_are_not_in_use(target):
    used = dict(seqused_q=target.ints([70, 9, 0, 33]), seqused_k=target.ints([1, 0, 30, 60]))
    check_short(*target.qkv(4, 70, 60, 2, 2, 32), window=(20, 3), **used)


@cases("name", ["mask", "bias", "softcap", "alibi", "dropout", "sinks", "deterministic"])
def test_options(target, name):
    option = make_option(target, name, 2, 49, 49, 3)
    check_short(*target.qkv(2, 49, 49, 3, 3, 32), **option, learned=("sinks",))


@cases("dim, dtype", [(32, BF16), (64, FP16)])
@cases("shape", [(2, 1, 1, 128), (1, 3, 70, 128), (2, 1, 1, 101)])
@cases("form", ["plain", "odd start", "float32"])
def test_a_bias_over_two_blocks(target, form, shape, dim, dtype):
    if target.architecture != 90:
        pytest.skip("only Hopper has such a backward")
    values = target.randn(*shape[:3], shape[3] + 2, dtype=FP32 if form == "float32" else dtype)
    bias = values[..., 1:-1] if form == "odd start" else values[..., :-2]
    check_short(*target.qkv(2, 70, shape[3], 3, 3, dim, dtype=dtype), bias=bias, learned=())
