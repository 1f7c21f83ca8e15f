"""Counts attention operators for FlopCounterMode as torch counts its own: masks change nothing."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from oneflash import _abi
from oneflash._imports import when_imported


def _lengths(x: Tensor, offsets: Tensor | None, rows_axis: int) -> list[int]:
    if offsets is None:
        return [x.shape[rows_axis]]
    if is_fake(offsets) or offsets.is_meta:  # unknown, so take the sequences to be alike
        return [x.shape[0] // max(len(offsets) - 1, 1)] * (len(offsets) - 1)
    lengths: list[int] = offsets.diff().tolist()
    return lengths


def _scores(named: Mapping[str, Any]) -> int:
    """Of one head, over the batch."""
    q, k = named["q"], named["k"]
    if (indices := named.get("indices")) is not None:
        return int(indices.numel() // max(indices.shape[-2], 1))
    axis = 2 if named.get("heads_first") else 1
    queries = _lengths(q, named.get("cu_seqlens_q"), axis)
    keys = _lengths(k, named.get("cu_seqlens_k"), axis)
    table = named.get("block_table", named.get("page_table"))
    if table is not None and named.get("cu_seqlens_k") is None:
        keys = [table.shape[1] * k.shape[axis]]
    if len(keys) == 1 and q.ndim == 4:
        return int(q.shape[0] * queries[0] * keys[0])
    if len(keys) == 1 or q.ndim == 4:
        return sum(queries) * sum(keys)
    return sum(rows * columns for rows, columns in zip(queries, keys))


def _count(names: list[str], *args: Any, out_val: object = None, **kwargs: Any) -> int:
    named = {**dict(zip(names, args)), **kwargs}
    q = named["q"]
    heads = q.shape[1 if named.get("heads_first") else -2]
    dim, value_dim = q.shape[-1], named["v"].shape[-1]
    if "dout" in named:  # QK again, dP, dV, dQ and dK
        depth = 3 * dim + 2 * value_dim
    elif named.get("flags", 0) & _abi.MAX_SCORES:  # QK
        depth = dim + (0 if named["qv"] is None else value_dim)
    else:  # QK and PV
        depth = dim + value_dim * (1 if named.get("qv", named.get("q_v")) is None else 2)
    return int(2 * heads * _scores(named) * depth)


def count_if_attention(operator: torch._ops.OpOverloadPacket, **implied: Any) -> None:
    """Ours and flash-attn's operators give their tensors the same names."""
    names = [argument.name for argument in operator.default._schema.arguments]
    if {"q", "k", "v"} <= set(names) and "directions" not in names:
        formula = functools.partial(_count, names, **implied)
        # Importing the counter would import Triton. torch 2.4's register_flop_formula files a
        # formula under each overload, where the counter does not look.
        when_imported(
            "torch.utils.flop_counter",
            lambda module: module.flop_registry.update({operator: formula}),
        )
