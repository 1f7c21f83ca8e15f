"""Packed sequences and caches, as dense batches: one for each pair of lengths.

The lengths are read on the host, so each call waits for the device.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from oneflash import _abi
from oneflash._arrays import Arrays
from oneflash._errors import wrong
from oneflash._options import Options
from oneflash._torch.handover import dense

INDICES = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "cu_seqlens_k_new",
    "seqused_q",
    "seqused_k",
    "block_table",
    "cache_batch_idx",
    "cache_leftpad",
    "rotary_seqlens",
)
_PER_SEQUENCE = ("alibi_slopes", "q_descale", "k_descale", "v_descale")
_FP8_MAX = 448.0

Slots = tuple[Tensor, Tensor]  # indices into the first two axes of (entries, rows, heads, dim)


class Spans(NamedTuple):
    """Each sequence's rows, on the host. A packed tensor has the one entry 0."""

    entries: Tensor
    starts: Tensor
    lengths: Tensor

    def steps(self) -> tuple[Tensor, Tensor]:
        """For each row in turn, its sequence and its place in that."""
        sequence = torch.repeat_interleave(self.lengths)
        firsts = self.lengths.cumsum(0) - self.lengths
        return sequence, torch.arange(len(sequence), device="cpu") - firsts[sequence]

    def take(self, order: Tensor) -> Spans:
        return Spans(*(field[order] for field in self))


def _require(name: str, values: Tensor, least: Tensor | int, most: Tensor | int) -> None:
    least, most = (torch.as_tensor(x, device="cpu").expand_as(values) for x in (least, most))
    for (index,) in ((values < least) | (values > most)).nonzero()[:1].tolist():
        raise wrong(
            ValueError,
            name,
            f"has the value {int(values[index])}; there it must be from "
            f"{int(least[index])} to {int(most[index])}",
        )


def _spans(x: Tensor, batch: int, host: Arrays, offsets_name: str, is_paged: bool = False) -> Spans:
    """All the rows that each sequence has in x."""
    sequences = torch.arange(batch, device="cpu")
    zeros, offsets = torch.zeros_like(sequences), host.get(offsets_name)
    if offsets is None:
        return Spans(sequences, zeros, zeros + x.shape[1])
    earlier = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    _require(offsets_name, offsets, earlier, 2**31 - 1 if is_paged else len(x))
    if is_paged:
        return Spans(sequences, zeros, offsets.diff())
    return Spans(zeros, offsets[:-1], offsets.diff())


def _key_spans(k: Tensor, batch: int, host: Arrays, added: Tensor | int) -> tuple[Spans, Tensor]:
    """The keys in use once `added` rows are appended, and where those go."""
    table = host.get("block_table")
    entries, starts, room = _spans(k, batch, host, "cu_seqlens_k", table is not None)
    filled = host.get("seqused_k", room)
    if table is not None:
        room = torch.full_like(room, table.shape[1] * k.shape[1])
        filled = filled if "seqused_k" in host or "cu_seqlens_k" in host else room
    if "cache_batch_idx" in host:
        entries = host["cache_batch_idx"]
        _require("cache_batch_idx", entries, 0, len(k if table is None else table) - 1)
    _require("seqused_k" if "seqused_k" in host else "cu_seqlens_k", filled, 0, room - added)
    padding = host.get("cache_leftpad", torch.zeros_like(filled))
    _require("cache_leftpad", padding, 0, filled)
    return Spans(entries, starts + padding, filled + added - padding), starts + filled


def _slots(spans: Spans, x: Tensor, table: Tensor | None = None) -> Slots:
    sequence, step = spans.steps()
    entries, rows = spans.entries[sequence], spans.starts[sequence] + step
    if table is not None:
        entries, rows = table[entries, rows // x.shape[1]], rows % x.shape[1]
        _require("block_table", entries, 0, len(x) - 1)
    return entries.to(x.device), rows.to(x.device)


def _indexable(x: Tensor) -> Tensor:
    """With an axis of entries. Older torch cannot index FP8, so that becomes bytes."""
    x = x[None] if x.ndim == 3 else x
    return x.view(torch.uint8) if x.dtype.itemsize == 1 else x


def _read(x: Tensor, slots: Slots) -> Tensor:
    rows = _indexable(x)[slots]
    return rows.view(x.dtype) if x.dtype.itemsize == 1 else rows


def _rotated(options: Options, arrays: Arrays, x: Tensor, positions: Tensor) -> Tensor:
    """x is (rows, heads, dim)."""
    _require("a position in rotary_cos", positions, 0, len(arrays["rotary_cos"]) - 1)
    at = positions.to(x.device)
    cos, sin = (arrays[name][at].float()[:, None] for name in ("rotary_cos", "rotary_sin"))
    turning, rest = x.float().tensor_split([2 * cos.shape[-1]], -1)
    axis, pairs = (-1, (-1, 2)) if options.flags & _abi.ROTARY_INTERLEAVED else (-2, (2, -1))
    a, b = turning.unflatten(-1, pairs).unbind(axis)
    return torch.cat(
        [torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2), rest], -1
    )


