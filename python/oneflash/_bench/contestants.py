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
from oneflash._bench import upstream
from oneflash._bench.other_build import OtherBuild
from oneflash._bench.report import BEST
from oneflash._bench.rows import FORWARD
from oneflash._bench.workload import SCORE_OPTIONS, Workload

Attend = Callable[[Tensor, Tensor, Tensor, Optional[Tensor]], Tensor]


@dataclasses.dataclass(frozen=True)
class HeadsFirst:
    """A function of (batch, heads, rows, dim). The race transposes for it, outside the timing."""

    attend: Attend


class NotApplicable(Exception):
    """A peer is not installed, or has no way to run a row."""


@dataclasses.dataclass(frozen=True)
class Contestant:
    name: str
    prepare: Callable[[Workload], Attend | HeadsFirst]
    # Entered around the calls, outside the timed region.
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    is_ours: bool = False
    pads_backward: bool = False  # see `require_backward`

    def require_backward(self, work: Workload) -> None:
        """Upstream pads each sequence's sums of dq, and past 32-bit offsets ruins the process."""
        row = work.row
        padded = (
            row.batch
            * math.ceil(row.queries / 128)
            * 128
            * row.heads
            * math.ceil(row.dim / 32)
            * 32
        )
        _refuse_if(self.pads_backward and not row.packed and padded >= 2**31, "would overflow")


def _refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise NotApplicable(reason)


def _require_dense(work: Workload) -> None:
    row = work.row
    _refuse_if(row.lengths or row.page, "takes neither ragged batches nor pages")
    _refuse_if(row.cache_dtype == "fp8", "takes no float8")


def _require_no_mask(work: Workload) -> None:
    masked = work.mask is not None or work.bias is not None or work.mask_function or work.row.listed
    _refuse_if(masked, "takes no mask or bias")


def _require_option(work: Workload, *taken: str) -> None:
    feature = work.row.feature
    _refuse_if(feature in SCORE_OPTIONS and feature not in taken, f"has no {feature}")


def _oneflash(work: Workload, build: Any = oneflash) -> Attend | HeadsFirst:
    row = work.row
    _refuse_if(
        build is not oneflash and (row.listed or row.through_flex), "is called as the first release"
    )
    if row.through_flex:
        return _by_flex(work, oneflash.flex_attention)
    options: dict[str, Any] = {"causal": row.causal, **work.feature_options}
    if row.window:
        options["window"] = (row.window - 1, 0)
    if row.decode:
        lengths = work.cache_seqlens
        options.update(block_table=work.block_table, cu_seqlens_q=work.offsets)
        return lambda q, k, v, bias: build.cache_attention(q, k, v, lengths, bias=bias, **options)
    if row.deterministic:
        options["deterministic"] = True
    if row.packed:
        return lambda q, k, v, _: build.varlen_attention(q, k, v, work.offsets, **options)
    if row.by_qv:
        cut = row.value_dim
        return lambda q, k, v, _: build.attention(
            q[..., cut:], k[..., cut:], v, qv=q[..., :cut], **options
        )
    return lambda q, k, v, bias: build.attention(q, k, v, bias=bias, **options)


def _alias(work: Workload) -> Attend:
    _require_dense(work)
    _refuse_if(work.row.window or work.row.feature, "is raced on plain rows only")
    oneflash.activate("fa2")
    flash_attn_func = importlib.import_module("flash_attn").flash_attn_func
    return lambda q, k, v, _: flash_attn_func(q, k, v, causal=work.row.causal)


def _alibi_bias(work: Workload) -> Tensor:
    row = work.row
    key = torch.arange(row.keys, device=work.device)
    query = torch.arange(row.keys - row.queries, row.keys, device=work.device)
    slopes: Tensor = work.feature_options["alibi_slopes"]
    return (-slopes[None, :, None, None] * (query[:, None] - key).abs()).to(work.q.dtype)


def _sdpa(work: Workload, function: Any = scaled_dot_product_attention) -> HeadsFirst:
    row = work.row
    _require_dense(work)
    _require_option(work, "dropout", "alibi")
    _refuse_if(
        row.window or row.listed or row.through_flex or work.mask_function, "takes no sparse mask"
    )
    causal = row.causal and row.queries > 1
    _refuse_if(causal and row.queries != row.keys, "aligns a causal mask to the top left")
    _refuse_if(row.latent, "has no kernel for latent attention")
    grouped = {"enable_gqa": True} if row.heads != row.kv_heads else {}
    mask = _alibi_bias(work) if row.feature == "alibi" else work.mask
    dropout = work.feature_options.get("dropout", 0.0)
    return HeadsFirst(
        lambda q, k, v, bias: function(
            q, k, v, mask if bias is None else bias, dropout, causal, **grouped
        )
    )


