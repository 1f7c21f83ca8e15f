"""Joining attention over disjoint sets of keys."""

import math

import reference
import torch
from checks import BF16, FP32, assert_gradients, assert_output, assert_same_bits, cases

import oneflash


@cases("dtype", [BF16, FP32])
@cases("layout", ["bshd", "bhsd"])
def test_merge_joins_parts_and_their_gradients(target, layout, dtype):
    inputs = [x.requires_grad_() for x in target.qkv(2, 70, 200, 4, 2, 64, dtype=dtype)]
    q, k, v = inputs

    def arrange(x):
        return x.transpose(1, 2) if layout == "bhsd" else x

    parts = [
        oneflash.attention(
            *map(arrange, (q, k[:, keys], v[:, keys])), layout=layout, return_lse=True
        )
        for keys in (slice(0, 130), slice(130, 130), slice(130, 200))
    ]
    out, lse = oneflash.merge(*zip(*parts), layout=layout)
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    exact = reference.attention(*leaves)
    assert_output(arrange(out), lse, exact)
    cotangents = torch.randn_like(q), torch.randn_like(lse)
    found = torch.autograd.grad((arrange(out), lse), inputs, cotangents)
    expected = torch.autograd.grad(exact, leaves, [x.double() for x in cotangents])
    assert_gradients(found, expected, dtype)


def test_merge_does_not_read_empty_parts(target):
    outs, lses = target.randn(3, 5, 2, 40), target.randn(3, 2, 5, dtype=FP32)
    outs[1:], lses[1], lses[2] = torch.nan, math.inf, -math.inf
    lses[0, :, 4] = -math.inf
    out, lse = oneflash.merge(outs, lses)
    assert_same_bits("out", out[:4], outs[0, :4])
    torch.testing.assert_close(lse, lses[0])
    assert not out[4].any()
