"""Lets torch see the tensors in a BlockMask, so that it can be an input of an exported program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from oneflash._block_mask import BlockMask
from oneflash._masks.tiles import Tiles


@dataclasses.dataclass(frozen=True)
class _Context:
    shape: tuple[int, ...]
    names: tuple[str, ...]
    hints: int = dataclasses.field(compare=False)  # so any mask of the shape and form will do


def _flatten(mask: BlockMask) -> tuple[list[Any], _Context]:
    arrays = mask._arrays()
    return list(arrays.values()), _Context(mask.shape, tuple(arrays), mask._hints)


def _flatten_with_keys(mask: BlockMask) -> tuple[list[Any], _Context]:
    arrays, context = _flatten(mask)
    keys = (pytree.GetAttrKey(name.removeprefix("mask_")) for name in context.names)
    return list(zip(keys, arrays)), context


def _unflatten(arrays: Iterable[Any], context: _Context) -> BlockMask:
    tiles = Tiles(dict(zip(context.names, arrays)), context.hints)
    return BlockMask._with_shape(tiles, context.shape)


def register() -> None:
    pytree.register_pytree_node(
        BlockMask,
        _flatten,
        _unflatten,
        serialized_type_name="oneflash.BlockMask",
        to_dumpable_context=lambda context: [
            list(context.shape),
            list(context.names),
            context.hints,
        ],
        from_dumpable_context=lambda saved: _Context(tuple(saved[0]), tuple(saved[1]), saved[2]),
        flatten_with_keys_fn=_flatten_with_keys,
    )
    fx_pytree.register_pytree_flatten_spec(BlockMask, lambda mask, _: _flatten(mask)[0])
    torch.serialization.add_safe_globals([BlockMask])  # a saved program holds example inputs