def _efficient(work: Workload) -> HeadsFirst:
    """It takes no grouped heads. One token's can be its rows, which also shares their keys."""
    row = work.row
    if row.heads == row.kv_heads or row.queries > 1 or row.feature:
        return _sdpa(work)
    _sdpa(work)  # for its refusals

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        rows = q.view(len(q), row.kv_heads, -1, row.dim)
        return scaled_dot_product_attention(rows, k, v).reshape(*q.shape[:3], row.value_dim)

    return HeadsFirst(attend)


def _our_sdpa(work: Workload) -> HeadsFirst:
    _require_option(work)
    return _sdpa(work, oneflash.scaled_dot_product_attention)


def _flash(work: Workload) -> Attend | HeadsFirst:
    """torch's FA2. Only its operator takes packed rows, windows and fewer causal queries."""
    row = work.row
    if not (row.packed or row.window or (row.causal and row.queries != row.keys)):
        return _sdpa(work)
    if not row.packed:
        _require_dense(work)
    _require_no_mask(work)
    _require_option(work)
    queries = row.keys if row.packed else row.queries
    arguments = (work.offsets, work.offsets, queries, row.keys, 0.0, row.causal, False)
    window = {"window_size_left": row.window - 1, "window_size_right": 0} if row.window else {}
    operator = torch.ops.aten._flash_attention_forward
    return lambda q, k, v, _: operator(q, k, v, *arguments, **window)[0]


