"""Tiles from lists of blocks, made on the lists' device without waiting for it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from oneflash._abi import FINE_MASK, MASK_TILE
from oneflash._arrays import Array, Arrays
from oneflash._masks import lists
from oneflash._masks.arrays import arange, cast, mark, module_of, zeros
from oneflash._masks.tiles import Tiles, blocks_in, sparseness

HALF_TILE = MASK_TILE // 2
_ALL_QUARTERS = 0b1111


def _is_used(indices: Array, counts: Array | None, blocks: int) -> Array:
    used = (indices >= 0) & (indices < blocks)
    return (
        used if counts is None else used & (arange(indices, indices.shape[-1]) < counts[..., None])
    )


def _in_range(indices: Array, counts: Array | None, blocks: int) -> Array:
    """int64. An entry that is not used becomes `blocks`."""
    places = cast(indices, "int64")
    if counts is None:
        return places.clip(-1, blocks) % (blocks + 1)
    return module_of(indices).where(_is_used(indices, counts, blocks), places, blocks)


def _flags_at(places: Array, width: int) -> Array:
    """uint8 (..., width): 1 at `places` (..., entries)."""
    *lead, entries = places.shape
    flags = zeros(places, (math.prod(lead), width), "uint8")
    mark(flags, places.reshape(len(flags), entries))
    return flags.reshape(*lead, width)


def listed(indices: Array, counts: Array | None, blocks: int) -> Array:
    """uint8 (..., blocks): 1 for those among the first `counts` of `indices` (..., entries)."""
    return _flags_at(_in_range(indices, counts, blocks), blocks + 1)[..., :blocks]


def _halves(flags: Array, extent: int, size: int) -> tuple[Array, Array]:
    """Along the last axis, from blocks of `size` to the first and second half of each tile."""
    if size == MASK_TILE:
        return flags, flags
    if size != HALF_TILE or flags.shape[-1] % 2:
        halves = arange(flags, 2 * blocks_in(extent))
        flags = flags[..., (halves // (size // HALF_TILE)).clip(0, flags.shape[-1] - 1)]
    return flags[..., ::2], flags[..., 1::2]


def _state_of(quarters: Array) -> Array:
    """A tile's quarters give it one of 16 patterns, so the bits do not depend on the blocks.

    No quarter makes it hidden (0), and all of them visible (1).
    """
    return -quarters & _ALL_QUARTERS


def _bits_beside(like: Array) -> Array:
    """Of the 14 patterns that show some of a tile's quarters, which are 14 down to 1."""
    numbers = arange(like, _ALL_QUARTERS - 1)
    lacked = (numbers[:, None] + 1) >> numbers[:4] & 1
    words = cast(lacked - 1, "int32").reshape(-1, 2, 1, 2, 1)
    spread = module_of(like).broadcast_to(words, (len(words), 2, HALF_TILE, 2, HALF_TILE // 32))
    return spread.reshape(len(words), MASK_TILE, -1)


def _fineness(sizes: tuple[int, int]) -> int:
    return FINE_MASK if sizes[0] % MASK_TILE or sizes[1] % MASK_TILE else 0


def tiles_of_flags(flags: Array, lengths: tuple[int, int], sizes: tuple[int, int]) -> Tiles:
    """`flags` is (batch, heads, query blocks, key blocks), of sizes that HALF_TILE divides."""
    left, right = _halves(flags, lengths[1], sizes[1])
    upper, lower = _halves((left + 2 * right).swapaxes(2, 3), lengths[0], sizes[0])
    table = cast(_state_of((upper + 4 * lower).swapaxes(2, 3)), "int32")
    hints = _fineness(sizes) | sparseness(math.prod(table.shape), table.shape)
    return Tiles({"mask_tiles": table, "mask_bits": _bits_beside(flags)}, hints)


def _table_of_quarters(places: Array, blocks: int) -> Array:
    """For blocks that pair up into tiles both ways, in fewer passes than `tiles_of_flags`.

    Each quarter is a byte of its tile's word, and one product weighs them all as `_state_of` does.
    """
    *lead, rows, entries = places.shape
    bytes_ = (places + (places & -2)).reshape(*lead, rows // 2, 2, entries)
    bytes_[..., 1, :] += 2
    flags = _flags_at(bytes_.reshape(*lead, rows // 2, 2 * entries), 2 * blocks + 4)
    words = flags.view(module_of(flags).int32)[..., :-1]
    return words * 0x0F0E0C08 >> 24 & _ALL_QUARTERS


def _tile_and_halves(blocks: Array, extent: int, size: int, second: int) -> tuple[Array, Array]:
    """Where blocks lie: 1 stands for a tile's first half, and `second` for its other."""
    if size == MASK_TILE:
        return blocks, 1 + second
    is_last = blocks == blocks_in(extent, size) - 1  # which stands for the rest of its tile too
    return blocks // 2, module_of(blocks).where(blocks % 2 == 1, second, 1 + second * is_last)


def _lists_of_blocks(
    indices: Array,
    used: Array,
    lengths: tuple[int, int],
    sizes: tuple[int, int],
    shape: Sequence[int],
) -> Arrays:
    """A tile has an entry for each of its blocks, all with its whole state."""
    xp = module_of(indices)
    row, rows = _tile_and_halves(
        arange(indices, indices.shape[2])[:, None], lengths[0], sizes[0], 4
    )
    column, columns = _tile_and_halves(cast(indices, "int64"), lengths[1], sizes[1], 2)
    lead = arange(indices, shape[0] * shape[1]).reshape(*shape[:2], 1, 1)
    places = xp.where(used, (lead * shape[2] + row) * shape[3] + column, math.prod(shape))
    marked = (places * 16 + rows * columns).reshape(-1)
    marked = marked[marked.argsort()]
    places = marked // 16
    first, end = xp.searchsorted(places, places), xp.searchsorted(places, places + 1)
    quarters = places * 0
    for bit in range(4):
        has = marked >> bit & 1
        so_far = has.cumsum(0)
        quarters = quarters + (so_far[end - 1] > (so_far - has)[first]) * (1 << bit)
    return lists.of_tiles(places, _state_of(quarters), shape)


def tiles_of_blocks(
    indices: Array, counts: Array | None, lengths: tuple[int, int], sizes: tuple[int, int]
) -> Tiles:
    """`indices` is ([[batch,] heads,] query blocks, entries), for blocks of 64 or 128."""
    blocks, widen = blocks_in(lengths[1], sizes[1]), (None,) * (4 - indices.ndim)
    shape = (*indices[widen].shape[:2], *map(blocks_in, lengths))
    listed_blocks = math.prod(indices.shape)
    if lists.are_smaller(listed_blocks, shape):
        used = _is_used(indices, counts, blocks)[widen]
        arrays = _lists_of_blocks(indices[widen], used, lengths, sizes, shape)
        arrays["mask_bits"] = _bits_beside(indices)
    elif sizes == (HALF_TILE, HALF_TILE) and blocks % 2 == indices.shape[-2] % 2 == 0:
        table = _table_of_quarters(_in_range(indices, counts, blocks)[widen], blocks)
        arrays = {"mask_tiles": table, "mask_bits": _bits_beside(indices)}
    else:
        arrays = tiles_of_flags(listed(indices, counts, blocks)[widen], lengths, sizes).arrays
    fills_tiles = counts is None and 2 * indices.shape[-1] > blocks
    hints = sparseness(min(listed_blocks, math.prod(shape)), shape)
    return Tiles(arrays, hints | (0 if fills_tiles else _fineness(sizes)))
