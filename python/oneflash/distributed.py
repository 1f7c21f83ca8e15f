"""Attention over a sequence that is split among the ranks of a torch.distributed group."""

from __future__ import annotations

from typing import Any

from oneflash._arrays import Array

__all__ = ["attention", "shard", "unshard"]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    group: Any = None,
    strategy: str = "ring",
    order: str = "contiguous",
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    deterministic: bool = False,
    check: bool = True,
) -> Array:
    """This rank's rows of attention over the whole sequence. Every rank of `group` must call it.

    q, k and v are this rank's torch tensors (batch, rows, heads, dim), of the same shape on every
    rank. `order` says which rows they are: see `shard`.

    strategy="ring" passes keys and values from rank to rank while each computes. "heads" trades
    rows for heads, so the number of ranks must divide the number of query heads.

    `check` first makes sure that all ranks agree on shapes and options, at the cost of one small
    collective and a wait for the GPU. Without it, ranks that disagree may hang.
    """
    from oneflash._torch import context_parallel

    settings = context_parallel.Settings(strategy, order, causal, scale, softcap, deterministic)
    return context_parallel.attention(q, k, v, group, settings, check)


def shard(x: Array, *, group: Any = None, order: str = "contiguous", dim: int = 1) -> Array:
    """This rank's rows of a whole sequence, which lies along `dim`.

    With "contiguous", rank r of n gets the r-th of n pieces. With "zigzag" it gets pieces r and
    2n - 1 - r of 2n, which gives every rank the same amount of causal work.
    """
    from oneflash._torch import context_parallel

    return context_parallel.shard(x, group, order, dim)


def unshard(x: Array, *, group: Any = None, order: str = "contiguous", dim: int = 1) -> Array:
    """The whole sequence, gathered from every rank's `shard` of it.

    Its gradient is this rank's shard of the incoming one: right when all ranks go on to compute
    the same loss.
    """
    from oneflash._torch import context_parallel

    return context_parallel.unshard(x, group, order, dim)
