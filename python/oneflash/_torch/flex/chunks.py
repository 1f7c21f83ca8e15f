"""Any score function, in torch's own operations on a few queries at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from oneflash._masks.tiles import batches
from oneflash._torch.flex import masks
from oneflash._torch.flex.call import Call, Learned, new_out, new_statistic, shape_of
from oneflash._torch.flex.evaluation import evaluate, indices_along, widened

_SCORES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 25}


class _Chunks:
    def __init__(self, call: Call, q: Tensor, k: Tensor) -> None:
        self.call, self.device = call, q.device
        self.shape = batch, heads, queries, keys = tuple(map(int, shape_of(q, k)))
        self.states = call.mask and masks.block_states(call.mask, (batch, heads, queries, keys))

    def __iter__(self) -> Iterator[slice]:
        batch, heads, queries, keys = self.shape
        budget = _SCORES_AT_ONCE.get(self.device.type, _SCORES_AT_ONCE["cpu"])
        return batches(queries, max(budget // (batch * heads * keys), 1))

    def scores(self, rows: slice, q: Tensor, k: Tensor) -> Tensor:
        """`q` has only those rows."""
        (batch, heads, _, keys), (score_mod, mask, scale, _) = self.shape, self.call
        grouped = widened(q).reshape(batch, k.shape[1], heads // k.shape[1] * q.shape[2], -1)
        scores: Tensor = (grouped @ k.mT).view(batch, heads, -1, keys) * scale
        grid = range(batch), range(heads), range(rows.start, rows.stop), range(keys)
        shown = None
        if mask and self.states is not None:
            indices = [indices_along(*each, self.device) for each in enumerate(grid)]
            shown = masks.visible(mask, self.states, indices, in_one_tile=False)
            scores = scores.where(shown, 0)  # no NaN may come back from a hidden score
        modified = evaluate(score_mod.root, score_mod, grid, self.device, scores)
        modified = modified.to(scores.dtype).expand_as(scores)
        return modified if shown is None else modified.where(shown, -torch.inf)

    def attend(self, rows: slice, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """out, lse and the largest scores."""
        with torch.autocast(self.device.type, enabled=False):
            scores = self.scores(rows, q, k)
            largest = scores.detach().amax(-1, True)
            is_empty = largest == -torch.inf
            weights = (scores - largest.masked_fill(is_empty, 0)).exp()
            total = weights.sum(-1, True).masked_fill(is_empty, 1)
            sums = weights.reshape(*v.shape[:2], -1, v.shape[2]) @ v
            out = sums.view(*q.shape[:3], v.shape[3]) / total
            return out, (largest + total.log())[..., 0], largest[..., 0]


def forward(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    chunks, k, v = _Chunks(call, q, k), widened(k), widened(v)
    results = new_out(q, v), new_statistic(q), new_statistic(q)
    for rows in chunks:
        for whole, part in zip(results, chunks.attend(rows, q[:, :, rows], k, v)):
            whole[:, :, rows] = part
    return results


def backward(
    call: Call, learned: Learned, inputs: Sequence[Tensor], dout: Tensor, dlse: Tensor | None
) -> list[Tensor]:
    q, k, v = inputs
    chunks = _Chunks(call._replace(score_mod=learned.expression), q, k)
    k, v = (widened(x).detach().requires_grad_() for x in (k, v))
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows in chunks:
        some = q[:, :, rows].detach().requires_grad_()
        with torch.enable_grad():
            results = chunks.attend(rows, some, k, v)
        given = [x[:, :, rows] for x in (dout, dlse) if x is not None]
        for total, part in zip((dq[:, :, rows], dk, dv), learned.add(results, given, (some, k, v))):
            if part is not None:
                total += part
    return [dq, dk.to(q.dtype), dv.to(q.dtype)]


def attend_under_autograd(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """For a function whose captured tensors are unknown. The backward calls it again."""
    chunks, k, v = _Chunks(call, q, k), widened(k), widened(v)
    parts = [
        checkpoint(chunks.attend, rows, q[:, :, rows], k, v, use_reentrant=False) for rows in chunks
    ]
    out, lse, largest = (torch.cat(each, 2) for each in zip(*parts))
    return new_out(q, v).copy_(out), lse, largest
