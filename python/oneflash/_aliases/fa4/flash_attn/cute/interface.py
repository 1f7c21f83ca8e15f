"""The functions of flash-attn 4. A row that sees no key has lse -inf here.

Libraries inspect these signatures, so each is written out. What tunes upstream's kernels is not
needed: `max_seqlen_*`, `min_seqlen_k`, `pack_gqa`, `config`, and the tiles, stages and schedules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneflash._abi import UnsupportedError
from oneflash._arrays import require_torch
from oneflash._errors import ARGUMENT_ERRORS, reword
from oneflash._options import Window
from oneflash._torch import dropin, handover

from .block_sparsity import BlockSparseTensorsTorch, _as_mask

_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "block_table": "page_table",
    "sinks": "learnable_sink",
    "indices": "gather_kv_indices",
    **{f"{name}_descale": f"scales.{name}" for name in "qkv"},
}
_LATENT_WIDTH = 512


class TensorwiseScales(NamedTuple):
    """For FP8 inputs: float32 (batch, key heads), which multiply the stored values."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


class BlockScales(NamedTuple):
    """MXFP8, which oneflash refuses."""

    q: Tensor
    k: Tensor
    v: Tensor | None = None
    v_bf16: Tensor | None = None
    pv_normalizer: str = "rounded_p"


def _validate_head_dims(
    head_dim: int, head_dim_v: int, compute_capability: int, alignment: int
) -> None:
    """Callers ask with this whether a model can be served, and expect an AssertionError if not."""
    if not (1 <= head_dim <= 1024 and 1 <= head_dim_v <= 1024):
        raise AssertionError(
            f"the head dims are {head_dim, head_dim_v}, but must be from 1 to 1024"
        )


def _refuse_what_is_upstreams_alone(named: dict[str, Any]) -> None:
    for name in ("score_mod", "score_mod_bwd", "mask_mod"):
        if named.get(name) is not None:
            raise UnsupportedError(
                f"{name} is a CuTe-DSL program, which oneflash cannot run: give oneflash.attention "
                "a mask or a bias"
            )
    scales = named.get("scales")
    if isinstance(scales, BlockScales):
        raise UnsupportedError("scales is a BlockScales: dequantise MXFP8 inputs first")
    if not (scales is None or isinstance(scales, TensorwiseScales)):
        raise TypeError(f"scales is {type(scales)}, but must be a TensorwiseScales or None")


def _describe(named: dict[str, Any], window: Window, why: str | None = None) -> dropin.Call:
    """`named` holds the arguments of any function below."""
    _refuse_what_is_upstreams_alone(named)
    q, k, v, qv = named["q"], named["k"], named["v"], named.get("qv")
    scales = named.get("scales") or TensorwiseScales()
    if q is None and qv is not None:  # only the latent part of the scores
        q, k, qv, scales = qv, v, None, scales._replace(k=scales.v)
    require_torch(q=q, k=k, v=v)
    tensors: dict[str, Any] = {
        name: named.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
    }
    if (indices := named.get("gather_kv_indices")) is not None:
        require_torch(gather_kv_indices=indices)
        tensors["indices"] = indices[..., None, :] if indices.ndim == q.ndim - 1 else indices
    if (lists := named.get("block_sparse_tensors")) is not None:
        if named.get("page_table") is not None or (
            why and any(x is not None for x in tensors.values())
        ):
            raise UnsupportedError(
                "oneflash takes block_sparse_tensors only beside dense q, k and v"
            )
        tensors.update(_as_mask(lists, q, k, "dout" in named, why is None))
    return dropin.describe_call(
        q,
        k,
        v,
        named["softmax_scale"],
        named["causal"],
        window,
        named["softcap"],
        empty_lse_positive=False,
        num_splits=named.get("num_splits", 0),
        deterministic=named.get("deterministic", False),
        qv=qv,
        sinks=named["learnable_sink"],
        block_table=named.get("page_table"),
        q_descale=scales.q,
        k_descale=scales.k,
        v_descale=scales.v,
        **tensors,
    )


def _wants_lse(named: dict[str, Any]) -> bool:
    inputs = (named[name] for name in ("q", "k", "v", "qv", "learnable_sink"))
    return bool(named["return_lse"]) or any(
        isinstance(x, Tensor) and x.requires_grad for x in inputs
    )