def _append(
    options: Options, arrays: Arrays, new: Spans, slots: Slots, first: Tensor | None
) -> None:
    """`first` is the rotary position of each sequence's first new key."""
    sequence, step = new.steps()
    source = _slots(new, arrays["k_new"])
    rows = {name: _read(arrays[f"{name}_new"], source).float() for name in "kv"}
    if first is not None:
        rows["k"] = _rotated(options, arrays, rows["k"], first[sequence] + step)
    for name, values in rows.items():
        cache, descale = arrays[name], arrays.get(f"{name}_descale")
        if descale is not None and cache.dtype != arrays["q"].dtype:
            values = (
                values / descale.expand(len(new.lengths), -1)[sequence.to(cache.device), :, None]
            )
        if cache.dtype.itemsize == 1:
            values = values.clamp(-_FP8_MAX, _FP8_MAX)
        _indexable(cache)[slots] = _indexable(values.to(cache.dtype))[0]


def _attend_in_groups(
    options: Options,
    arrays: Arrays,
    rows: Arrays,
    groups: dict[tuple[int, int], list[int]],
    want_lse: bool,
) -> tuple[Tensor, Tensor]:
    """`rows` and the results are (tokens, heads, ...), in the order of `groups`."""
    pieces = {
        name: x.split([len(members) * lengths[name in "kv"] for lengths, members in groups.items()])
        for name, x in rows.items()
    }
    outs, lses = [], []
    for index, (lengths, members) in enumerate(groups.items()):
        own = {name: arrays[name] for name in ("sinks", *_PER_SEQUENCE) if name in arrays}
        own.update({name: x[members] for name, x in own.items() if x.ndim == 2 and len(x) > 1})
        for name, parts in pieces.items():
            own[name] = parts[index].unflatten(0, (len(members), lengths[name in "kv"]))
        out, lse = dense.attend(options, own, want_lse)
        outs.append(out.flatten(0, 1))
        lses.append(lse.mT.flatten(0, 1) if want_lse else lse.new_empty(0))
    return torch.cat(outs), torch.cat(lses)


def attend(options: Options, arrays: Arrays, want_lse: bool) -> tuple[Tensor, Tensor]:
    q, k = arrays["q"], arrays["k"]
    host = {name: arrays[name].cpu().long() for name in INDICES if name in arrays}
    table = host.get("block_table")
    batch = len(host["cu_seqlens_q"]) - 1 if q.ndim == 3 else len(q)
    queries = _spans(q, batch, host, "cu_seqlens_q")
    if "seqused_q" in host:
        _require("seqused_q", host["seqused_q"], 0, queries.lengths)
        queries = queries._replace(lengths=host["seqused_q"])
    new = _spans(arrays["k_new"], batch, host, "cu_seqlens_k_new") if "k_new" in arrays else None
    if new is not None and arrays["k_new"].shape[:-2] == (batch, 1):
        is_padding = host["seqused_k"] == -1  # as transformers marks it: no keys, and no write
        host["seqused_k"] = host["seqused_k"].masked_fill(is_padding, 0)
        new = new._replace(lengths=new.lengths.masked_fill(is_padding, 0))
    keys, ends = _key_spans(k, batch, host, 0 if new is None else new.lengths)

    groups: dict[tuple[int, int], list[int]] = defaultdict(list, {} if batch else {(0, 0): []})
    for index, lengths in enumerate(zip(queries.lengths.tolist(), keys.lengths.tolist())):
        groups[lengths].append(index)
    order = queries.lengths.new_tensor([index for members in groups.values() for index in members])
    query_slots, key_slots = _slots(queries.take(order), q), _slots(keys.take(order), k, table)
    rows: Arrays = {
        name: _read(arrays[name], query_slots) for name in ("q", "qv") if name in arrays
    }
    first = host.get("rotary_seqlens", host.get("seqused_k")) if "rotary_cos" in arrays else None
    if first is not None:
        sequence, step = queries.take(order).steps()
        advances = max(dense.window_of(options)) >= 0 or options.chunk > 0
        turned = _rotated(options, arrays, rows["q"], first[order][sequence] + step * advances)
        rows["q"] = turned.to(dense.result_dtype(q))
    if new is not None:  # last, so that nothing is written by a call that is refused
        _append(
            options, arrays, new, _slots(Spans(keys.entries, ends, new.lengths), k, table), first
        )
    rows.update({name: _read(arrays[name], key_slots) for name in "kv"})
    found, found_lse = _attend_in_groups(options, arrays, rows, groups, want_lse)

    shape = (1, *q.shape[:-1])[-3:]
    out = found.new_zeros(*shape, found.shape[-1]).index_put_(query_slots, found)
    lse = found_lse
    if want_lse:
        lse = (
            found_lse.new_full(shape, -torch.inf).index_put_(query_slots, found_lse).mT.contiguous()
        )
    return (out[0], lse[0] if want_lse else lse) if q.ndim == 3 else (out, lse)
