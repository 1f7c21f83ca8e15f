"""Derivatives that no kernel gives, recomputed on torch's operators a block of queries at a time.

A block has all the keys that its queries see, so its softmax is whole and the result is exact. Its
scores are bounded in number, so memory is linear. derivatives.py says what a call computes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash._arrays import Arrays
from oneflash._fields import Options, describe_result
from oneflash._torch.arrays import TORCH
from oneflash._torch.blocks import Block, Blocks
from oneflash._torch.derivatives import OUTPUTS, split_directions


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """(batch, heads, rows, n) times (batch, key heads, columns, n), by groups of heads."""
    rows = queries.shape[1] // keys.shape[1] * queries.shape[2]
    grouped = queries.reshape(*keys.shape[:2], rows, queries.shape[3]) @ keys.mT
    return grouped.reshape(*queries.shape[:3], keys.shape[2])


def _weighted(weights: Tensor, values: Tensor) -> Tensor:
    return _scores(weights, values.mT)


def _tangent_of_block(block: Block, x: Arrays, change: Arrays) -> Arrays:
    """`x` and `change` hold the block's parts, with heads before rows."""
    q, k, v = x["q"] * block.scale, x["k"], x["v"]
    scores, terms = _scores(q, k), []
    if "q" in change:
        terms.append(_scores(change["q"] * block.scale, k))
    if "k" in change:
        terms.append(_scores(q, change["k"]))
    if block.softcap:
        capped = torch.tanh(scores / block.softcap)
        scores = capped * block.softcap
        terms = [sum(terms[1:], terms[0]) * (1 - capped * capped)] if terms else []
    if "bias" in x:
        scores = scores + x["bias"]
    if "bias" in change:
        terms.append(change["bias"])
    if block.addend is not None:
        scores = scores + block.addend
    if block.hidden is not None:
        scores = scores.masked_fill(block.hidden, -math.inf)
    if "sinks" in x:
        scores = torch.cat([scores, x["sinks"][:, None, None].expand(*scores.shape[:3], 1)], 3)
    empty = scores.amax(3, keepdim=True) == -math.inf
    weights = scores.masked_fill(empty, 0).softmax(3) * ~empty
    p = weights[..., :-1] if "sinks" in x else weights

    # With s' the change of the scores: lse' = sum(p s'), p' = p (s' - lse'), out' = p' v + p v'.
    moved = p * sum(terms[1:], terms[0]) if terms else torch.zeros_like(p)
    lse = moved.sum(3)
    if "sinks" in change:
        lse = lse + weights[..., -1] * change["sinks"][:, None]
    if block.kept is not None:
        p, moved = p * block.kept, moved * block.kept
    out = _weighted(torch.addcmul(moved, p, lse[..., None], value=-1), v)
    return {"out": out + _weighted(p, change["v"]) if "v" in change else out, "lse": lse}


def _pull_back(outputs: Arrays, cotangents: Arrays, inputs: Arrays, is_last: bool) -> Arrays:
    names = [name for name in cotangents if outputs[name].requires_grad]
    if not names:
        return {name: torch.zeros_like(x) for name, x in inputs.items()}
    found = torch.autograd.grad(
        [outputs[name] for name in names],
        list(inputs.values()),
        [cotangents[name] for name in names],
        create_graph=not is_last,
        materialize_grads=True,
    )
    return dict(zip(inputs, found))


def _along(block: Block, x: Arrays, directions: Sequence[Arrays]) -> Arrays:
    """The derivative along all of the directions."""
    found = _tangent_of_block(block, x, directions[0])
    for direction in directions[1:]:
        # The pull-back is linear in the cotangents, and its transpose is the push-forward.
        cotangents = {name: torch.zeros_like(y).requires_grad_() for name, y in found.items()}
        gradients = _pull_back(found, cotangents, {name: x[name] for name in direction}, False)
        found = _pull_back(gradients, direction, cotangents, False)
    return found


@contextlib.contextmanager
def _own_autograd() -> Iterator[None]:
    """An operator's kernel runs below autograd, which is turned off until it returns."""
    core: Any = torch._C
    keys, exclude = core.DispatchKey, core._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        with torch.enable_grad():
            yield


def _working_dtype(q: Tensor) -> torch.dtype:
    matmul = torch.backends.cuda.matmul
    rounds = (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )
    return torch.float64 if q.is_cuda and q.dtype == torch.float32 and rounds else torch.float32


def _derive(
    options: Options, arrays: Arrays, directions: list[Arrays], wanted: Sequence[str]
) -> list[Tensor]:
    q, dtype = arrays["q"], _working_dtype(arrays["q"])
    blocks = Blocks(options, arrays, dtype)
    described = {name: describe_result(name, arrays, options.heads_first) for name in wanted}
    totals = {name: q.new_zeros(shape, dtype=dtype) for name, (shape, _) in described.items()}
    inputs: Arrays = {
        name: arrays[name] for name in ("q", "k", "v", "bias", "sinks") if name in arrays
    }
    cotangents = {name: arrays["d" + name] for name in OUTPUTS if "d" + name in arrays}
    sources = [name[1:] for name in wanted if name not in OUTPUTS]
    moved = {*sources, *(name for direction in directions[1:] for name in direction)}

    def parts(block: Block, tensors: Arrays) -> Arrays:
        return {name: blocks.part(block, name, x).detach().to(dtype) for name, x in tensors.items()}

    for block in blocks:
        x = parts(block, inputs)
        changes, products = [parts(block, each) for each in directions], parts(block, cotangents)
        with _own_autograd() if moved else contextlib.nullcontext():
            x = {name: part.requires_grad_(name in moved) for name, part in x.items()}
            found = _along(block, x, changes)
            if sources:
                gradients = _pull_back(found, products, {name: x[name] for name in sources}, True)
                found.update({"d" + name: gradient for name, gradient in gradients.items()})
        for name, total in totals.items():
            blocks.part(block, name, total).add_(found[name].detach())
    return [
        totals[name].to(TORCH.dtype(kind) if isinstance(kind, str) else kind)
        for name, (_, kind) in described.items()
    ]


def derive(options: Options, arrays: Arrays, wanted: Sequence[str]) -> Sequence[Tensor]:
    """A call with at least one direction."""
    with torch.autocast(arrays["q"].device.type, enabled=False):
        return _derive(options, *split_directions(arrays), wanted)
