"""A mask as lists of the tiles that show, for masks whose table would be mostly empty.

`shape` is that of the table: batch, heads, query tiles and key tiles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from oneflash._arrays import Array, Arrays
from oneflash._masks.arrays import arange, beside, cast, host, module_of, spread

NAMES = ("mask_query_lists", "mask_key_lists", "mask_entries")
_SMALL_TABLE = 128 * 128  # of one head
_WORDS_OF_A_TILE = 4  # an entry in the lists of each side


def are_smaller(tiles: int, shape: Sequence[int]) -> bool:
    return shape[2] * shape[3] > _SMALL_TABLE and _WORDS_OF_A_TILE * tiles < math.prod(shape)


def of_tiles(places: Array, states: Array, shape: Sequence[int]) -> Arrays:
    """`places` in the table are int64 and in order. They may repeat, or lie just past its end."""
    xp, (rows, columns) = module_of(places), shape[2:]
    row, column = places // columns % rows, places % columns
    transposed = places // (rows * columns) * (rows * columns) + column * rows + row
    order = transposed.argsort()

    def bounds(ordered: Array, count: int, width: int, first: int) -> Array:
        starts = arange(places, shape[0] * shape[1] * count + 1) * width
        edges = xp.searchsorted(ordered, starts) + first
        return xp.stack([edges[:-1], edges[1:]], -1).reshape(*shape[:2], count, 2)

    entries = [xp.stack([column, states], -1), xp.stack([row, states], -1)[order]]
    arrays = (
        bounds(places, rows, columns, 0),
        bounds(transposed[order], columns, rows, len(places)),
        xp.concatenate(entries),
    )
    return {name: cast(x, "int32") for name, x in zip(NAMES, arrays)}


def table_of(arrays: Arrays) -> Array:
    """The mask_tiles of a mask in either form. For lists, it is made on the host."""
    import numpy

    if "mask_tiles" in arrays:
        return arrays["mask_tiles"]
    of_queries, of_keys, entries = (host(arrays[name]) for name in NAMES)
    table: Any = numpy.zeros((*of_queries.shape[:3], of_keys.shape[2]), numpy.int32)
    lines, chosen = spread(*of_queries.reshape(-1, 2).T)
    table.reshape(-1)[lines * table.shape[3] + entries[chosen, 0]] = entries[chosen, 1]
    return beside(arrays["mask_entries"], table)
