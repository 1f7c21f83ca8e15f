"""The strategies of oneflash.distributed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneflash import _abi, _calls
from oneflash._options import Options, make_options
from oneflash._torch import dispatch
from oneflash._torch.arrays import TORCH
from oneflash._torch.derivatives import Gradients, first_order
from oneflash._torch.transport import Transport

_KEYS_TAG, _GRADIENTS_TAG = 1, 2
_ALL = slice(None)


class Settings(NamedTuple):
    strategy: str
    order: str
    causal: bool
    scale: float | None
    softcap: float | None
    deterministic: bool

    def options(self, causal: bool) -> Options:
        return make_options(
            causal=causal, scale=self.scale, softcap=self.softcap, deterministic=self.deterministic
        )


def _pieces_of(rank: int, size: int, order: str) -> list[int]:
    if order not in ("contiguous", "zigzag"):
        raise ValueError(f"order is {order!r}, but must be 'contiguous' or 'zigzag'")
    return [rank] if order == "contiguous" else [rank, 2 * size - 1 - rank]


def _cut(name: str, x: Tensor, count: int, dim: int) -> Sequence[Tensor]:
    if x.shape[dim] % count:
        raise ValueError(f"{name} has {x.shape[dim]} rows, but needs a multiple of {count}")
    return x.tensor_split(count, dim)


def _share_of(x: Tensor, rank: int, size: int, order: str, dim: int) -> Tensor:
    own = _pieces_of(rank, size, order)
    pieces = _cut("x", x, size * len(own), dim)
    return torch.cat([pieces[index] for index in own], dim)


def _whole_of(shares: Sequence[Tensor], order: str, dim: int) -> Tensor:
    pieces: dict[int, Tensor] = {}
    for rank, share in enumerate(shares):
        own = _pieces_of(rank, len(shares), order)
        pieces.update(zip(own, _cut("x", share, len(own), dim)))
    return torch.cat([pieces[index] for index in sorted(pieces)], dim)


def shard(x: Tensor, group: Any, order: str, dim: int) -> Tensor:
    transport = Transport(group, x.device)
    return _share_of(x, transport.rank, transport.size, order, dim)


def unshard(x: Tensor, group: Any, order: str, dim: int) -> Tensor:
    transport = Transport(group, x.device)
    transport.require_agreement({"x": (tuple(x.shape), x.dtype), "order": order, "dim": dim})
    shares = transport.all_gather(x)
    shares[transport.rank] = x
    return _whole_of(shares, order, dim)


class Block(NamedTuple):
    """The part of one rank's queries and another's keys that has work in it."""

    queries: slice
    keys: slice
    causal: bool


def _block(rank: int, source: int, rows: int, settings: Settings) -> Block | None:
    if source == rank or not settings.causal:
        return Block(_ALL, _ALL, settings.causal)
    if settings.order == "contiguous":
        return Block(_ALL, _ALL, False) if source < rank else None
    # An earlier rank's first piece comes before both of ours, and its second after both. Both of a
    # later rank's lie between ours.
    if source < rank:
        return Block(_ALL, slice(rows // 2), False)
    return Block(slice(rows // 2, None), _ALL, False)


def _circulate(
    transport: Transport, settings: Settings, k: Tensor, v: Tensor
) -> Iterator[tuple[Block | None, Tensor, Tensor]]:
    """Yields every rank's keys and values, ours first. The next travel while these are used."""
    joined = torch.cat([k, v], -1)
    for step in range(transport.size):
        is_last = step + 1 == transport.size
        arrival = None if is_last else transport.start_shift(joined, _KEYS_TAG)
        source = (transport.rank - step) % transport.size
        block = _block(transport.rank, source, k.shape[1], settings)
        used = joined[:, block.keys] if block else joined
        yield block, used[..., : k.shape[-1]], used[..., k.shape[-1] :]
        if arrival:
            joined = arrival()


