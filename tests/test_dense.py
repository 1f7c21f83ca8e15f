"""Dense batches: head sizes, lengths, groups of heads and windows, in both passes."""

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


@pytest.mark.required
@CAUSAL
@cases("dim", [64, 128, 256])
@cases("dtype", [BF16, FP16, FP32])
def test_what_each_back_end_must_take(target, dtype, dim, causal):
    if target.backend == "sm90" and dtype == FP32:
        with pytest.raises(oneflash.UnsupportedError, match="sm90"):
            oneflash.attention(*target.qkv(1, 16, 16, 1, 1, dim, dtype=dtype))
    elif target.backend == "mma" and dtype != FP16 and not target.has_ampere_instructions():
        pytest.skip("Turing's tensor cores take float16 only")
    else:
        check(*target.qkv(2, 200, 300, 2, 1, dim, dtype=dtype), causal=causal)


@CAUSAL
@cases("dtype", [BF16, FP16])
@cases("dim", [8, 32, 40, 72, 80, 96, 104, 160, 192, 224])
def test_head_sizes(target, dim, dtype, causal):
    check(*target.qkv(1, 211, 277, 2, 2, dim, dtype=dtype), causal=causal)


@cases("dtype", [BF16, FP32])
@cases("dim", [1, 3, 59, 111, 129, 255, 320, 512, 1024])
def test_odd_and_wide_head_sizes(target, dim, dtype):
    check(*target.qkv(1, 70, 133, 2, 1, dim, dtype=dtype), causal=True)


@CAUSAL
@cases("dims", [(192, 128), (128, 64), (64, 128), (64, 256), (256, 32), (64, 512), (576, 512)])
def test_values_of_another_size(target, dims, causal):
    check(*target.qkv(1, 150, 190, 2, 1, *dims), causal=causal)


@cases("dim", [64, 128, 256])
@cases("edge", [64, 80, 96, 128, 176, 192, 256])
def test_lengths_around_tile_edges(target, edge, dim):
    for queries, keys, causal in [(0, 0, True), (1, -1, False), (-1, 1, True), (1, 1, True)]:
        check(*target.qkv(1, edge + queries, edge + keys, 1, 1, dim), causal=causal)


@CAUSAL
@cases("dim", [64, 128])
@cases("lengths", [(1, 1), (1, 500), (2, 7), (5, 2), (16, 1000), (500, 1), (400, 90), (90, 400)])
def test_unequal_lengths(target, lengths, dim, causal):
    check(*target.qkv(2, *lengths, 4, 2, dim, dtype=FP16), causal=causal)


@cases("queries", [1, 3, 150])
@cases("heads", [(6, 1), (6, 2), (7, 1), (14, 2), (16, 1), (3, 3)])
def test_grouped_heads(target, heads, queries):
    check(*target.qkv(2, queries, 170, *heads, 64), causal=True)


@cases("dim", [64, 128])
@cases("lengths", [(450, 450), (130, 450), (450, 130)])
@cases(
    "options",
    [
        dict(window=(0, 0)),
        dict(window=(37, 0)),
        dict(window=(128, 128)),
        dict(window=(None, 50)),
        dict(window=(200, -1)),
        dict(window=(99, 99), causal=True),
        dict(window=(10**7, -1), causal=True),
        dict(causal=True, top_left=True),
        dict(window=(70, 20), top_left=True),
        dict(chunk=100),
        dict(chunk=128, causal=True),
    ],
)
def test_windows(target, options, lengths, dim):
    check(*target.qkv(1, *lengths, 2, 1, dim), **options)


@pytest.mark.large
@CAUSAL
@cases("dim", [64, 128, 256])
def test_many_key_tiles(target, dim, causal):
    check(*target.qkv(1, 1500, 2100, 2, 1, dim), causal=causal)


@pytest.mark.huge
@cases(
    "options",
    [{}, dict(causal=True), dict(window=(300, 10)), dict(causal=True, deterministic=True)],
)
@cases("dim", [64, 96, 128, 192, 256])
def test_several_tiles_for_every_block(target, dim, options):
    check(*target.qkv(7, 900, 900, 12, 4, dim), **options)


@pytest.mark.huge
@CAUSAL
@cases("dtype", [BF16, FP16, FP32])
def test_long_sequence(target, dtype, causal):
    check(*target.qkv(1, 6000, 6000, 2, 2, 128, dtype=dtype), causal=causal)


@pytest.mark.large
def test_float32_is_as_accurate_as_float32(target):
    inputs = target.qkv(2, 512, 512, 8, 8, 64, dtype=FP32)
    dout = torch.randn_like(inputs[0])
    found = results_of(*inputs, dout=dout)
    leaves = [x.double().requires_grad_() for x in inputs]
    exact, _ = reference.attention(*leaves)
    assert (found["out"] - exact).abs().max() < 1e-6
    for name, gradient in zip("qkv", torch.autograd.grad(exact, leaves, dout.double())):
        assert (found["d" + name] - gradient).abs().max() < 1e-5


@cases("dim", [64, 128])
def test_heads_first_layout(target, dim):
    inputs = target.qkv(2, 150, 210, 4, 2, dim)
    dout = torch.randn_like(inputs[0])
    expected = check(*inputs, dout=dout, causal=True)
    q, k, v, dout = (x.transpose(1, 2).contiguous() for x in (*inputs, dout))
    found = results_of(q, k, v, dout=dout, causal=True, layout="bhsd")
    assert found["out"].is_contiguous()
    assert_same_bits("out", found["out"].transpose(1, 2), expected["out"])
    assert_same_bits("lse", found["lse"], expected["lse"])
    for name in ("dq", "dk", "dv"):
        assert_same_but_for_order(found[name].transpose(1, 2), expected[name])


def test_lse_is_optional(target):
    inputs = target.qkv(2, 150, 210, 4, 2, 64)
    out, _ = oneflash.attention(*inputs, return_lse=True)
    assert_same_bits("out", oneflash.attention(*inputs), out)
