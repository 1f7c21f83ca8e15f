"""Tiles in which ranges of queries see ranges of keys."""

from __future__ import annotations

from typing import Any

from oneflash._abi import MASK_TILE
from oneflash._masks.arrays import spread
from oneflash._masks.tiles import Builder, pack

_PIECES_AT_ONCE = 1024


def add_ranges(builder: Builder, batch: int, ranges: Any, queries: int, keys: int) -> None:
    """`ranges` is int64 (5, count): first query, end, first key, end, and whether it is causal."""
    import numpy

    ranges = ranges[:, (ranges[0] < ranges[1]) & (ranges[2] < ranges[3])]

    def key_end(of: Any, query: Any) -> Any:
        return of[3] - of[4] * (of[1] - 1 - query)

    # A piece is the part of a range that lies in one tile.
    owners, rows = spread(ranges[0] // MASK_TILE, (ranges[1] - 1) // MASK_TILE + 1)
    strips = ranges[:, owners]
    reach = key_end(strips, numpy.minimum(strips[1], (rows + 1) * MASK_TILE) - 1)
    owners, columns = spread(strips[2] // MASK_TILE, (reach - 1) // MASK_TILE + 1)
    pieces, rows = strips[:, owners], rows[owners]
    top, left = rows * MASK_TILE, columns * MASK_TILE
    whole = (pieces[0] <= top) & (pieces[1] >= numpy.minimum(top + MASK_TILE, queries))
    whole &= (pieces[2] <= left) & (key_end(pieces, top) >= numpy.minimum(left + MASK_TILE, keys))
    width = builder.shape[3]
    places = rows * width + columns
    shown = numpy.unique(places[whole])
    builder.show((batch, 0), *numpy.divmod(shown, width))

    (partial,) = (~numpy.isin(places, shown)).nonzero()
    partial = partial[numpy.argsort(places[partial])]
    steps = numpy.arange(MASK_TILE)
    before = pack((steps < numpy.arange(MASK_TILE + 1)[:, None])[None])[0]  # the first n keys

    def bits_before(end: Any, left: Any) -> Any:
        return before[numpy.where(end >= keys, MASK_TILE, end - left).clip(0, MASK_TILE)]

    ordered = places[partial]
    cuts = numpy.searchsorted(ordered, ordered[_PIECES_AT_ONCE::_PIECES_AT_ONCE])  # between tiles
    for some in filter(len, numpy.split(partial, cuts)):
        of, first_key = pieces[:, some, None], left[some, None]
        query = numpy.minimum(top[some, None] + steps, queries - 1)
        end = numpy.where((of[0] <= query) & (query < of[1]), key_end(of, query), 0)
        bits = bits_before(end, first_key) & ~bits_before(of[2], first_key)
        tiles, starts = numpy.unique(places[some], return_index=True)
        joined = numpy.bitwise_or.reduceat(bits, starts)
        builder.add_bits((batch, 0), *numpy.divmod(tiles, width), joined)
