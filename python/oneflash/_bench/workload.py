"""A row's inputs, and how much work they hold."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import oneflash
from oneflash._bench.rows import DTYPES, Row

SCORE_OPTIONS = ("dropout", "alibi", "softcap", "sinks")

_COLD_BYTES = 400e6  # serving cycles through this much cache, so that none of it stays in L2

MaskFunction = Callable[[Any, Any, Tensor, Tensor], Tensor]


def _mask_function(row: Row, device: torch.device) -> MaskFunction | None:
    if row.feature == "documents":
        ends = torch.tensor([0.3, 0.36, 0.6, 0.62, 0.79, 0.93], device=device) * row.keys
        ids = torch.bucketize(torch.arange(row.keys, device=device), ends)
        return lambda batch, head, query, key: (ids[query] == ids[key]) & (key <= query)
    if row.feature == "prefix":
        prefix = row.keys // 4
        return lambda batch, head, query, key: (key < prefix) | (key <= query)
    if row.feature == "global window":
        return lambda batch, head, query, key: (key <= query) & ((key < 64) | (query - key < 1024))
    if row.feature == "neighbourhood":  # 25 x 25 of an image that is 128 wide
        return lambda batch, head, query, key: (
            ((query // 128 - key // 128).abs() <= 12) & ((query % 128 - key % 128).abs() <= 12)
        )
    if row.feature == "sparse":
        count = math.ceil(row.keys / 128)
        tiles = torch.rand(count, count, device=device) < 0.1 - 0.9 / count
        tiles.fill_diagonal_(True)
        return lambda batch, head, query, key: tiles[query // 128, key // 128]
    return None


class Workload:
    def __init__(self, row: Row, device: torch.device) -> None:
        torch.manual_seed(0)
        self.row, self.device = row, device
        self.key_lengths = list(row.lengths or [row.keys] * row.batch)
        self.query_lengths = list(row.query_lengths or [row.queries] * row.batch)
        if row.packed:
            self.query_lengths = self.key_lengths
        self.offsets: Tensor | None = None  # of packed queries, and of keys packed like them
        if row.packed or row.query_lengths:
            self.offsets = self._ints([0, *itertools.accumulate(self.query_lengths)])
        self.cache_seqlens = self._ints(self.key_lengths)
        self.block_table: Tensor | None = None

        query_lead = [row.batch, row.queries] if self.offsets is None else [sum(self.query_lengths)]
        key_lead = query_lead if row.packed else [row.batch, row.keys]
        if row.page:
            key_lead = [self._shuffle_pages(), row.page]
        self.q = self._randn(*query_lead, row.heads, row.dim)
        k = self._randn(*key_lead, row.kv_heads, row.dim, dtype=row.cache_dtype)
        v = k[..., : row.value_dim]
        if not row.latent:
            v = self._randn(*key_lead, row.kv_heads, row.value_dim, dtype=row.cache_dtype)
        self.k, self.v = k, v
        self._shape_scores()
        self.caches = [(k, v)]
        if row.serving:
            for _ in range(1, min(math.ceil(_COLD_BYTES / self.cache_bytes), 256)):
                copy = k.clone()
                self.caches.append((copy, copy[..., : row.value_dim] if row.latent else v.clone()))
        self.mask_function = _mask_function(row, device)
        self.mask: Tensor | None = None  # bool, (batch, 1, queries or 1, keys)
        self.bias: Tensor | None = None
        if row.feature in ("bias", "learned bias"):
            self.bias = self._randn(1, row.heads, row.queries, row.keys)
        elif row.feature == "distances":  # the bias's value for each, from the last key's
            self.bias = self._randn(row.heads, row.queries + row.keys - 1, dtype="fp32")
        elif row.feature == "padding bias":
            lowest = torch.finfo(self.q.dtype).min
            self.bias = (~self._padding()).to(self.q.dtype) * lowest
        elif row.feature == "padding":
            self.mask = self._padding()
        elif row.feature == "causal padding":
            causal = torch.ones(row.queries, row.keys, dtype=torch.bool, device=device)
            self.mask = self._padding() & causal.tril(row.keys - row.queries)

    def _shape_scores(self) -> None:
        if self.row.feature == "wide scores":  # a deviation of 8
            self.q *= 8
        if self.row.feature == "falling scores":  # by 0.1 a key
            position = torch.arange(self.row.keys, device=self.device)[:, None]
            self.q[..., 0] = 16
            self.k[..., 0] = position * (-0.1 * self.row.dim**0.5 / 16)

    def _padding(self) -> Tensor:
        """Hides up to half of each sequence's keys, at its end. The first loses the fewest."""
        row = self.row
        hidden = (torch.arange(1, row.batch + 1) * (row.keys // 2)) // max(row.batch, 8)
        shown = torch.arange(row.keys) < row.keys - hidden[:, None]
        return shown[:, None, None, :].to(self.device)

    def _choose_keys(self) -> Tensor:
        row = self.row
        every = torch.arange(row.queries, device=self.device)
        seen = (self.visible(some, row.queries, row.keys) for some in every.split(256))
        lists = torch.cat(
            [(torch.rand(x.shape, device=self.device) * x).topk(row.listed)[1] for x in seen]
        )
        return lists.int().expand(row.batch, -1, -1)

    def _ints(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _randn(self, *shape: int, dtype: str = "") -> Tensor:
        wanted = getattr(torch, DTYPES[dtype or self.row.dtype])
        drawn = torch.bfloat16 if wanted.itemsize == 1 else wanted
        return torch.randn(shape, dtype=drawn, device=self.device).to(wanted)

    def _shuffle_pages(self) -> int:
        counts = [math.ceil(length / self.row.page) for length in self.key_lengths]
        pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        self.block_table = table.to(self.device)
        return sum(counts)

    @functools.cached_property
    def dout(self) -> Tensor:
        return self._randn(*self.q.shape[:-1], self.row.value_dim)

    @functools.cached_property
    def feature_options(self) -> dict[str, Any]:
        """oneflash's arguments for the row's feature, a bias aside."""
        row = self.row
        if self.mask_function is not None:
            mask = oneflash.BlockMask.from_function(
                self.mask_function, row.queries, row.keys, like=self.q
            )
            return {"mask": mask}
        if self.mask is not None:
            return {"mask": self.mask}
        if row.listed:
            return {"indices": self._choose_keys()}
        per_head = torch.arange(1, row.heads + 1, device=self.device) / row.heads
        options: dict[str, dict[str, Any]] = {
            "dropout": {"dropout": 0.1, "rng_state": self._ints([1, 2]).long()},
            "alibi": {"alibi_slopes": torch.exp2(-8 * per_head)},
            "softcap": {"softcap": 30.0},
            "sinks": {"sinks": (8 * per_head).to(self.q.dtype)},
        }
        return options.get(row.feature, {})

    @property
    def cache_bytes(self) -> int:
        row = self.row
        width = row.dim + (0 if row.latent else row.value_dim)
        return sum(self.key_lengths) * row.kv_heads * width * self.k.element_size()

    def bytes_moved(self, direction: str) -> float:
        """The least that a pass reads and writes: q, k, v and out, then those and gradients."""
        row = self.row
        of_queries = sum(self.query_lengths) * row.heads * (row.dim + row.value_dim)
        forward = of_queries * self.q.element_size() + self.cache_bytes * self._unpadded_share
        return forward * {"forward": 1, "backward": 2, "both": 3}[direction]

    @functools.cached_property
    def _unpadded_share(self) -> float:
        return float(self._padding().float().mean()) if "padding" in self.row.feature else 1.0

    def visible(self, query: Tensor, queries: int, keys: int) -> Tensor:
        """By the rules that all sequences share, so without `mask`."""
        key = torch.arange(keys, device=self.device)[None, :]
        distance = query[:, None] + keys - queries - key
        visible = (distance >= 0) | (not self.row.causal)
        if self.row.window:
            visible &= distance < self.row.window
        if self.mask_function is not None:
            visible &= self.mask_function(0, 0, query[:, None], key)
        return visible

    @functools.cached_property
    def forward_flops(self) -> float:
        row = self.row

        def pairs(queries: int, keys: int) -> int:
            if row.listed:
                return queries * row.listed
            if self.mask_function is not None:
                every = torch.arange(queries, device=self.device)
                return sum(
                    int(self.visible(some, queries, keys).sum()) for some in every.split(1024)
                )
            if not row.causal:
                return queries * keys
            seen = torch.arange(keys - queries + 1, keys + 1).clamp(0, row.window or keys)
            return int(seen.sum())

        counted = functools.cache(pairs)
        if row.feature == "causal padding" and self.mask is not None:
            total = float(self.mask.sum())
        else:
            total = sum(map(counted, self.query_lengths, self.key_lengths)) * self._unpadded_share
        return 2.0 * (row.dim + row.value_dim) * row.heads * total
