"""Cuts a call into blocks of queries, each with its keys, and its options as tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oneflash import _abi, _calls
from oneflash._arrays import Arrays
from oneflash._axes import source_of
from oneflash._errors import wrong
from oneflash._fields import Options
from oneflash._masks import lists
from oneflash._masks.tiles import FIRST_PARTIAL, VISIBLE
from oneflash._torch.arrays import TORCH
from oneflash._torch.derivatives import require_differentiable

# In a block. A second derivative holds about a dozen tensors of that size.
MOST_SCORES = {"cpu": 2**19, "cuda": 2**24}
_DROPOUT_STEPS = 2**15  # the share is rounded to a multiple of its inverse
_KNOWN_OPTIONS = {
    *("heads_first", "flags", "num_splits", "scale", "softcap", "dropout"),
    *("window_left", "window_right", "chunk"),
}


class Span(NamedTuple):
    """One sequence's queries or keys."""

    start: int
    length: int


class Block(NamedTuple):
    batch: slice
    heads: slice
    key_heads: slice
    rows: slice  # counted from a sequence's first, like `columns`
    columns: slice
    queries: Span
    keys: Span
    scale: float
    softcap: float
    # Each broadcasts to the scores, (batch, heads, rows, columns).
    addend: Tensor | None = None
    hidden: Tensor | None = None
    kept: Tensor | None = None  # dropout's factor