def _ring_gradients(
    transport: Transport, settings: Settings, tensors: Sequence[Tensor]
) -> Gradients:
    """A block's dk and dv follow it round the ring one step behind, and so come home."""
    q, k, v, out, lse, dout = tensors
    dim = k.shape[-1]
    dq = q.new_zeros(q.shape, dtype=torch.float32)
    dkv = k.new_zeros((*k.shape[:-1], dim + v.shape[-1]), dtype=torch.float32)
    arrival = None
    for block, keys, values in _circulate(transport, settings, k, v):
        if block:
            rows = block.queries
            arrays = {"q": q[:, rows], "k": keys, "v": values, "lse": lse[..., rows]}
            arrays.update(out=out[:, rows], dout=dout[:, rows])
            options = settings.options(block.causal)
            parts = dispatch.backward(options, arrays, dict.fromkeys(("dq", "dk", "dv")))
            dq[:, rows] += parts["dq"]
        if arrival:
            dkv = arrival()
        if block:
            dkv[:, block.keys, :, :dim] += parts["dk"]
            dkv[:, block.keys, :, dim:] += parts["dv"]
        arrival = transport.start_shift(dkv, _GRADIENTS_TAG)
    assert arrival is not None
    dkv = arrival().to(k.dtype)
    return dq.to(q.dtype), dkv[..., :dim], dkv[..., dim:]


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, transport: Transport, settings: Settings
    ) -> Tensor:
        total = q.new_zeros((*q.shape[:-1], v.shape[-1]), dtype=torch.float32)
        lse = total.new_full((len(q), q.shape[2], q.shape[1]), -math.inf)
        for block, keys, values in _circulate(transport, settings, k, v):
            if block and k.shape[1]:
                arrays = {"q": q[:, block.queries], "k": keys, "v": values}
                part, part_lse = dispatch.attend(settings.options(block.causal), arrays)
                so_far = lse[..., block.queries]
                weight = torch.sigmoid(part_lse - so_far).transpose(1, 2).unsqueeze(-1)
                total[:, block.queries].mul_(1 - weight).addcmul_(part, weight)
                so_far.copy_(torch.logaddexp(so_far, part_lse))
        out = total.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.transport, ctx.settings = transport, settings
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
        tensors = (*ctx.saved_tensors, dout)
        gradients = first_order(
            lambda: _ring_gradients(ctx.transport, ctx.settings, tensors), tensors
        )
        return (*gradients, None, None)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transport: Transport) -> Tensor:
        ctx.transport = transport
        return transport.all_to_all(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return AllToAll.apply(gradient, ctx.transport), None


def _attend_by_heads(
    q: Tensor, k: Tensor, v: Tensor, transport: Transport, settings: Settings
) -> Tensor:
    size, order = transport.size, settings.order
    if q.shape[2] % size:
        raise ValueError(
            f"q has {q.shape[2]} heads, but strategy='heads' needs a multiple of the {size} ranks"
        )
    copies = size // math.gcd(size, k.shape[2])  # with too few key heads, ranks share them
    if copies > 1:
        k, v = k.repeat_interleave(copies, 2), v.repeat_interleave(copies, 2)

    def all_rows(x: Tensor) -> Tensor:
        shares = AllToAll.apply(x.unflatten(2, (size, -1)).movedim(2, 0), transport)
        return _whole_of(shares.unbind(), order, 1)

    arrays = {"q": all_rows(q), "k": all_rows(k), "v": all_rows(v)}
    out = dispatch.attend(settings.options(settings.causal), arrays, False)[0]
    shares = torch.stack([_share_of(out, rank, size, order, 1) for rank in range(size)])
    result: Tensor = AllToAll.apply(shares, transport).movedim(0, 2).flatten(2, 3)
    return result


def _validate(arrays: dict[str, Tensor], settings: Settings) -> None:
    """Finds now whatever would otherwise fail with a transfer under way."""
    if settings.strategy not in ("ring", "heads"):
        raise ValueError(f"strategy is {settings.strategy!r}, but must be 'ring' or 'heads'")
    q, k, v = arrays.values()
    out = q.new_empty((*q.shape[:-1], *v.shape[-1:]))
    _calls.plan(TORCH, settings.options(False), {**arrays, "out": out}, _abi.FORWARD)
    if k.dtype != q.dtype:
        raise TypeError(f"k has dtype {k.dtype}, but must have q's, {q.dtype}")
    if settings.causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"k has {k.shape[1]} rows, but with causal=True needs q's {q.shape[1]}")
    for name in ("q", "k"):
        _cut(name, arrays[name], len(_pieces_of(0, 1, settings.order)), 1)


def attention(
    q: Tensor, k: Tensor, v: Tensor, group: Any, settings: Settings, check: bool
) -> Tensor:
    arrays = {"q": q, "k": k, "v": v}
    for name, x in arrays.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is {type(x)}, but must be a torch tensor")
    arrays = dispatch.autocast(arrays)
    transport = Transport(group, q.device)
    if check:
        facts: dict[str, object] = dict(settings._asdict())
        for name, x in arrays.items():
            facts[f"the shape of {name}"] = tuple(x.shape)
            facts[f"the type of {name}"] = f"{x.dtype} ({x.device.type})"
            facts[f"{name}.requires_grad"] = x.requires_grad and torch.is_grad_enabled()
        transport.require_agreement(facts)
    _validate(arrays, settings)
    if settings.strategy == "heads":
        return _attend_by_heads(arrays["q"], arrays["k"], arrays["v"], transport, settings)
    result: Tensor = RingAttention.apply(*arrays.values(), transport, settings)
    return result
