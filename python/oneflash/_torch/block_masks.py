"""Lets torch see the tensors in a BlockMask, so that it can be an input of an exported program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from oneflash._block_mask import BlockMask


@dataclasses.dataclass(frozen=True)
class _Context:
    shape: tuple[int, ...]
    is_sparse: bool = dataclasses.field(compare=False)  # a hint, so any mask of the shape will do


def _flatten(mask: BlockMask) -> tuple[list[Any], _Context]:
    return [mask.tiles, mask.bits], _Context(mask.shape, mask._is_sparse)


def _flatten_with_keys(mask: BlockMask) -> tuple[list[Any], _Context]:
    arrays, context = _flatten(mask)
    return list(zip(map(pytree.GetAttrKey, ("tiles", "bits")), arrays)), context


def _unflatten(arrays: Iterable[Any], context: _Context) -> BlockMask:
    tiles, bits = arrays
    mask = BlockMask(tiles, bits, context.shape)
    mask._is_sparse = context.is_sparse
    return mask


def register() -> None:
    pytree.register_pytree_node(
        BlockMask,
        _flatten,
        _unflatten,
        serialized_type_name="oneflash.BlockMask",
        to_dumpable_context=lambda context: [list(context.shape), context.is_sparse],
        from_dumpable_context=lambda saved: _Context(tuple(saved[0]), saved[1]),
        flatten_with_keys_fn=_flatten_with_keys,
    )
    fx_pytree.register_pytree_flatten_spec(BlockMask, lambda mask, _: _flatten(mask)[0])
    torch.serialization.add_safe_globals([BlockMask])  # a saved program holds example inputs
