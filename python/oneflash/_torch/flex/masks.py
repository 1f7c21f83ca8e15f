"""torch's BlockMask, and what the kernels get for it: a window if it is one, and else tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oneflash._abi import MASK_TILE
from oneflash._masks import blocks
from oneflash._masks.tiles import (
    FIRST_PARTIAL,
    HIDDEN,
    VISIBLE,
    WORDS,
    Tiles,
    batches,
    blocks_in,
    pack,
    sparseness,
)
from oneflash._torch.flex.evaluation import at_distances, evaluate
from oneflash._torch.flex.expression import BATCH, HEAD, Expression

Shape = tuple[int, int, int, int]  # batch, heads, queries, keys

_TILES_AT_ONCE = {"cpu": 64, "cuda": 1024}
_PARTIAL, _FULL = 1, 2


class FlexMask(NamedTuple):
    """Unlisted blocks are hidden, full ones are visible, and the rest obey mask_mod."""

    mask_mod: Expression
    lists: Sequence[Tensor]  # counts and indices of partial blocks, then perhaps of full ones
    block_size: Sequence[int]
    origins: Sequence[str] = ()  # see mask_cache.py

    @property
    def device(self) -> torch.device:
        return self.lists[0].device

    @property
    def is_only_blocks(self) -> bool:
        root = self.mask_mod.root
        is_true = root.name == "constant" and bool(root.args[0])
        return is_true and not any(size % blocks.HALF_TILE for size in self.block_size)


class KernelMask(NamedTuple):
    left: int | None = None  # query i sees keys from i - left to i + right
    right: int | None = None
    tiles: Tiles | None = None


def block_states(mask: FlexMask, shape: Shape) -> Tensor:
    """uint8 (batch or 1, heads or 1, query blocks, key blocks): 0, _PARTIAL or _FULL."""
    rows, columns = map(blocks_in, shape[2:], mask.block_size)
    partial, *full = (
        blocks.listed(indices[..., :rows, :], counts[..., :rows], columns)
        for counts, indices in zip(mask.lists[::2], mask.lists[1::2])
    )
    states: Tensor = torch.maximum(partial, full[0] * _FULL) if full else partial
    states = states[(None,) * (4 - states.ndim)]
    for axis in (0, 1):
        if states.shape[axis] not in (1, shape[axis]):  # torch's kernels wrap round
            wrapped = torch.arange(shape[axis], device=states.device) % states.shape[axis]
            states = states.index_select(axis, wrapped)
    return states


def visible(mask: FlexMask, states: Tensor, grid: Sequence[Tensor], in_one_tile: bool) -> Tensor:
    """For each score of a grid of indices."""
    place = [index % extent for index, extent in zip(grid[:2], states.shape)]
    for index, size in zip(grid[2:], mask.block_size):
        place.append(
            (index[..., :1, :1] if in_one_tile and not size % MASK_TILE else index) // size
        )
    state = states[tuple(place)]
    shown = evaluate(mask.mask_mod.root, mask.mask_mod, grid, mask.device).bool()
    return (shown & (state == _PARTIAL)) | (state == _FULL)


def _spans(extent: int, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and the last index of each block."""
    firsts = torch.arange(0, extent, size, device=device)
    return firsts, (firsts + (size - 1)).clamp(max=extent - 1)


def _as_window(mask: FlexMask, states: Tensor, shape: Shape) -> KernelMask | None:
    root, (queries, keys) = mask.mask_mod.root, shape[2:]
    if root.drift != 0 or root.uses & (BATCH | HEAD):
        return None
    grid = range(1), range(1), *at_distances(queries, keys, mask.device)
    shown = evaluate(root, mask.mask_mod, grid, mask.device).flatten().cpu()
    distances = shown.expand(queries + keys - 1).nonzero().flatten() + (1 - queries)
    if not len(distances):
        return None
    least, most = int(distances[0]), int(distances[-1])
    if not least <= 0 <= most or len(distances) != most - least + 1:
        return None
    top, bottom = _spans(queries, mask.block_size[0], mask.device)
    left, right = _spans(keys, mask.block_size[1], mask.device)
    lowest, highest = left - bottom[:, None], right - top[:, None]
    is_missing = (states == 0) & (highest >= least) & (lowest <= most)
    sticks_out = (states == _FULL) & ((lowest < least) | (highest > most))
    if (is_missing | sticks_out).any():
        return None
    return KernelMask(None if least == 1 - queries else -least, None if most == keys - 1 else most)


def _any_in_tiles(flags: Tensor, mask: FlexMask, shape: Shape) -> Tensor:
    """From a bool for each block to one for each tile that it overlaps."""
    for axis, size in zip((2, 3), mask.block_size):
        if size != MASK_TILE:
            first, last = (x // size for x in _spans(shape[axis], MASK_TILE, flags.device))
            sums = flags.cumsum(axis, dtype=torch.int32)
            later = sums.index_select(axis, last) > sums.index_select(axis, first)
            flags = flags.index_select(axis, first) | later
    return flags


def _as_tiles(mask: FlexMask, states: Tensor, shape: Shape, may_wait: bool) -> Tiles:
    """mask_mod is evaluated in the partial blocks. Without a wait to count them, it is in all."""
    device, (queries, keys) = mask.device, shape[2:]
    varies = (mask.mask_mod.root.uses & bit for bit in (BATCH, HEAD))
    lead = [whole if used else own for used, whole, own in zip(varies, shape, states.shape)]
    is_cut = _any_in_tiles(states != _FULL, mask, shape).expand(*lead, -1, -1)
    table = (~is_cut).to(torch.int32, memory_format=torch.contiguous_format)
    if may_wait:
        (places,) = (is_cut & _any_in_tiles(states != 0, mask, shape)).flatten().nonzero().T
    else:
        places = torch.arange(table.numel(), device=device)
    bits = table.new_zeros(max(len(places), 1), MASK_TILE, WORDS)
    steps = torch.arange(MASK_TILE, device=device)
    height = min(queries, MASK_TILE)
    for some in batches(len(places), _TILES_AT_ONCE[device.type] * (MASK_TILE // height)):
        batch, head, row, column = (
            places[some, None, None, None] // math.prod(table.shape[axis + 1 :]) % table.shape[axis]
            for axis in range(4)
        )
        query = (row * MASK_TILE + steps[:height, None]).clamp(max=queries - 1)
        key = (column * MASK_TILE + steps).clamp(max=keys - 1)
        shown = visible(mask, states, (batch, head, query, key), in_one_tile=True)
        bits[some, :height] = pack(shown.expand(-1, 1, height, MASK_TILE)[:, 0])
    words = bits[: len(places), :height].flatten(1)
    own = torch.arange(len(places), dtype=torch.int32, device=device) + FIRST_PARTIAL
    own = own.masked_fill((words == -1).all(1), VISIBLE).masked_fill((words == 0).all(1), HIDDEN)
    table.view(-1).scatter_(0, places, own)
    hints = sparseness(int(table.count_nonzero()), table.shape) if may_wait else 0
    return Tiles({"mask_tiles": table, "mask_bits": bits}, hints)


def convert(mask: FlexMask, shape: Shape, may_wait: bool) -> KernelMask:
    states = block_states(mask, shape)
    if mask.is_only_blocks:
        flags, sizes = states.clamp(max=1), (mask.block_size[0], mask.block_size[1])
        return KernelMask(tiles=blocks.tiles_of_flags(flags, shape[2:], sizes))
    window = _as_window(mask, states, shape) if may_wait else None
    return window or KernelMask(tiles=_as_tiles(mask, states, shape, may_wait))
