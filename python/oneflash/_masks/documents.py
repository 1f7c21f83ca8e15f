"""Tiles in which tokens see those of the same document."""

from __future__ import annotations

from typing import Any

from oneflash._abi import MASK_TILE
from oneflash._masks.arrays import spread
from oneflash._masks.tiles import Builder, batches, pack, pad

_ROWS_AT_ONCE = 16  # of tiles
_TILES_AT_ONCE = 64  # their bools fit a core's cache


def add_documents(builder: Builder, batch: int, ids: Any) -> None:
    """`ids` is a NumPy vector. Only pairs of tiles that share a document are looked at."""
    import numpy

    ids = pad(ids, 0)
    documents = numpy.unique(ids, return_inverse=True)[1]
    ids = ids.reshape(-1, MASK_TILE)
    count = len(ids)
    is_uniform = (ids == ids[:, :1]).all(1)
    # Which document occurs in which tile, ordered by document.
    occurrences = numpy.unique(documents * count + numpy.arange(ids.size) // MASK_TILE)
    documents, tiles = numpy.divmod(occurrences, count)
    firsts, ends = (numpy.searchsorted(documents, documents, side) for side in ("left", "right"))
    by_tile = numpy.argsort(tiles, kind="stable")
    cuts = numpy.searchsorted(tiles[by_tile], range(_ROWS_AT_ONCE, count, _ROWS_AT_ONCE))
    for own in numpy.split(by_tile, cuts):
        owners, others = spread(firsts[own], ends[own])
        rows, columns = numpy.divmod(
            numpy.unique(tiles[own][owners] * count + tiles[others]), count
        )
        whole = is_uniform[rows] & is_uniform[columns]
        builder.show((batch, 0), rows[whole], columns[whole])
        rows, columns = rows[~whole], columns[~whole]
        for some in batches(len(rows), _TILES_AT_ONCE):
            same = ids[rows[some], :, None] == ids[columns[some], None, :]
            builder.add_bits((batch, 0), rows[some], columns[some], pack(same))
