"""flex_attention's meaning on the whole score matrix in float64, and functions to try it with."""

import math
import warnings

import pytest
import torch
from checks import EPS, FP32, assert_gradient, assert_output

import oneflash

pytest.importorskip("torch", minversion="2.9")
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

from oneflash._torch.flex import passes

BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 200


def inputs(target, queries=QUERIES, keys=KEYS, dtype=FP32):
    return [x.transpose(1, 2) for x in target.qkv(BATCH, queries, keys, HEADS, 2, 32, dtype=dtype)]


def block_mask(target, mask_mod, queries=QUERIES, keys=KEYS, lead=(None, None), size=128):
    return create_block_mask(mask_mod, *lead, queries, keys, target.device, size)


def grid_of(q, k):
    extents = (*q.shape[:3], k.shape[2])
    return torch.meshgrid(*(torch.arange(n, device=q.device) for n in extents), indexing="ij")


def exact_scores(q, k, score_mod=None, visible=None):
    """The functions get whole arrays of indices. `visible` may also be bools."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores, grid = q.double() @ k.double().mT / math.sqrt(q.shape[3]), grid_of(q, k)
    scores = score_mod(scores, *grid).double() if score_mod else scores
    if visible is not None:
        scores = scores.where(visible(*grid) if callable(visible) else visible, -math.inf)
    return scores


def exact_attention(q, k, v, score_mod=None, visible=None):
    scores = exact_scores(q, k, score_mod, visible)
    is_empty = (scores == -math.inf).all(-1, True)
    scores = scores.masked_fill(is_empty, 0)
    out = scores.softmax(-1) @ v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out * ~is_empty, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def check_flex(
    qkv, make=None, tensors=(), mask=None, *, visible=None, slow=None, flex=oneflash.flex_attention
):
    """`make(*tensors)` gives the score_mod. `slow` is part of the one warning expected."""
    ours = [x.detach().requires_grad_() for x in qkv] + list(tensors)
    exact = [x.detach().double() if x.is_floating_point() else x for x in ours]
    learned = [i for i, x in enumerate(ours) if x.requires_grad]
    for i in learned:
        exact[i].requires_grad_()
    passes._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out, aux = flex(
            *ours[:3], make and make(*ours[3:]), mask, enable_gqa=True, return_aux=AuxRequest(True)
        )
        given = torch.randn_like(out), torch.randn_like(aux.lse).where(aux.lse.isfinite(), 0)
        found = torch.autograd.grad((out, aux.lse), [ours[i] for i in learned], given)
    messages = [str(each.message) for each in caught if "oneflash" in str(each.message)]
    assert [slow in each for each in messages] == [True] if slow else not messages

    if visible is None and mask is not None:
        visible = mask.mask_mod
    results = exact_attention(*exact[:3], make and make(*exact[3:]), visible)
    assert_output(out, aux.lse, results)
    wide = [x.double() for x in given]
    expected = torch.autograd.grad(results, [exact[i] for i in learned], wide, allow_unused=True)
    for i, got, wanted in zip(learned, found, expected):
        wanted = torch.zeros_like(exact[i]) if wanted is None else wanted
        assert got.dtype == ours[i].dtype
        assert_gradient(f"gradient {i}", got, wanted, max(out.dtype, got.dtype, key=EPS.get))


def causal(b, h, i, j):
    return j <= i


class Damped(torch.autograd.Function):
    """It has a derivative of its own."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x + 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return 0.5 * gradient
