"""A mask that is made once and stored in tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oneflash import _mask_pictures
from oneflash._abi import MASK_TILE
from oneflash._arrays import Array, is_torch, type_name
from oneflash._kinds import kind_of
from oneflash._options import LONGEST, integer

HIDDEN, VISIBLE, FIRST_PARTIAL = 0, 1, 2
_SPARSE_TILES = 12  # see ONEFLASH_SPARSE_MASK
_WORDS = MASK_TILE // 32
_CHUNK_SCORES = 1 << 24  # how many entries of a mask exist at once while it is being made

# The visibility of some queries and keys of one (batch, head), as a bool matrix.
_Piece = Callable[[int, int, slice, slice], Array]


def _host(array: Array) -> Any:
    """A NumPy array with the same contents."""
    if is_torch(array):
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def _beside(like: Array | None, array: Any) -> Array:
    """A NumPy array, moved to the library and device of `like`."""
    if like is None:
        return array
    if is_torch(like):
        import torch

        return torch.from_numpy(array).to(like.device)
    if hasattr(like, "get"):
        import cupy

        with like.device:
            return cupy.asarray(array)
    return array


def _chunks(queries: int, keys: int) -> Iterator[tuple[slice, slice]]:
    width = max(min(keys, _CHUNK_SCORES // MASK_TILE), 1)
    height = max(_CHUNK_SCORES // width // MASK_TILE, 1) * MASK_TILE
    for row in range(0, queries, height):
        for column in range(0, keys, width):
            yield slice(row, min(row + height, queries)), slice(column, min(column + width, keys))


class _Builder:
    """Collects tiles on the host. Tiles with the same pattern share their bits."""

    def __init__(self, shape: Sequence[int]) -> None:
        import numpy

        self.numpy = numpy
        self.shape = tuple(shape)
        counts = [math.ceil(extent / MASK_TILE) for extent in shape[2:]]
        self.tiles = numpy.zeros((*shape[:2], *counts), numpy.int32)
        self.patterns: dict[bytes, int] = {}

    def add(self, batch: int, head: int, first_query: int, first_key: int, visible: Any) -> None:
        numpy = self.numpy
        # Repeating the edge keeps a tile that the sequence's end cuts short wholly visible.
        padding = [(0, -extent % MASK_TILE) for extent in visible.shape]
        if any(after for _, after in padding):
            visible = numpy.pad(visible, padding, mode="edge")
        packed = numpy.ascontiguousarray(numpy.packbits(visible, axis=1, bitorder="little"))
        words = packed.view("<u4").reshape(len(packed) // MASK_TILE, MASK_TILE, -1, _WORDS)
        full = numpy.bitwise_and.reduce(words, axis=1).min(axis=-1) == 0xFFFFFFFF
        states = numpy.where(full, VISIBLE, HIDDEN)
        for row, column in numpy.argwhere(words.any(axis=1).any(axis=-1) & ~full):
            index = self.patterns.setdefault(words[row, :, column].tobytes(), len(self.patterns))
            states[row, column] = FIRST_PARTIAL + index
        top, left = first_query // MASK_TILE, first_key // MASK_TILE
        self.tiles[batch, head, top : top + len(states), left : left + states.shape[1]] = states

    def add_all(self, piece: _Piece) -> None:
        for batch, head in self.numpy.ndindex(*self.shape[:2]):
            for rows, columns in _chunks(*self.shape[2:]):
                self.add(batch, head, rows.start, columns.start, piece(batch, head, rows, columns))

    def finish(self, like: Array | None) -> BlockMask:
        # One blank pattern stands in for none, so that the array always has an address.
        stored = b"".join(self.patterns) or bytes(MASK_TILE * _WORDS * 4)
        bits = self.numpy.frombuffer(stored, "<i4").reshape(-1, MASK_TILE, _WORDS).copy()
        mask = BlockMask(_beside(like, self.tiles), _beside(like, bits), self.shape)
        shown = self.numpy.count_nonzero(self.tiles)
        mask._is_sparse = bool(shown < _SPARSE_TILES * math.prod(self.tiles.shape[:3]))
        return mask


def _require_bool(name: str, array: Array) -> None:
    if kind_of(name, array).dtype("bool") != array.dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, but must be bool (True is visible)")


class BlockMask:
    """A mask in tiles of 128 x 128, to make once and pass as `mask` to many calls.

    Hidden tiles are skipped and visible ones are not masked. Only partly visible tiles are stored,
    at one bit a score. Make one with `from_dense`, `from_documents` or `from_function`.
    """

    __module__ = "oneflash"

    def __init__(self, tiles: Array, bits: Array, shape: Sequence[int]) -> None:
        """`tiles` and `bits` are mask_tiles and mask_bits of the C interface."""
        self.tiles = tiles
        self.bits = bits
        self._is_sparse = False
        self.shape = tuple(shape)

    @classmethod
    def from_dense(cls, mask: Array) -> BlockMask:
        """From a bool array (batch, heads, queries, keys); the first two may be 1 or absent."""
        _require_bool("mask", mask)
        if not 2 <= mask.ndim <= 4:
            raise ValueError(f"mask has shape {tuple(mask.shape)}, but must have 2 to 4 axes")
        mask = mask[(None,) * (4 - mask.ndim)]
        builder = _Builder(mask.shape)
        builder.add_all(lambda batch, head, rows, columns: _host(mask[batch, head, rows, columns]))
        return builder.finish(mask)

    @classmethod
    def from_documents(cls, document_ids: Array) -> BlockMask:
        """Tokens see those with the same id. `document_ids` is (tokens,) or (batch, tokens)."""
        kind_of("document_ids", document_ids)
        if document_ids.ndim not in (1, 2):
            raise ValueError(
                f"document_ids has shape {tuple(document_ids.shape)}, but must be (tokens,) or "
                "(batch, tokens)"
            )
        sequences = _host(document_ids[None] if document_ids.ndim == 1 else document_ids)
        batch_size, tokens = sequences.shape
        builder = _Builder((batch_size, 1, tokens, tokens))
        for batch, ids in enumerate(sequences):
            for first in range(0, tokens, MASK_TILE):
                # Only the span of keys whose ids lie within those of these queries can be seen.
                queries = ids[first : first + MASK_TILE]
                (near,) = (~((ids < queries.min()) | (ids > queries.max()))).nonzero()
                begin = near[0] // MASK_TILE * MASK_TILE
                end = (near[-1] // MASK_TILE + 1) * MASK_TILE
                builder.add(batch, 0, first, begin, queries[:, None] == ids[begin:end])
        return builder.finish(document_ids)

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
        import numpy

        extents = {"batch": batch, "heads": heads, "queries": queries, "keys": keys}
        for name, extent in extents.items():
            if not 0 <= integer(name, extent) <= LONGEST:
                raise ValueError(f"{name} is {extent}, but must be from 0 to {LONGEST}")
        if not callable(visible):
            raise TypeError(f"visible is {type_name(visible)}, but must be a function")
        if like is not None:
            kind_of("like", like)

        def piece(entry: int, head: int, rows: slice, columns: slice) -> Any:
            query = numpy.arange(rows.start, rows.stop)[:, None]
            key = numpy.arange(columns.start, columns.stop)[None, :]
            indices = (numpy.full((1, 1), entry), numpy.full((1, 1), head), query, key)
            result = visible(*(_beside(like, index) for index in indices))
            _require_bool("the result of visible", result)
            try:
                return numpy.broadcast_to(_host(result), (query.size, key.size))
            except ValueError:
                raise ValueError(
                    f"the result of visible has shape {tuple(result.shape)}, but must broadcast to "
                    f"that of its arguments, {(query.size, key.size)}"
                ) from None

        builder = _Builder([int(extent) for extent in extents.values()])
        builder.add_all(piece)
        return builder.finish(like)

    def to(self, device: Any) -> BlockMask:
        """The same mask as torch tensors on `device`."""
        import torch

        tiles, bits = (torch.as_tensor(x, device=device) for x in (self.tiles, self.bits))
        moved = BlockMask(tiles, bits, self.shape)
        moved._is_sparse = self._is_sparse
        return moved

    def to_dense(self) -> Array:
        """The bool array (batch, heads, queries, keys) that this stands for."""
        import numpy

        partial = numpy.unpackbits(_host(self.bits).view("u1"), axis=-1, bitorder="little")
        whole = numpy.zeros((FIRST_PARTIAL, MASK_TILE, MASK_TILE), bool)
        whole[VISIBLE] = True
        tiles = _host(self.tiles)
        dense = numpy.concatenate([whole, partial.view(bool)])[tiles].swapaxes(3, 4)
        dense = dense.reshape(*tiles.shape[:2], *(count * MASK_TILE for count in tiles.shape[2:]))
        return _beside(self.tiles, dense[..., : self.shape[2], : self.shape[3]].copy())

    @property
    def density(self) -> float:
        """The share of tiles that a call computes."""
        tiles = _host(self.tiles)
        return float((tiles != HIDDEN).mean()) if tiles.size else 0.0

    @property
    def nbytes(self) -> int:
        return int(self.tiles.nbytes + self.bits.nbytes)

    def _shades(self, batch: int, head: int) -> Any:
        for name, index, count in (("batch", batch, self.shape[0]), ("head", head, self.shape[1])):
            if not -count <= integer(name, index) < count:
                raise IndexError(f"{name} is {index}, but the mask has only {count}")
        tiles = _host(self.tiles[batch, head])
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
