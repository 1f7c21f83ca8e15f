"""Runs a recognised score function in the kernels.

A bias that would be a square is never whole in memory: the call is then made in pieces.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oneflash import _abi
from oneflash._abi import MASK_TILE
from oneflash._arrays import Arrays
from oneflash._calls import Strides
from oneflash._masks.tiles import batches, blocks_in
from oneflash._options import make_options
from oneflash._torch.direct import Pass, find_untraced_pass
from oneflash._torch.flex import forms
from oneflash._torch.flex.call import Call, Learned, new_out, new_statistic, out_strides, shape_of
from oneflash._torch.flex.evaluation import Grid, at_distances, evaluate
from oneflash._torch.flex.expression import BATCH, HEAD, Node
from oneflash._torch.flex.forms import Form, Layout
from oneflash._torch.flex.masks import KernelMask

# Of a piece's bias or its gradient. One head of 8192 tokens is a tile for each of an H100's
# multiprocessors, at a batch of two.
_SCORES_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}
_BIAS_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _Piece(NamedTuple):
    heads: slice
    rows: slice
    key_heads: slice
    keys: slice

    def of_queries(self, x: Tensor) -> Tensor:
        return x[:, self.heads, self.rows]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[:, self.key_heads, self.keys]

    def of_heads(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == 1 else x[:, self.heads]


def _length(span: slice) -> int:
    return int(span.stop - span.start)


class _Diagonals:
    """A matrix with zeros between its rows, so that its diagonals are a view of it."""

    def __init__(self, like: Tensor, rows: int, columns: int) -> None:
        gap = rows + -(rows + columns) % 8
        buffer = like.new_zeros(*like.shape[:2], rows + 1, gap + columns)
        self.matrix = buffer[..., :rows, gap:]
        shape = (*like.shape[:2], rows, rows + columns - 1)
        strides = (*buffer.stride()[:2], gap + columns + 1, 1)
        self.sheared = buffer.as_strided(shape, strides, gap - rows + 1)

    def sums(self) -> Tensor:
        """From the bottom left corner to the top right."""
        return self.sheared.sum(2)


class _Run:
    """One pass. `learned` has the bits of the captured tensors whose gradients it must make."""

    def __init__(
        self, call: Call, form: Form, mask: KernelMask, q: Tensor, k: Tensor, learned: int = 0
    ) -> None:
        self.call, self.form, self.mask, self.device = call, form, mask, q.device
        self.shape = batch, heads, queries, keys = shape_of(q, k)
        self.group = heads // k.shape[1]
        self.whole = _Piece(*(slice(0, n) for n in (heads, queries, k.shape[1], keys)))
        self.slopes = self.table = None
        self.bias = forms.sum_of(form.terms)
        for place, term in enumerate(form.terms):
            if forms.is_alibi(term, mask.right == 0) and not term.uses & learned:
                rest = forms.sum_of(form.terms[:place] + form.terms[place + 1 :])
                if forms.layout_of(rest) is Layout.WHOLE:
                    at_one = self.evaluate(term, range(1, 2), range(1)).detach()
                    self.bias, self.slopes = rest, (-at_one.float())[..., 0, 0].expand(batch, heads)
                    break
        self.layout = forms.layout_of(self.bias)
        self.learns_bias = bool(self.bias and self.bias.uses & learned)
        if self.bias and self.layout is Layout.TABLE:
            # In the queries' type, a GPU would copy it into a square with aligned rows.
            table = self.evaluate(self.bias, *at_distances(queries, keys, self.device)).float()
            self.table = table[:, :, 0].expand(-1, -1, queries + keys - 1).contiguous()
        self.q = q
        if form.factor:
            factor = self.evaluate(form.factor, range(queries), range(1))
            self.q = (q * factor.float()).to(q.dtype)

    def evaluate(self, node: Node, *last: range | Tensor) -> Tensor:
        """`last` are the last axes of a grid."""
        grid: Grid = (*map(range, self.shape[: 4 - len(last)]), *last)
        return evaluate(node, self.call.score_mod, grid, self.device)

    def pieces(self) -> list[_Piece]:
        is_square = self.layout is Layout.PIECES or (self.table is not None and self.learns_bias)
        if not (self.bias and is_square):
            return [self.whole]
        batch, heads, queries, keys = self.shape
        budget = _SCORES_AT_ONCE[self.device.type]
        if self.layout is Layout.PIECES:
            # Its intermediate values take room too. But each piece's gradient of a captured tensor
            # is as large as that tensor, so smaller pieces would save nothing.
            sizes = [each.numel() for each in self.call.score_mod.captured]
            budget = max([budget // 4, *sizes])
        width = max(queries, keys) * (batch if self.bias.uses & BATCH else 1)
        span = heads
        if self.bias.uses & HEAD:
            span = min(max(budget // (queries * width) // self.group, 1) * self.group, heads)
            budget //= span
        height = max(budget // width // MASK_TILE, 1) * MASK_TILE
        if span == heads and height >= queries:
            return [self.whole]
        pieces = [
            _Piece(some, rows, slice(some.start // self.group, some.stop // self.group), seen)
            for rows in batches(queries, height)
            for seen in [self._seen_by(rows)]
            for some in batches(heads, span)
        ]
        return [piece for piece in pieces if _length(piece.keys) > 0]

    def _seen_by(self, rows: slice) -> slice:
        (left, right, _), keys = self.mask, self.shape[3]
        first = 0 if left is None else max(rows.start - left, 0)
        return slice(first, keys if right is None else min(rows.stop + right, keys))

    def bias_of(self, piece: _Piece) -> Tensor | None:
        """For a table, it starts at the piece's first score, and `launch` gives it its strides."""
        if self.table is not None:
            corner = self.shape[2] - 1 + piece.keys.start - piece.rows.start
            return piece.of_heads(self.table)[..., corner:]
        if not self.bias:
            return None
        spans = (range(each.start, each.stop) for each in (piece.heads, piece.rows, piece.keys))
        bias = self.evaluate(forms.without_casts(self.bias), *spans)
        return bias if bias.dtype in _BIAS_DTYPES else bias.float()

    def launch(
        self,
        direction: str,
        piece: _Piece,
        given: dict[str, Tensor | None],
        wanted: tuple[str, ...],
        strides: Strides = (),
        flags: int = 0,
    ) -> list[Tensor]:
        (left, right, tiles), form = self.mask, self.form
        given = {**given, "alibi_slopes": self.slopes}
        if tiles:
            rows = slice(piece.rows.start // MASK_TILE, blocks_in(piece.rows.stop))
            given.update(tiles.arrays)
            if piece is not self.whole:
                given["mask_tiles"] = piece.of_heads(tiles.arrays["mask_tiles"])[:, :, rows]
        arrays: Arrays = {name: x for name, x in given.items() if x is not None}
        shift = piece.rows.start - piece.keys.start
        window = (None if left is None else left - shift, None if right is None else right + shift)
        options = make_options(
            layout="bhsd",
            scale=self.call.scale * form.scale * (1 if form.cap is None else form.cap),
            softcap=abs(form.cap or 0.0),
            top_left=True,
            causal=window[1] == 0,
            window=None if window in ((None, None), (None, 0)) else window,
            flags=flags | (tiles.hints if tiles else 0),
        )
        tensors = list(arrays.values())
        if self.table is None:
            found = find_untraced_pass(direction, options, tuple(arrays), tensors, wanted, strides)
            return (found or Pass(direction, options, arrays, wanted, strides)).launch(tensors)
        # The library takes the negative stride that a tensor cannot have.
        sheared, bias = Pass(direction, options, arrays, wanted, strides), arrays["bias"]
        shape = (*bias.shape[:2], _length(piece.rows), _length(piece.keys))
        for name in ("bias", "dbias"):
            if name in arrays and arrays[name].ndim == 3:
                sheared.put(name, 0, _abi.DTYPES["float32"], shape, (*bias.stride()[:2], -1, 1))
        return sheared.launch(tensors)

    def cut(self, piece: _Piece, tensors: dict[str, Tensor | None]) -> dict[str, Tensor | None]:
        if piece is self.whole:
            return tensors
        return {
            name: piece.of_keys(x) if name in ("k", "v") else piece.of_queries(x)
            for name, x in tensors.items()
            if x is not None
        }


def forward(
    call: Call, form: Form, mask: KernelMask, q: Tensor, k: Tensor, v: Tensor
) -> Sequence[Tensor]:
    """out, lse, and the largest scores if they are wanted."""
    run = _Run(call, form, mask, q, k)

    def attend(piece: _Piece, strides: Strides = ()) -> Sequence[Tensor]:
        given = {**run.cut(piece, {"q": run.q, "k": k, "v": v}), "bias": run.bias_of(piece)}
        results = run.launch("forward", piece, given, ("out", "lse"), strides)
        if call.wants_max:
            results += run.launch("forward", piece, given, ("lse",), flags=_abi.MAX_SCORES)
        return results

    pieces = run.pieces()
    if pieces[0] is run.whole:
        return attend(run.whole, (("out", out_strides(q, v.shape[3])),))
    results = new_out(q, v).zero_(), *(new_statistic(q) for _ in range(1 + call.wants_max))
    for piece in pieces:
        for total, part in zip(results, attend(piece)):
            piece.of_queries(total).copy_(part)
    return results


def backward(
    call: Call,
    form: Form,
    mask: KernelMask,
    learned: Learned,
    saved: Sequence[Tensor],
    dout: Tensor,
    dlse: Tensor | None,
) -> list[Tensor]:
    """`saved` is q, k, v, out and lse. Returns dq, dk and dv, and adds the rest to `learned`."""
    q, k, v, out, lse = saved
    if form.factor:
        q = q.detach().requires_grad_()
    with torch.enable_grad():
        run = _Run(call._replace(score_mod=learned.expression), form, mask, q, k, learned.bits)
    tensors = {"q": run.q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout, "dlse": dlse}
    dtable = torch.zeros_like(run.table) if run.table is not None and run.learns_bias else None

    def differentiate(piece: _Piece) -> list[Tensor]:
        with torch.enable_grad():
            bias = run.bias_of(piece)
        given = {**run.cut(piece, tensors), "bias": bias}
        if bias is None or not run.learns_bias:
            return run.launch("backward", piece, given, ("dq", "dk", "dv"))
        if dtable is None:
            *gradients, dbias = run.launch("backward", piece, given, ("dq", "dk", "dv", "dbias"))
            learned.add([bias], [dbias])
            return gradients
        scores = _Diagonals(bias, _length(piece.rows), _length(piece.keys))
        given["dbias"] = scores.matrix
        gradients = run.launch("backward", piece, given, ("dq", "dk", "dv"))
        sums, first = scores.sums(), run.shape[2] - piece.rows.stop + piece.keys.start
        piece.of_heads(dtable).narrow(2, first, sums.shape[2]).add_(sums)
        return gradients

    def differentiate_by_distance() -> list[Tensor] | None:
        """Hopper's kernels can sum the diagonals themselves."""
        if dtable is None:
            return None
        table = {"bias": run.bias_of(run.whole), "dbias": dtable[..., run.shape[2] - 1 :]}
        try:
            return run.launch("backward", run.whole, {**tensors, **table}, ("dq", "dk", "dv"))
        except _abi.UnsupportedError:
            return None

    if at_once := differentiate_by_distance():
        dq, dk, dv = at_once
    elif (pieces := run.pieces())[0] is run.whole:
        dq, dk, dv = differentiate(run.whole)
    else:
        is_summed = _length(pieces[0].rows) < run.shape[2]
        dq = q.new_zeros(q.shape)
        dk, dv = (x.new_zeros(x.shape, dtype=torch.float32 if is_summed else None) for x in (k, v))
        for piece in pieces:
            totals = piece.of_queries(dq), piece.of_keys(dk), piece.of_keys(dv)
            for total, part in zip(totals, differentiate(piece)):
                total += part
        dk, dv = dk.to(k.dtype), dv.to(v.dtype)
    if run.table is not None and dtable is not None:
        learned.add([run.table], [dtable])
    if form.factor:
        (unscaled,) = learned.add([run.q], [dq], [q])
        assert unscaled is not None
        dq = unscaled
    return [dq, dk, dv]
