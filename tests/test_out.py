"""out=, on the three attention functions."""

import contextlib

import numpy
import pytest
import torch
from checks import FP32, assert_same_bits, cases
from torch.utils.flop_counter import FlopCounterMode

import oneflash

pytestmark = pytest.mark.per_device
ROUTES = [contextlib.nullcontext, lambda: FlopCounterMode(display=False)]
each_route = pytest.mark.parametrize("route", ROUTES, ids=["direct", "operator"])


def calls_on(target):
    q, k, v = target.qkv(2, 40, 40, 4, 2, 64, 32)
    offsets, lengths = target.offsets([15, 25]), target.ints([40, 9])
    return {
        "dense": lambda **more: oneflash.attention(q, k, v, causal=True, **more),
        "packed": lambda **more: oneflash.varlen_attention(q[0], k[0], v[0], offsets, **more),
        "cache": lambda **more: oneflash.cache_attention(q[:, :1], k, v, lengths, **more),
    }


@each_route
@cases("name", ["dense", "packed", "cache"])
def test_the_result_is_written_into_a_view(target, name, route):
    call = calls_on(target)[name]
    expected, expected_lse = call(return_lse=True)
    whole = expected.new_full((*expected.shape[:-1], 96), torch.nan)
    out = whole[..., 32:64]
    with route():
        assert call(out=out) is out
        found, lse = call(out=out, return_lse=True)
    assert found is out
    assert_same_bits("out", out, expected)
    assert_same_bits("lse", lse, expected_lse)
    assert whole[..., :32].isnan().all() and whole[..., 64:].isnan().all()


@each_route
def test_overlap_is_refused_but_interleaving_is_not(target, route):
    whole = target.randn(2, 21, 4, 2, 64)
    q, k, v, out = whole[:, :20].unbind(2)
    expected, before = oneflash.attention(q, k, v), whole.clone()
    with route():
        for name, wrong in dict(q=q, v=whole[:, 1:, 2]).items():
            with pytest.raises(ValueError, match=f"^out overlaps {name} in memory"):
                oneflash.attention(q, k, v, out=wrong)
        with pytest.raises(ValueError, match=r"^out overlaps k_cache"):
            oneflash.cache_attention(q, k, v, 20, out=k)
        assert torch.equal(whole, before)
        assert_same_bits("out", oneflash.attention(q, k, v, out=out), expected)


@each_route
def test_a_wrong_out_is_named(target, route):
    q, k, v = target.qkv(2, 5, 7, 2, 2, 64)
    with route():
        with pytest.raises(ValueError, match=r"^out has shape \(1, 5, 2, 64\)"):
            oneflash.attention(q, k, v, out=q[:1].clone())
        with pytest.raises(TypeError, match=r"^out has dtype .*float32"):
            oneflash.attention(q, k, v, out=q.to(FP32))
        with pytest.raises(TypeError, match=r"^out is a builtins\.list"):
            oneflash.attention(q, k, v, out=[])
        with pytest.raises(ValueError, match=r"^k requires a gradient, but a call with out"):
            oneflash.attention(q, k.requires_grad_(), v, out=q.clone())
        with torch.no_grad():
            assert oneflash.attention(q, k, v, out=q.clone()).isfinite().all()


@pytest.mark.unguarded
@pytest.mark.large
@pytest.mark.timeout(120)
def test_a_compiled_call_fills_it(target):
    q, k, v = (x.clone() for x in target.qkv(2, 5, 7, 2, 2, 64))
    out = torch.zeros_like(q)
    torch.compile(oneflash.attention, fullgraph=True, backend="aot_eager")(q, k, v, out=out)
    assert_same_bits("out", out, oneflash.attention(q, k, v))


def test_numpy():
    q, k, v, out = numpy.random.randn(4, 1, 9, 2, 8).astype("float32")
    backwards = out[:, ::-1]
    assert oneflash.attention(q, k, v, out=backwards) is backwards
    assert (backwards == oneflash.attention(q, k, v)).all()
    with pytest.raises(ValueError, match=r"^out overlaps k"):
        oneflash.attention(q, k, v, out=k[:, ::-1])
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"^out is updated in place"):
        oneflash.attention(q, k, v, out=out)