def _attend(**named: Any) -> tuple[Tensor, Tensor | None]:
    v = named["v"]
    if named["k"] is v and isinstance(v, Tensor) and v.shape[-1:] == (_LATENT_WIDTH,):
        named.update(q=None, qv=named["q"] if named["qv"] is None else named["qv"])
    why, want_lse = handover.reason(v), _wants_lse(named)
    try:
        found = dropin.attend(_describe(named, named["window_size"], why), want_lse, why)
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise
    if not want_lse:
        return found, None
    out, lse = found
    lse = lse if named["return_lse"] else lse.detach()
    return out, lse if named["qv"] is None else lse.mT.contiguous()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: BlockSparseTensorsTorch | None = None,
    block_sparse_tensors_bwd: BlockSparseTensorsTorch | None = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | BlockScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """oneflash.attention. lse is None unless it is asked for, or an input requires a gradient.

    With `qv`, or one tensor of width 512 as both k and v, lse has its heads last.
    """
    return _attend(
        q=q,
        k=k,
        v=v,
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        softcap=softcap,
        num_splits=num_splits,
        deterministic=deterministic,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        return_lse=return_lse,
        scales=scales,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: BlockSparseTensorsTorch | None = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    return_lse: bool = False,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
    config: Any = None,
    scales: TensorwiseScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As flash_attn_func. A side without offsets is dense, and keys may be paged."""
    return _attend(
        q=q,
        k=k,
        v=v,
        qv=qv,
        gather_kv_indices=gather_kv_indices,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        learnable_sink=learnable_sink,
        softcap=softcap,
        num_splits=num_splits,
        deterministic=deterministic,
        score_mod=score_mod,
        score_mod_bwd=score_mod_bwd,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        return_lse=return_lse,
        scales=scales,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        page_table=page_table,
    )


@torch.no_grad()
def _flash_attn_fwd(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    tile_mn: Sequence[int] | None = None,
    mma_pv_is_rs: bool | None = None,
    intra_wg_overlap: bool | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    _arch: int | None = None,
    score_mod: Any = None,
    mask_mod: Any = None,
    block_sparse_tensors: BlockSparseTensorsTorch | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    scales: TensorwiseScales | BlockScales | None = None,
    gather_kv_indices: Tensor | None = None,
    scheduler_metadata: Any = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    *,
    config: Any = None,
) -> tuple[Tensor, Tensor | None, None, None, None]:
    named = dict(locals())
    out, found = dropin.forward(_describe(named, (window_size_left, window_size_right)), out)
    found = found if qv is None else found.mT.contiguous()
    if lse is not None and lse.shape != found.shape:
        raise ValueError(f"lse has shape {tuple(lse.shape)}, but must be {tuple(found.shape)}")
    if lse is not None:
        return out, lse.copy_(found), None, None, None
    return out, found if _wants_lse(named) else None, None, None, None


@torch.no_grad()
def _flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    m_block_size: int = 64,
    n_block_size: int = 128,
    num_threads: int = 256,
    pack_gqa: bool = False,
    num_stages_Q: int = 2,
    num_stages_dO: int = 2,
    SdP_swapAB: bool = False,
    dKV_swapAB: bool = False,
    dQ_swapAB: bool = False,
    AtomLayoutMSdP: int = 2,
    AtomLayoutNdKV: int = 2,
    AtomLayoutMdQ: int = 2,
    V_in_regs: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    deterministic: bool = False,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    score_mod: Any = None,
    score_mod_bwd: Any = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
    aux_scalars: Any = None,
    block_sparse_tensors: BlockSparseTensorsTorch | None = None,
    dlse: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    *,
    config: Any = None,
) -> tuple[Tensor, ...]:
    """Returns dq, dk and dv, and then the gradient of any sinks."""
    options, arrays = _describe(dict(locals()), (window_size_left, window_size_right))
    if dlse is not None:
        arrays["dlse"] = dlse
    if learnable_sink is None:
        return dropin.backward((options, arrays), dout, out, lse, (dq, dk, dv))[:3]
    *gradients, dsinks = dropin.backward((options, arrays), dout, out, lse, (dq, dk, dv), "dsinks")
    return *gradients, dsinks.to(learnable_sink.dtype)


def _rows_in_use(
    shape: Sequence[int], cu_seqlens: Tensor | None, seqused: Tensor | None
) -> Tensor | None:
    if cu_seqlens is None:
        return (
            None
            if seqused is None
            else torch.arange(shape[1], device=seqused.device) < seqused[:, None]
        )
    rows = torch.arange(shape[0], device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), rows, right=True)
    place = rows - cu_seqlens[sequence]
    return (place >= 0) & (place < (cu_seqlens.diff() if seqused is None else seqused)[sequence])


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """oneflash.merge, with each lse as (..., rows, heads). Unused rows of `out` stay."""
    result, lse = dropin.combine(out_partial, lse_partial, out, out_dtype)
    if out is not None:
        used = _rows_in_use(result.shape, cu_seqlens, seqused)
        result = out.copy_(result if used is None else result.where(used[..., None, None], out))
    return result, lse if return_lse else None


def get_scheduler_metadata(
    max_seqlen_q: int,
    max_seqlen_k: int,
    nheads: int,
    nheads_kv: int,
    headdim: int,
    num_splits: int,
    headdim_v: int | None = None,
    pack_gqa: int | None = None,
    causal: bool = False,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqlen_k_new: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqlen_k_per_split: int | None = None,
    _arch: int | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """oneflash schedules inside each call, so there is nothing to work out ahead of it."""
