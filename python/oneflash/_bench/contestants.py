"""The implementations that race. Each turns a workload into a function of (q, k, v, bias)."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import oneflash
from oneflash import _abi
from oneflash._activate import is_alias
from oneflash._bench.report import BEST, FA3_LEVEL
from oneflash._bench.workload import Workload

Attend = Callable[[Tensor, Tensor, Tensor, Optional[Tensor]], Tensor]


class NotApplicable(Exception):
    """A peer is not installed, or has no way to run a row."""


@dataclasses.dataclass(frozen=True)
class Contestant:
    name: str
    prepare: Callable[[Workload], Attend]
    # Entered around the calls, outside the timed region.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    is_ours: bool = False


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise NotApplicable(reason)


def _oneflash(work: Workload) -> Attend:
    row = work.row
    options: dict[str, Any] = {"causal": row.causal, **work.feature_options}
    if row.window:
        options["window"] = (row.window - 1, 0)
    if row.decode:
        lengths, table = work.cache_seqlens, work.block_table
        return lambda q, k, v, _: oneflash.cache_attention(
            q, k, v, lengths, block_table=table, **options
        )
    if row.deterministic:
        options["deterministic"] = True
    if row.packed:
        return lambda q, k, v, _: oneflash.varlen_attention(q, k, v, work.offsets, **options)
    return lambda q, k, v, bias: oneflash.attention(q, k, v, bias=bias, **options)


def _alias(work: Workload) -> Attend:
    _require_dense(work)
    _refuse_if(work.row.window or work.row.feature, "is raced on plain rows only")
    oneflash.activate("fa2")
    flash_attn_func = importlib.import_module("flash_attn").flash_attn_func
    return lambda q, k, v, _: flash_attn_func(q, k, v, causal=work.row.causal)


def _require_dense(work: Workload) -> None:
    row = work.row
    _refuse_if(row.lengths or row.page, "takes neither ragged batches nor pages")
    _refuse_if(row.cache_dtype == "fp8", "takes no float8")


def _sdpa(work: Workload) -> Attend:
    row = work.row
    _require_dense(work)
    _refuse_if(row.window or work.mask_function, "takes no sparse mask")
    _refuse_if(row.causal and row.queries != row.keys, "aligns a causal mask to the top left")
    _refuse_if(row.latent, "has no kernel for latent attention")
    grouped = {"enable_gqa": True} if row.heads != row.kv_heads else {}

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = scaled_dot_product_attention(q, k, v, bias, 0.0, row.causal, **grouped)
        return out.transpose(1, 2)

    return attend


def _flash(work: Workload) -> Attend:
    row = work.row
    if not row.packed:
        return _sdpa(work)
    ragged = (work.offsets, work.offsets, row.keys, row.keys, 0.0, row.causal, False)
    return lambda q, k, v, _: torch.ops.aten._flash_attention_forward(q, k, v, *ragged)[0]


def _stored(work: Workload) -> Attend:
    row = work.row
    _require_dense(work)
    _refuse_if(row.causal and row.queries > row.keys, "gives NaN for a row that sees no key")
    hidden = ~work.visible(torch.arange(row.queries, device=work.device), row.queries, row.keys)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        if row.heads != row.kv_heads:
            k, v = (x.repeat_interleave(row.heads // row.kv_heads, 2) for x in (k, v))
        scores = (q * row.dim**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
        if bias is not None:
            scores = scores + bias
        weights: Tensor = scores.masked_fill(hidden, -math.inf).softmax(-1)
        return (weights @ v.transpose(1, 2)).transpose(1, 2)

    return attend


def _flex(work: Workload) -> Attend:
    row = work.row
    _require_dense(work)
    _refuse_if(work.mask_function is None, "is raced on sparse masks only")
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    # The backward is timed over one retained graph, which donated buffers would forbid.
    config: Any = importlib.import_module("torch._functorch.config")
    config.donated_buffer = False
    mask = flex.create_block_mask(work.mask_function, 1, 1, row.queries, row.keys, work.device)
    compiled = torch.compile(flex.flex_attention, dynamic=False)

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Tensor | None) -> Tensor:
        out: Tensor = compiled(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=mask)
        return out.transpose(1, 2)

    return attend


@functools.cache
def real_fa3() -> Any:
    """FlashAttention-3's module, if it is installed and is not our own alias."""
    try:
        module = importlib.import_module("flash_attn_interface")
    except ImportError:
        return None
    return None if is_alias(module.__file__) else module


def _fa3(work: Workload) -> Attend:
    row, fa3 = work.row, real_fa3()
    _refuse_if(fa3 is None, "is not installed")
    _refuse_if(work.bias is not None or work.mask_function, "takes no mask or bias")
    options = {"causal": row.causal, "window_size": (row.window - 1, -1)}
    if row.decode:
        options.update(cache_seqlens=work.cache_seqlens, page_table=work.block_table)
        return lambda q, k, v, _: fa3.flash_attn_with_kvcache(q, k, v, **options)
    options["deterministic"] = row.deterministic
    if row.packed:
        ragged = (work.offsets, work.offsets, row.keys, row.keys)
        return lambda q, k, v, _: fa3.flash_attn_varlen_func(q, k, v, *ragged, **options)
    return lambda q, k, v, _: fa3.flash_attn_func(q, k, v, **options)


def _only(backend: SDPBackend) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    return lambda: sdpa_kernel(backend)


PEERS = {
    peer.name: peer
    for peer in (
        Contestant("cudnn", _sdpa, _only(SDPBackend.CUDNN_ATTENTION)),
        Contestant("flash", _flash, _only(SDPBackend.FLASH_ATTENTION)),
        Contestant("efficient", _sdpa, _only(SDPBackend.EFFICIENT_ATTENTION)),
        Contestant("torch", _sdpa),
        Contestant("fa3", _fa3),
        Contestant("flex", _flex),
        Contestant("stored", _stored),
        Contestant("alias", _alias, is_ours=True),
    )
}


def variant(text: str) -> Contestant:
    """oneflash under the environment of "NAME" or "NAME:VARIABLE=VALUE,VARIABLE=VALUE"."""
    name, _, settings = text.partition(":")
    pairs = [setting.partition("=") for setting in settings.split(",") if settings]
    if name in ("", *PEERS, BEST, FA3_LEVEL) or not all(key and equals for key, equals, _ in pairs):
        raise ValueError(
            f"--variant is {text!r}, but must be NAME or NAME:VARIABLE=VALUE[,VARIABLE=VALUE], "
            "with a name that no peer has"
        )
    environment = {key: value for key, _, value in pairs}
    path = environment.get("ONEFLASH_LIBRARY")
    library = _abi.load(Path(path).resolve()) if path else _abi.library

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        before = {key: os.environ[key] for key in environment if key in os.environ}
        usual, _abi.library = _abi.library, library
        os.environ.update(environment)
        try:
            yield
        finally:
            _abi.library = usual
            for key in environment:
                del os.environ[key]
            os.environ.update(before)

    return Contestant(name, _oneflash, context, is_ours=True)
