"""The checks of a contestant's results: a sample against float64, and all against a peer's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import oneflash
from oneflash._bench.workload import Workload

_SAMPLED_ROWS = 48
_TOLERANCES = {"fp32": 2e-3, "fp16": 4e-3, "bf16": 2e-2, "fp8": 8e-2}  # of the relative L2 error
_MOST_APART = 0.1  # two contestants' results for one token and head, over their size


class WrongResult(Exception):
    pass


def agree(found: Sequence[Tensor], other: Sequence[Tensor]) -> bool:
    """Whether two sets of results are alike for every token and head."""
    for one, two in zip(found, other):
        sizes = torch.linalg.vector_norm(two, dim=-1, dtype=torch.float32)
        errors = torch.linalg.vector_norm(one - two, dim=-1, dtype=torch.float32)
        if not (errors <= _MOST_APART * (sizes + sizes.square().mean().sqrt()) + 1e-3).all():
            return False
    return True


def _with_dv_in_dk(dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
    """With qv, v stands for the first columns of k, and gets their gradient too."""
    return dq, dk + torch.nn.functional.pad(dv, (0, dk.shape[-1] - dv.shape[-1]))


class Sample:
    """Some query rows of one head, in float64. With dout zero elsewhere they decide every gradient.

    That keeps the check cheap at any length.
    """

    def __init__(self, work: Workload) -> None:
        row = self.row = work.row
        self.work = work
        options = work.feature_options
        # A dropout mask is exported from the first head on, so that one is sampled.
        self.entry, self.head = (0, 0) if "dropout" in options else (row.batch - 1, row.heads - 1)
        if row.query_lengths:
            self.entry = row.query_lengths.index(row.queries)
        elif row.lengths:
            self.entry = row.lengths.index(row.keys)
        queries, keys = work.query_lengths[self.entry], work.key_lengths[self.entry]
        self.rows = torch.linspace(0, queries - 1, _SAMPLED_ROWS).long().unique().to(work.device)

        parts = self._queries(work.q), self._keys(work.k), self._keys(work.v)
        q, k, v = (part.double().requires_grad_() for part in parts)
        scores = q @ k.T * row.dim**-0.5
        if "softcap" in options:
            scores = options["softcap"] * torch.tanh(scores / options["softcap"])
        if "alibi_slopes" in options:
            distance = self.rows[:, None] + keys - queries - torch.arange(keys, device=work.device)
            scores = scores - options["alibi_slopes"][self.head] * distance.abs()
        if row.feature == "distances" and work.bias is not None:
            distance = self.rows[:, None] + keys - 1 - torch.arange(keys, device=work.device)
            scores = scores + work.bias[self.head][distance]
        elif work.bias is not None:
            scores = scores + self._scores(work.bias)
        weights = scores.exp() * work.visible(self.rows, queries, keys)
        if work.mask is not None:
            weights = weights * self._scores(work.mask)
        if "indices" in options:
            chosen = options["indices"][self.entry, self.rows].long()
            weights = weights * torch.zeros_like(weights).scatter_(1, chosen, 1)
        sink = options["sinks"][self.head].double().exp() if "sinks" in options else 1e-100
        weights = weights / (weights.sum(-1, keepdim=True) + sink)
        if "dropout" in options:
            share = options["dropout"]
            keep = oneflash.dropout_mask(options["rng_state"], (1, 1, queries, keys), share)
            weights = weights * keep[0, 0, self.rows] / (1 - share)
        self.out, self.leaves = weights @ v, (q, k, v)

    def _scores(self, x: Tensor) -> Tensor:
        row = self.row
        return x.expand(row.batch, row.heads, row.queries, -1)[self.entry, self.head, self.rows]

    def _sequence(self, x: Tensor) -> Tensor:
        """Of queries, or of keys that are packed like them."""
        if self.work.offsets is None:
            return x[self.entry]
        lengths = self.work.query_lengths
        return x.narrow(0, sum(lengths[: self.entry]), lengths[self.entry])

    def _queries(self, x: Tensor) -> Tensor:
        return self._sequence(x)[:, self.head].float()[self.rows]

    def _keys(self, x: Tensor) -> Tensor:
        x = x.select(-2, self.head // (self.row.heads // self.row.kv_heads))
        table = self.work.block_table
        if table is not None:
            own = x.float()[table[self.entry]].flatten(0, 1)
        else:
            own = self._sequence(x) if self.row.packed else x[self.entry]
        return own[: self.work.key_lengths[self.entry]]

    def _require(self, name: str, whole: Tensor, found: Tensor, exact: Tensor) -> None:
        error = float((found.double() - exact).norm() / exact.norm().clamp(min=1e-3))
        if not whole.isfinite().all():
            raise WrongResult(f"wrong result: {name} is not finite")
        if error > _TOLERANCES[self.row.dtype]:
            raise WrongResult(f"wrong result: {name} is off by {error:.1%}")

    def check_output(self, out: Tensor) -> None:
        self._require("out", out, self._queries(out.detach()), self.out.detach())

    def check_gradients(self, backward: Callable[[Tensor], Sequence[Tensor]]) -> None:
        dout = torch.zeros_like(self.work.dout)
        sampled = self._queries(self.work.dout)
        self._sequence(dout)[self.rows, self.head] = sampled.to(dout.dtype)
        exact = torch.autograd.grad(self.out, self.leaves, sampled.double(), retain_graph=True)
        results = backward(dout)
        if self.row.by_qv:
            exact, results = _with_dv_in_dk(*exact), _with_dv_in_dk(*results)
        for name, whole, expected in zip(("dq", "dk", "dv"), results, exact):
            found = self._queries(whole) if name == "dq" else self._keys(whole)
            self._require(name, whole, found, expected)
