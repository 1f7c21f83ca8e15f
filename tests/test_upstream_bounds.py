"""Each of FlashAttention's accuracy tests with its own factors, some tighter than those of `check`.

An error is the largest difference from the exact result, rounded to the result's type. It may be a
small multiple of the error of ordinary code in that type.
"""

import pytest
import reference
import torch
from checks import BF16, FP8, FP16, cases
from inputs import make_cache

import oneflash


def error(found, exact, dtype):
    return (found.detach().double() - exact.detach().to(dtype).double()).abs()


def results(function, inputs, dout, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, **options)[0]
    return out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))


# Queries, keys, factors on q and on k and v, options; then (factor, allowance) for the output and
# for the gradients.
TESTS = {
    "equal lengths": (256, 256, 1, 1, {}, (2, 0), (2, 0)),
    "causal": (113, 203, 1, 1, dict(causal=True), (2, 1e-5), (2, 1e-5)),
    "window": (256, 108, 1, 1, dict(window=(60, 20)), (2, 1e-5), (2, 1e-5)),
    "split keys": (3, 1024, 1, 1, {}, (2, 1e-5), (2, 2e-4)),
    "enlarged": (200, 200, 5, 3, dict(causal=True), (2, 0), (5, 1e-3)),
}


@cases("dtype", [BF16, FP16])
@cases("dim", [64, 128])
@pytest.mark.parametrize("name", TESTS)
def test_both_passes(target, name, dim, dtype):
    queries, keys, q_factor, kv_factor, options, for_output, for_gradients = TESTS[name]
    q, k, v = target.qkv(2, queries, keys, 4, 4, dim, dtype=dtype)
    inputs, dout = (q * q_factor, k * kv_factor, v * kv_factor), torch.randn_like(q)
    ours = results(oneflash.attention, inputs, dout, return_lse=True, **options)
    exact = results(reference.attention, [x.double() for x in inputs], dout, **options)
    plain = results(reference.attention, inputs, dout, plain=dtype, **options)
    for index, result in enumerate(("out", "dq", "dk", "dv")):
        factor, allowance = for_gradients if index else for_output
        found, ordinary = (error(x[index], exact[index], dtype).max() for x in (ours, plain))
        assert found <= factor * ordinary + allowance, result


@cases("queries", [1, 140])
@cases("dtype,largest,mean", [(BF16, 2, 1.5), (FP16, 2, 1.5), (FP8, 4, 3)])
def test_a_cache_in_the_largest_and_the_mean_error(target, dtype, largest, mean, queries):
    cache, _ = make_cache(target, [300, 170, 513], 600, dtype=dtype)
    q = target.randn(3, queries, 8, 128, dtype=dtype)
    out = oneflash.cache_attention(q, *cache, causal=True)
    wide = cache[0].float(), cache[1].float(), cache[2]
    exact, _ = reference.cache_attention(q, *wide, causal=True)
    plain, _ = reference.cache_attention(q, *wide, causal=True, plain=out.dtype)
    found, ordinary = (error(x, exact, out.dtype) for x in (out, plain))
    assert found.max() <= largest * ordinary.max() + 1e-5
    assert found.mean() <= mean * ordinary.mean()