def _stored(work: Workload) -> Attend:
    row = work.row
    _require_dense(work)
    _require_option(work)
    _refuse_if(row.listed or row.through_flex, "is not raced on such rows")
    _refuse_if(row.causal and row.queries > row.keys, "gives NaN for a row that sees no key")
    hidden = ~work.visible(torch.arange(row.queries, device=work.device), row.queries, row.keys)
    if work.mask is not None:
        hidden = hidden | ~work.mask

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        if row.heads != row.kv_heads:
            k, v = (x.repeat_interleave(row.heads // row.kv_heads, 2) for x in (k, v))
        scores = (q * row.dim**-0.5).transpose(1, 2) @ k.permute(0, 2, 3, 1)
        if bias is not None:
            scores = scores + bias
        weights: Tensor = scores.masked_fill(hidden, -math.inf).softmax(-1)
        return (weights @ v.transpose(1, 2)).transpose(1, 2)

    return attend


def _score_mod(work: Workload) -> Callable[..., Tensor]:
    if work.row.feature == "softcap":
        cap = work.feature_options["softcap"]
        return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)
    slopes = work.feature_options["alibi_slopes"]
    return lambda score, batch, head, query, key: score - slopes[head] * (query - key).abs()


def _by_flex(work: Workload, function: Callable[..., Any]) -> HeadsFirst:
    row = work.row
    _require_dense(work)
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    if work.mask_function is not None:
        lengths = (row.queries, row.keys)
        options = {
            "block_mask": flex.create_block_mask(work.mask_function, 1, 1, *lengths, work.device)
        }
    elif row.feature in ("softcap", "alibi"):
        options = {"score_mod": _score_mod(work)}
    elif row.feature == "distances":
        last = row.keys - 1

        def attend(q: Tensor, k: Tensor, v: Tensor, table: Any) -> Any:
            fitting = {"num_stages": 2}  # with its default, flex runs out of shared memory
            return function(
                q, k, v, lambda s, b, h, i, j: s + table[h, i - j + last], kernel_options=fitting
            )

        return HeadsFirst(attend)
    else:
        raise NotApplicable("is raced on sparse masks and score functions only")
    return HeadsFirst(lambda q, k, v, _: function(q, k, v, **options))


def _flex(work: Workload) -> HeadsFirst:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    # The backward is timed over one retained graph, which donated buffers would forbid.
    config: Any = importlib.import_module("torch._functorch.config")
    config.donated_buffer = False
    config = importlib.import_module("torch._dynamo.config")
    config.cache_size_limit = 64  # past this limit it would run uncompiled
    return _by_flex(work, torch.compile(flex.flex_attention, dynamic=False))


def _out_of(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


def _fa3(work: Workload) -> Attend:
    row, fa3 = work.row, upstream.fa3()
    _refuse_if(fa3 is None, "is not installed")
    _require_no_mask(work)
    _require_option(work, "softcap")
    options = {"causal": row.causal, "window_size": (row.window - 1, -1), **work.feature_options}
    if row.decode:
        options.update(cache_seqlens=work.cache_seqlens, page_table=work.block_table, num_splits=0)
        if work.offsets is not None:
            options.update(cu_seqlens_q=work.offsets, max_seqlen_q=row.queries)
        if row.latent:  # it takes the rotary part as q and k, and the rest as qv and v
            cut = row.value_dim
            options.update(qv=work.q[..., :cut], softmax_scale=row.dim**-0.5)
            return lambda q, k, v, _: _out_of(
                fa3.flash_attn_with_kvcache(q[..., cut:], k[..., cut:], v, **options)
            )
        return lambda q, k, v, _: _out_of(fa3.flash_attn_with_kvcache(q, k, v, **options))
    options["deterministic"] = row.deterministic
    if row.packed:
        ragged = (work.offsets, work.offsets, row.keys, row.keys)
        return lambda q, k, v, _: _out_of(fa3.flash_attn_varlen_func(q, k, v, *ragged, **options))
    if row.passes == FORWARD:
        options["num_splits"] = 0  # its own choice, where the default is 1
    return lambda q, k, v, _: _out_of(fa3.flash_attn_func(q, k, v, **options))


def _fa4(work: Workload) -> Attend:
    row, fa4 = work.row, upstream.fa4()
    _refuse_if(fa4 is None, "is not installed")
    _require_no_mask(work)
    _require_option(work, "softcap", "sinks")
    options = {"causal": row.causal, "deterministic": row.deterministic, **work.feature_options}
    if "sinks" in options:
        options["learnable_sink"] = options.pop("sinks")
    if row.window:
        options["window_size"] = (row.window - 1, 0)
    function = fa4.flash_attn_varlen_func if row.packed or row.decode else fa4.flash_attn_func
    if work.offsets is not None:
        options.update(cu_seqlens_q=work.offsets, max_seqlen_q=max(work.query_lengths))
    if row.packed:
        options.update(cu_seqlens_k=work.offsets, max_seqlen_k=row.keys)
    if row.decode:
        options.update(seqused_k=work.cache_seqlens, page_table=work.block_table)
    if row.passes == FORWARD:
        with contextlib.suppress(AssertionError, NotImplementedError):  # not every GPU can split
            function(work.q, work.k, work.v, num_splits=0, **options)
            options["num_splits"] = 0
    return lambda q, k, v, _: _out_of(function(q, k, v, **options))


def _only(backend: SDPBackend) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    return lambda: sdpa_kernel(backend)


PEERS = {
    peer.name: peer
    for peer in (
        Contestant("cudnn", _sdpa, _only(SDPBackend.CUDNN_ATTENTION)),
        Contestant("flash", _flash, _only(SDPBackend.FLASH_ATTENTION), pads_backward=True),
        Contestant("efficient", _efficient, _only(SDPBackend.EFFICIENT_ATTENTION)),
        Contestant("torch", _sdpa),
        Contestant("fa3", _fa3, pads_backward=True),
        Contestant("fa4", _fa4, pads_backward=True),
        Contestant("flex", _flex),
        Contestant("stored", _stored),
        Contestant("alias", _alias, is_ours=True),
        Contestant("sdpa", _our_sdpa, is_ours=True),
    )
}


def variant(text: str) -> Contestant:
    """oneflash under the environment of "NAME" or "NAME:VARIABLE=VALUE,VARIABLE=VALUE"."""
    name, _, settings = text.partition(":")
    pairs = [setting.partition("=") for setting in settings.split(",") if settings]
    if name in ("", *PEERS, BEST) or not all(key and equals for key, equals, _ in pairs):
        raise ValueError(
            f"--variant is {text!r}, but must be NAME or NAME:VARIABLE=VALUE[,VARIABLE=VALUE], "
            "with a name that no peer has"
        )
    environment = {key: value for key, _, value in pairs}
    path = environment.get("ONEFLASH_LIBRARY")
    build = OtherBuild(Path(path).resolve()) if path else oneflash

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        before = {key: os.environ[key] for key in environment if key in os.environ}
        os.environ.update(environment)
        try:
            yield
        finally:
            for key in environment:
                del os.environ[key]
            os.environ.update(before)

    return Contestant(name, functools.partial(_oneflash, build=build), context, is_ours=True)
