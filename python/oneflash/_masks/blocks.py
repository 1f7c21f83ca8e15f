"""Tiles from lists of blocks, made on the lists' device without waiting for it."""

from __future__ import annotations

import math

from oneflash._abi import MASK_TILE
from oneflash._arrays import Array
from oneflash._masks.arrays import arange, cast, mark, module_of, zeros
from oneflash._masks.tiles import SPARSE_TILES, VISIBLE, Tiles, blocks_in, pack

HALF_TILE = MASK_TILE // 2
_ALL_QUARTERS = 0b1111


def listed(indices: Array, counts: Array | None, blocks: int) -> Array:
    """uint8 (..., blocks): 1 for those among the first `counts` of `indices` (..., entries)."""
    *lead, entries = indices.shape
    used = (indices >= 0) & (indices < blocks)
    if counts is not None:
        used = used & (arange(indices, entries) < counts[..., None])
    places = module_of(indices).where(used, cast(indices, "int64"), blocks)
    flags = zeros(indices, (math.prod(lead), blocks + 1), "uint8")
    mark(flags, places.reshape(len(flags), entries))
    return flags.reshape(*lead, blocks + 1)[..., :blocks]


def _halves(flags: Array, extent: int, size: int) -> tuple[Array, Array]:
    """Along the last axis, from blocks of `size` to the first and second half of each tile."""
    if size == MASK_TILE:
        return flags, flags
    if size != HALF_TILE or flags.shape[-1] % 2:
        halves = arange(flags, 2 * blocks_in(extent))
        flags = flags[..., (halves // (size // HALF_TILE)).clip(0, flags.shape[-1] - 1)]
    return flags[..., ::2], flags[..., 1::2]


def tiles_of_blocks(
    flags: Array, lengths: tuple[int, int], sizes: tuple[int, int], most_in_a_row: int
) -> Tiles:
    """`flags` is (batch, heads, query blocks, key blocks), of sizes that HALF_TILE divides.

    A tile's quarters give it one of 16 patterns, so the bits do not depend on the flags.
    """
    xp = module_of(flags)
    left, right = _halves(flags, lengths[1], sizes[1])
    upper, lower = _halves((left + 2 * right).swapaxes(2, 3), lengths[0], sizes[0])
    quarters = (upper + 4 * lower).swapaxes(2, 3)
    table = xp.where(quarters == _ALL_QUARTERS, VISIBLE, quarters + (quarters != 0))
    half = arange(flags, MASK_TILE) // HALF_TILE
    patterns = arange(flags, _ALL_QUARTERS)[1:, None, None]
    bits = pack((patterns >> (2 * half[:, None] + half) & 1) != 0)
    most_tiles = most_in_a_row * blocks_in(MASK_TILE, sizes[0]) * blocks_in(sizes[1])
    return Tiles(cast(table, "int32"), bits, min(most_tiles, table.shape[3]) < SPARSE_TILES)
