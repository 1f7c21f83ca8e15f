"""A mask in the tiles of the C interface, and how they are collected."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oneflash._abi import MASK_TILE, SPARSE_MASK
from oneflash._arrays import Array, Arrays
from oneflash._masks import lists
from oneflash._masks.arrays import beside, cast, contiguous, host, module_of

HIDDEN, VISIBLE, FIRST_PARTIAL = 0, 1, 2
WORDS = MASK_TILE // 32
SPARSE_TILES = 12  # see ONEFLASH_SPARSE_MASK
_GATHER_BYTES = 0x0102040810204080  # a product with it has the low bit of byte n in bit 56 + n


class Tiles(NamedTuple):
    arrays: Arrays  # mask_bits, and mask_tiles or the three of lists.py
    hints: int  # flags of the C interface


def blocks_in(extent: int, size: int = MASK_TILE) -> int:
    return -(-extent // size)


def sparseness(shown: int, shape: Sequence[int]) -> int:
    return SPARSE_MASK if shown < SPARSE_TILES * math.prod(shape[:3]) else 0


def pack(visible: Array) -> Array:
    """From bools (count, rows, MASK_TILE) to int32 (count, rows, WORDS), on their device."""
    xp = module_of(visible)
    eights = contiguous(visible).reshape(-1).view(xp.int64)
    words = cast(eights * _GATHER_BYTES >> 56, "uint8").view(xp.int32)
    return words.reshape(*visible.shape[:2], WORDS)


def pad(array: Array, axis: int, multiple: int = MASK_TILE) -> Array:
    """Repeats the edge, so that a tile that the sequence's end cuts short can be wholly visible."""
    xp, shape = module_of(array), list(array.shape)
    shape[axis] = -shape[axis] % multiple
    if not shape[axis]:
        return array
    edge = array[(slice(None),) * axis + (slice(-1, None),)]
    return xp.concatenate([array, xp.broadcast_to(edge, tuple(shape))], axis)


def batches(count: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


class Builder:
    """Collects tiles on the host, each once. Tiles with the same pattern share their bits.

    `entry` is a batch and a head. `rows` and `columns` are NumPy vectors that count tiles.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        import numpy

        self.shape = (*shape[:2], *map(blocks_in, shape[2:]))
        self.patterns: dict[bytes, int] = {}
        self.found = [numpy.zeros((2, 0), numpy.int64)]  # places in the table, and their states

    def show(self, entry: tuple[int, int], rows: Any, columns: Any, states: Any = VISIBLE) -> None:
        import numpy

        line = (entry[0] * self.shape[1] + entry[1]) * self.shape[2] + rows.astype(numpy.int64)
        pairs = numpy.stack(numpy.broadcast_arrays(line * self.shape[3] + columns, states))
        self.found.append(pairs[:, pairs[1] != HIDDEN].astype(numpy.int64))

    def add_bits(self, entry: tuple[int, int], rows: Any, columns: Any, bits: Any) -> None:
        blank = bytes(MASK_TILE * WORDS * 4)
        whole = {blank: HIDDEN, b"\xff" * len(blank): VISIBLE}
        known = self.patterns
        states = [
            whole[each] if each in whole else FIRST_PARTIAL + known.setdefault(each, len(known))
            for each in (tile.tobytes() for tile in bits)
        ]
        self.show(entry, rows, columns, states)

    def add_dense(self, entry: tuple[int, int], top: int, left: int, visible: Array) -> None:
        """A bool matrix from tile (top, left). Only its partly visible tiles leave its device."""
        xp = module_of(visible)
        visible = pad(pad(visible, 0), 1)
        tiles = visible.reshape(len(visible) // MASK_TILE, MASK_TILE, -1, MASK_TILE)
        numbers = tiles.view(xp.uint8)
        some, every = (reduce(reduce(numbers, 1), -1) != 0 for reduce in (xp.amax, xp.amin))
        some, every = host(xp.stack([some, every]))
        rows, columns = every.nonzero()
        self.show(entry, top + rows, left + columns)
        rows, columns = (some & ~every).nonzero()
        if len(rows):
            bits = pack(tiles[beside(tiles, rows), :, beside(tiles, columns)])
            self.add_bits(entry, top + rows, left + columns, host(bits))

    def finish(self, like: Array | None) -> Tiles:
        import numpy

        # One blank pattern stands in for none, so that the array always has an address.
        stored = bytearray().join(self.patterns) or bytearray(MASK_TILE * WORDS * 4)
        bits = numpy.frombuffer(stored, "<i4").reshape(-1, MASK_TILE, WORDS)
        places, states = numpy.concatenate(self.found, 1)
        if lists.are_smaller(len(places), self.shape):
            order = places.argsort()
            arrays = lists.of_tiles(places[order], states[order], self.shape)
        else:
            arrays = {"mask_tiles": numpy.zeros(self.shape, numpy.int32)}
            arrays["mask_tiles"].reshape(-1)[places] = states
        arrays = {name: beside(like, x) for name, x in {**arrays, "mask_bits": bits}.items()}
        return Tiles(arrays, sparseness(len(places), self.shape))
