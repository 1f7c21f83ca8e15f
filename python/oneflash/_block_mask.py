"""A mask that is made once and stored in tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from oneflash import _mask_pictures
from oneflash._abi import MASK_TILE, SPARSE_MASK
from oneflash._arrays import Array, Arrays, is_torch, type_name
from oneflash._imports import imported_torch
from oneflash._kinds import kind_of
from oneflash._masks import blocks, lists
from oneflash._masks.arrays import arange, beside, host, is_on_host, module_of, on_device_of
from oneflash._masks.documents import add_documents
from oneflash._masks.ranges import add_ranges
from oneflash._masks.tiles import (
    FIRST_PARTIAL,
    HIDDEN,
    VISIBLE,
    Builder,
    Tiles,
    batches,
    blocks_in,
)
from oneflash._options import LONGEST, integer

_CHUNK_SCORES = 1 << 24  # how many entries of a mask exist at once while it is being made

# The visibility of some queries and keys of one (batch, head), as a bool matrix.
_Piece = Callable[[int, int, slice, slice], Array]


def _tiles_of_pieces(piece: _Piece, shape: Sequence[int], like: Array | None) -> Tiles:
    builder = Builder(shape)
    width = max(min(shape[3], _CHUNK_SCORES // MASK_TILE), 1)
    height = max(_CHUNK_SCORES // width // MASK_TILE, 1) * MASK_TILE
    chunks = itertools.product(
        range(shape[0]), range(shape[1]), batches(shape[2], height), batches(shape[3], width)
    )
    with on_device_of(like):
        for batch, head, rows, columns in chunks:
            visible = piece(batch, head, rows, columns)
            corner = rows.start // MASK_TILE, columns.start // MASK_TILE
            builder.add_dense((batch, head), *corner, visible)
    return builder.finish(like)


def _require_bool(name: str, array: Array) -> None:
    if kind_of(name, array).dtype("bool") != array.dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, but must be bool (True is visible)")


def _require_integers(name: str, array: Array) -> None:
    if array.dtype not in map(kind_of(name, array).dtype, ("int32", "int64")):
        raise TypeError(f"{name} has dtype {array.dtype}, but must be int32 or int64")


def _extent(name: str, value: int) -> int:
    if not 0 <= integer(name, value) <= LONGEST:
        raise ValueError(f"{name} is {value}, but must be from 0 to {LONGEST}")
    return integer(name, value)


def _read_ranges(name: str, given: Any, length: int) -> Any:
    import numpy

    ranges = numpy.asarray(host(given))
    if ranges.shape == (0,):
        ranges = numpy.zeros((0, 2), int)
    if ranges.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {ranges.dtype}, but must hold integers")
    if ranges.ndim not in (2, 3) or ranges.shape[-1] != 2:
        raise ValueError(f"{name} has shape {ranges.shape}, but must be ([batch,] ranges, 2)")
    begins, ends = ranges[..., 0], ranges[..., 1]
    for wrong in ranges[(begins < 0) | (begins > ends) | (ends > length)]:
        raise ValueError(f"{name} has {wrong.tolist()}, but needs 0 <= begin <= end <= {length}")
    return ranges.astype(numpy.int64)


def _block_sizes(given: Any) -> tuple[int, int]:
    pair = given if isinstance(given, (tuple, list)) else (given, given)
    sizes = [integer("block_size", size) for size in pair]
    if len(sizes) != 2 or any(size not in (blocks.HALF_TILE, MASK_TILE) for size in sizes):
        raise ValueError(f"block_size is {given!r}, but must be 64, 128 or a pair of them")
    return sizes[0], sizes[1]


def _check_block_lists(indices: Array, counts: Array | None, rows: int, columns: int) -> None:
    _require_integers("indices", indices)
    if not 2 <= indices.ndim <= 4 or indices.shape[-2] != rows:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}, but must be ([[batch,] heads,] {rows}, "
            "entries), with a list for each block of queries"
        )
    if counts is not None:
        _require_integers("counts", counts)
        kind = kind_of("indices", indices)
        if module_of(counts) is not module_of(indices) or kind.place(counts) != kind.place(indices):
            raise TypeError("counts must be of the same library as indices, and on its device")
        if counts.shape != indices.shape[:-1]:
            raise ValueError(
                f"counts has shape {tuple(counts.shape)}, but must have {tuple(indices.shape[:-1])}"
            )
    is_compiling = is_torch(indices) and imported_torch().compiler.is_compiling()
    if is_on_host(indices) and not is_compiling:
        wrong = indices >= columns
        if counts is not None:
            wrong &= arange(indices, indices.shape[-1]) < counts[..., None]
        for index in indices[wrong][:1]:
            raise ValueError(f"indices has {int(index)}, but there are {columns} blocks of keys")


class BlockMask:
    """A mask in tiles of 128 x 128, to make once and pass as `mask` to many calls.

    Hidden tiles are skipped and visible ones are not masked. Only partly visible tiles are stored,
    at one bit a score. Make one with a method whose name starts with `from_`.
    """

    __module__ = "oneflash"
    _lists: Arrays | None = None  # in place of `tiles`
    _hints = 0

    def __init__(self, tiles: Array, bits: Array, shape: Sequence[int]) -> None:
        """`tiles` and `bits` are mask_tiles and mask_bits of the C interface."""
        self._table = tiles
        self.bits = bits
        self.shape = tuple(shape)

    @classmethod
    def _of(cls, tiles: Tiles, queries: int, keys: int) -> BlockMask:
        table = tiles.arrays.get("mask_tiles")
        lead = tiles.arrays["mask_query_lists"] if table is None else table
        return cls._with_shape(tiles, (*lead.shape[:2], queries, keys))

    @classmethod
    def _with_shape(cls, tiles: Tiles, shape: Sequence[int]) -> BlockMask:
        mask = BlockMask(tiles.arrays.get("mask_tiles"), tiles.arrays["mask_bits"], shape)
        mask._hints = tiles.hints
        if "mask_tiles" not in tiles.arrays:
            mask._lists = {name: tiles.arrays[name] for name in lists.NAMES}
        return mask

    def __getattr__(self, name: str) -> Array:
        """torch.export finds each list by its name."""
        if self._lists and "mask_" + name in self._lists:
            return self._lists["mask_" + name]
        raise AttributeError(f"'BlockMask' object has no attribute {name!r}")

    def _arrays(self) -> Arrays:
        """By their names in the C interface."""
        return {**(self._lists or {"mask_tiles": self._table}), "mask_bits": self.bits}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tiles" in state:  # as the first release pickled it
            state = dict(state)
            state.update(_table=state.pop("tiles"), _hints=SPARSE_MASK * state.pop("_is_sparse", 0))
        vars(self).update(state)

    @property
    def tiles(self) -> Array:
        """The table of all tiles. A mask that was kept in lists is kept in that from then on."""
        if self._lists:
            self.tiles = lists.table_of(self._lists)
        return self._table

    @tiles.setter
    def tiles(self, table: Array) -> None:
        self._table, self._lists = table, None

    @classmethod
    def from_dense(cls, mask: Array) -> BlockMask:
        """From a bool array (batch, heads, queries, keys); the first two may be 1 or absent."""
        _require_bool("mask", mask)
        if not 2 <= mask.ndim <= 4:
            raise ValueError(f"mask has shape {tuple(mask.shape)}, but must have 2 to 4 axes")
        mask = mask[(None,) * (4 - mask.ndim)]
        tiles = _tiles_of_pieces(lambda *place: mask[place], mask.shape, mask)
        return cls._of(tiles, *mask.shape[2:])

    @classmethod
    def from_documents(cls, document_ids: Array) -> BlockMask:
        """Tokens see those with the same id. `document_ids` is (tokens,) or (batch, tokens)."""
        kind_of("document_ids", document_ids)
        if document_ids.ndim not in (1, 2):
            raise ValueError(
                f"document_ids has shape {tuple(document_ids.shape)}, but must be (tokens,) or "
                "(batch, tokens)"
            )
        sequences = host(document_ids[None] if document_ids.ndim == 1 else document_ids)
        batch_size, tokens = sequences.shape
        builder = Builder((batch_size, 1, tokens, tokens))
        for batch, ids in enumerate(sequences):
            add_documents(builder, batch, ids)
        return cls._of(builder.finish(document_ids), tokens, tokens)

    @classmethod
    def from_ranges(
        cls,
        query_ranges: Array,
        key_ranges: Array,
        queries: int,
        keys: int,
        *,
        causal: Array | bool = False,
    ) -> BlockMask:
        """The queries of each range see the keys of its partner. Ranges may overlap.

        Both are integers ([batch,] ranges, 2): a first index and one past the last. `causal`, one
        bool or one for each range, cuts a pair along the diagonal that ends in its last query and
        key. The mask is of the library and device of `query_ranges`, or for lists NumPy's.
        """
        import numpy

        queries, keys = _extent("queries", queries), _extent("keys", keys)
        rows = _read_ranges("query_ranges", query_ranges, queries)
        columns = _read_ranges("key_ranges", key_ranges, keys)
        if columns.shape != rows.shape:
            raise ValueError(f"key_ranges has shape {columns.shape}, but must have {rows.shape}")
        cut = numpy.asarray(host(causal))
        if cut.size and cut.dtype != bool:
            raise TypeError(f"causal has dtype {cut.dtype}, but must be bool")
        if cut.shape not in ((), rows.shape[:-1], rows.shape[-2:-1]):
            raise ValueError(f"causal has shape {cut.shape}, but must have () or {rows.shape[:-1]}")
        cut = numpy.broadcast_to(cut.astype(bool), rows.shape[:-1])[..., None]
        sequences = numpy.concatenate([rows, columns, cut], -1)[(None,) * (3 - rows.ndim)]
        builder = Builder((len(sequences), 1, queries, keys))
        for batch, ranges in enumerate(sequences):
            add_ranges(builder, batch, ranges.T, queries, keys)
        return cls._of(builder.finish(query_ranges), queries, keys)

    @classmethod
    def from_blocks(
        cls,
        indices: Array,
        queries: int,
        keys: int,
        *,
        counts: Array | None = None,
        block_size: int | tuple[int, int] = 128,
    ) -> BlockMask:
        """Each block of queries sees the blocks of keys in its list. It never waits for a GPU.

        `indices` is integers ([[batch,] heads,] query blocks, entries), in any order. Negative
        entries are unused, and so are those past a list's `counts`. `block_size` is 64 or 128, or a
        pair of them for queries and keys.
        """
        lengths = _extent("queries", queries), _extent("keys", keys)
        sizes = _block_sizes(block_size)
        rows, columns = map(blocks_in, lengths, sizes)
        _check_block_lists(indices, counts, rows, columns)
        with on_device_of(indices):
            tiles = blocks.tiles_of_blocks(indices, counts, lengths, sizes)
        return cls._of(tiles, *lengths)

    @classmethod
    def from_function(
        cls,
        visible: Callable[[Array, Array, Array, Array], Array],
        queries: int,
        keys: int,
        *,
        batch: int = 1,
        heads: int = 1,
        like: Array | None = None,
    ) -> BlockMask:
        """From visible(batch, head, query, key), which gets index arrays that broadcast together.

        It is evaluated a few million scores at a time. The indices and the result are arrays of the
        library and device of `like`, or NumPy's. An extent of 1 serves every batch entry or head.
        """
        extents = {"batch": batch, "heads": heads, "queries": queries, "keys": keys}
        shape = [_extent(name, extent) for name, extent in extents.items()]
        if not callable(visible):
            raise TypeError(f"visible is {type_name(visible)}, but must be a function")
        if like is not None:
            kind_of("like", like)

        def piece(entry: int, head: int, rows: slice, columns: slice) -> Any:
            query = arange(like, rows.stop - rows.start)[:, None] + rows.start
            key = arange(like, columns.stop - columns.start)[None, :] + columns.start
            zero = arange(like, 1)[None]
            result = visible(zero + entry, zero + head, query, key)
            _require_bool("the result of visible", result)
            whole = len(query), key.shape[1]
            try:
                return module_of(result).broadcast_to(result, whole)
            except (ValueError, RuntimeError):
                raise ValueError(
                    f"the result of visible has shape {tuple(result.shape)}, but must broadcast to "
                    f"that of its arguments, {whole}"
                ) from None

        return cls._of(_tiles_of_pieces(piece, shape, like), *shape[2:])

    def to(self, device: Any) -> BlockMask:
        """The same mask as torch tensors on `device`."""
        import torch

        moved = {name: torch.as_tensor(x, device=device) for name, x in self._arrays().items()}
        return self._with_shape(Tiles(moved, self._hints), self.shape)

    def _table_on_host(self) -> Any:
        return lists.table_of({name: host(x) for name, x in self._arrays().items()})

    def to_dense(self) -> Array:
        """The bool array (batch, heads, queries, keys) that this stands for."""
        import numpy

        partial = numpy.unpackbits(host(self.bits).view("u1"), axis=-1, bitorder="little")
        whole = numpy.zeros((FIRST_PARTIAL, MASK_TILE, MASK_TILE), bool)
        whole[VISIBLE] = True
        tiles = self._table_on_host()
        dense = numpy.concatenate([whole, partial.view(bool)])[tiles].swapaxes(3, 4)
        dense = dense.reshape(*tiles.shape[:2], *(count * MASK_TILE for count in tiles.shape[2:]))
        return beside(self.bits, dense[..., : self.shape[2], : self.shape[3]].copy())

    @property
    def density(self) -> float:
        """The share of tiles that a call computes."""
        tiles = self._table_on_host()
        return float((tiles != HIDDEN).mean()) if tiles.size else 0.0

    @property
    def nbytes(self) -> int:
        return sum(int(x.nbytes) for x in self._arrays().values())

    def _shades(self, batch: int, head: int) -> Any:
        for name, index, count in (("batch", batch, self.shape[0]), ("head", head, self.shape[1])):
            if not -count <= integer(name, index) < count:
                raise IndexError(f"{name} is {index}, but the mask has only {count}")
        tiles = self._table_on_host()[batch, head]
        return (tiles == VISIBLE) + 0.5 * (tiles >= FIRST_PARTIAL)

    def draw(self, batch: int = 0, head: int = 0, width: int = 64) -> str:
        """A picture in at most `width` columns of text. Queries go down and keys across."""
        return _mask_pictures.as_text(self._shades(batch, head), width)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, density={self.density:.1%}, nbytes={self.nbytes})"

    def __str__(self) -> str:
        return f"{self!r}\n{self.draw()}" if all(self.shape) else repr(self)

    def _repr_svg_(self) -> str | None:
        return _mask_pictures.as_svg(self._shades(0, 0), repr(self)) if all(self.shape) else None