def _pieces(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _over_scores(x: Tensor, *slices: slice) -> Tensor:
    x = x[(None,) * (len(slices) - x.ndim)]
    return x[tuple(slice(None) if n == 1 else each for each, n in zip(slices, x.shape))]


class Blocks:
    """Of a call that the library has accepted. Lengths and offsets are read on the host."""

    def __init__(self, options: Options, arrays: Arrays, dtype: torch.dtype) -> None:
        require_differentiable(arrays)
        for name, value in options._asdict().items():
            if name not in _KNOWN_OPTIONS and value:
                complaint = f"is {value}, so the call has no such derivative"
                raise wrong(_abi.UnsupportedError, name, complaint)
        if "mask_entries" in arrays:
            arrays = {**arrays, "mask_tiles": lists.table_of(arrays)}
        self.options, self.arrays, self.dtype = options, arrays, dtype
        self.device = arrays["q"].device
        _, self.heads, _, dim = self._heads_first("q", arrays["q"]).shape
        self.key_heads = self._heads_first("k", arrays["k"]).shape[1]
        self.scale = options.scale if options.flags & _abi.SCALE else dim**-0.5
        has_window = options.flags & _abi.WINDOW
        self.left = options.window_left if has_window else -1
        self.right = options.window_right if has_window else -1
        self.right = 0 if options.flags & _abi.CAUSAL else self.right
        self.sequences = list(zip(self._spans("q"), self._spans("k")))
        self.keep = self._dropout_mask() if options.dropout and self.sequences else None

    def _heads_first(self, name: str, x: Tensor) -> Tensor:
        """A packed tensor gains a batch axis of 1."""
        if name.endswith("lse"):
            return x[None] if x.ndim == 2 else x
        if x.ndim == 3:
            return x[None].transpose(1, 2)
        return x if self.options.heads_first else x.transpose(1, 2)

    def _spans(self, name: str) -> list[Span]:
        batch, _, rows, _ = self._heads_first(name, self.arrays[name]).shape
        spans = [Span(0, rows)] * batch
        if (offsets := self.arrays.get(key := f"cu_seqlens_{name}")) is not None:
            edges = offsets.tolist()
            if sorted([0, *edges, rows]) != [0, *edges, rows]:
                raise wrong(RuntimeError, key, f"must ascend, from 0 or more up to {rows} at most")
            spans = [Span(start, end - start) for start, end in zip(edges, edges[1:])]
        if (used := self.arrays.get(key := f"seqused_{name}")) is not None:
            lengths = used.tolist()
            if not all(0 <= length <= span.length for length, span in zip(lengths, spans)):
                raise wrong(RuntimeError, key, "must be from 0 to the length of each sequence")
            spans = [Span(span.start, length) for length, span in zip(lengths, spans)]
        return spans

    def _dropout_mask(self) -> Tensor:
        """The library exports only a whole mask, so this alone grows with the square."""
        longest = (max(each[side].length for each in self.sequences) for side in (0, 1))
        shape = len(self.sequences), self.heads, *longest
        keep: Tensor = _calls.dropout_mask(
            TORCH, self.arrays["rng_state"], shape, self.options.dropout
        )
        return keep

    def part(self, block: Block, name: str, x: Tensor) -> Tensor:
        """A view of the block's share of a tensor, or of its gradient, with heads before rows."""
        source = "q" if name in ("dout", "dlse") else source_of(name)
        if source == "sinks":
            return x[block.heads]
        if source == "bias":
            return _over_scores(x, block.batch, block.heads, block.rows, block.columns)
        batch = slice(None) if self.arrays[source].ndim == 3 else block.batch
        heads, span, rows = block.heads, block.queries, block.rows
        if source != "q":
            heads, span, rows = block.key_heads, block.keys, block.columns
        x = self._heads_first(name, x)
        return x[batch, heads, span.start + rows.start : span.start + rows.stop]

    def _shift(self, queries: Span, keys: Span) -> int:
        return 0 if self.options.flags & _abi.TOP_LEFT else keys.length - queries.length

    def _reach(self, first: int, last: int, keys: int) -> slice:
        """The keys that the queries from position `first` to `last` may see."""
        begin = first - self.left if self.left >= 0 else 0
        end = last + self.right + 1 if self.right >= 0 else keys
        if chunk := self.options.chunk:
            begin, end = max(begin, first // chunk * chunk), min(end, (last // chunk + 1) * chunk)
        begin = min(max(begin, 0), keys)
        return slice(begin, min(max(end, begin), keys))

    def _tile_mask(self, block: Block, rows: Tensor, columns: Tensor) -> Tensor:
        tiles = _over_scores(
            self.arrays["mask_tiles"], block.batch, block.heads, slice(None), slice(None)
        )
        tile_rows = (rows // _abi.MASK_TILE).clamp(max=tiles.shape[2] - 1)
        states = tiles[:, :, tile_rows, (columns // _abi.MASK_TILE).clamp(max=tiles.shape[3] - 1)]
        bits: Tensor | None = self.arrays.get("mask_bits")
        if bits is None or not len(bits):
            return states == VISIBLE
        patterns = states - FIRST_PARTIAL
        known = patterns.clamp(0, len(bits) - 1)
        words = bits[known, rows % _abi.MASK_TILE, columns % _abi.MASK_TILE // 32]
        shown = (words >> (columns % 32).int()) & 1 == 1
        return (states == VISIBLE) | (shown & (known == patterns))

    def _with_options(self, block: Block) -> Block:
        arrays, scores = self.arrays, (block.batch, block.heads, block.rows, block.columns)
        rows = torch.arange(block.rows.start, block.rows.stop, device=self.device)[:, None]
        columns = torch.arange(block.columns.start, block.columns.stop, device=self.device)
        positions = rows + self._shift(block.queries, block.keys)
        conditions = []
        if self.left >= 0:
            conditions.append(columns >= positions - self.left)
        if self.right >= 0:
            conditions.append(columns <= positions + self.right)
        if chunk := self.options.chunk:
            conditions.append(columns // chunk == positions // chunk)
        if "mask" in arrays:
            conditions.append(_over_scores(arrays["mask"], *scores))
        if "mask_tiles" in arrays:
            conditions.append(self._tile_mask(block, rows, columns))
        for visible in conditions:
            block = block._replace(
                hidden=~visible if block.hidden is None else block.hidden | ~visible
            )
        if "alibi_slopes" in arrays:
            slopes = _over_scores(arrays["alibi_slopes"].detach(), *scores[:2]).to(self.dtype)
            block = block._replace(addend=-slopes[..., None, None] * (columns - positions).abs())
        if self.keep is not None:
            dropped = min(int(self.options.dropout * _DROPOUT_STEPS + 0.5), _DROPOUT_STEPS - 1)
            factor = _DROPOUT_STEPS / (_DROPOUT_STEPS - dropped)
            block = block._replace(kept=self.keep[scores].to(self.dtype) * factor)
        return block

    def _runs(self) -> Iterator[tuple[int, int, Span, Span]]:
        """Neighbours in a dense batch that have the same lengths go together."""
        first = 0
        for (queries, keys), run in itertools.groupby(self.sequences):
            count = len(list(run))
            if self.arrays["q"].ndim == self.arrays["k"].ndim == 4:
                yield first, count, queries, keys
            else:
                yield from ((first + index, 1, queries, keys) for index in range(count))
            first += count

    def __iter__(self) -> Iterator[Block]:
        group = self.heads // self.key_heads
        for first, count, queries, keys in self._runs():
            # Rows fill a block first, then key heads, then the batch.
            room = max(MOST_SCORES[self.device.type] // max(group * keys.length, 1), 1)
            shift, spare = self._shift(queries, keys), room // max(queries.length, 1)
            for entries, heads, rows in itertools.product(
                _pieces(count, max(spare // self.key_heads, 1)),
                _pieces(self.key_heads, max(spare, 1)),
                _pieces(queries.length, room),
            ):
                columns = self._reach(rows.start + shift, rows.stop - 1 + shift, keys.length)
                if columns.start < columns.stop or "sinks" in self.arrays:
                    batch = slice(first + entries.start, first + entries.stop)
                    all_heads = slice(heads.start * group, heads.stop * group)
                    place = batch, all_heads, heads, rows, columns, queries, keys
                    yield self._with_options(Block(*place, self.scale, self.options.softcap))
