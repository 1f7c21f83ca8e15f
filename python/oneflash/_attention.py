"""The attention functions. docs/python.md describes every option."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from oneflash import _abi, _calls, _without_torch
from oneflash._arrays import Array, Arrays, is_torch, rank_of
from oneflash._block_mask import BlockMask
from oneflash._errors import ARGUMENT_ERRORS, reword
from oneflash._kinds import kind_of, plain_kind_of
from oneflash._options import LARGEST_INT64, LONGEST, Options, Window, integer, make_options
from oneflash._repeats import repeatable

# The callers' names for the library's arguments.
_NAMES = {
    "mask_tiles": "mask.tiles",
    "mask_bits": "mask.bits",
    "mask_query_lists": "mask.query_lists",
    "mask_key_lists": "mask.key_lists",
}
_CACHE_NAMES = {
    **_NAMES,
    "k": "k_cache",
    "v": "v_cache",
    "k_new": "k",
    "v_new": "v",
    "seqused_k": "cache_seqlens",
}


def gather(q: Array, k: Array, v: Array, **optional: Any) -> Arrays:
    """The arrays that were given, with a BlockMask as those that it holds."""
    arrays = {"q": q, "k": k, "v": v}
    for name, array in optional.items():
        if array is None:
            continue
        if name == "mask" and isinstance(array, BlockMask):
            if is_torch(q) and not is_torch(array.bits):
                raise TypeError(
                    "mask is a BlockMask of other arrays than torch's, but q is a torch tensor: "
                    "make it with like=q, or pass mask.to(q.device)"
                )
            arrays.update(array._arrays())
        elif name == "indices" and 2 <= rank_of(array) == rank_of(q) - 1:
            arrays[name] = array[..., None, :]  # one list for all key heads
        else:
            arrays[name] = array
    return arrays


def _mask_flags(mask: Array | BlockMask | None) -> int:
    return mask._hints if isinstance(mask, BlockMask) else 0


def _check_mask_lengths(mask: BlockMask, q: Array, k: Array | None, heads_first: bool) -> None:
    """The library sees only whole tiles, so it cannot tell lengths within one apart.

    Without `k` the call has a cache, which uses only the start of a mask.
    """
    if rank_of(q) != 4:
        return
    axis = 2 if heads_first else 1
    queries, keys = mask.shape[2:]
    if k is None and q.shape[axis] > queries:
        raise ValueError(f"mask was made for {queries} queries, but the call has {q.shape[axis]}")
    if k is not None and rank_of(k) == 4 and (q.shape[axis] != queries or k.shape[axis] != keys):
        raise ValueError(
            f"mask was made for {queries} queries and {keys} keys, but the call has "
            f"{q.shape[axis]} and {k.shape[axis]}"
        )


def max_scores_call(options: Options, arrays: Arrays) -> tuple[Options, Arrays]:
    """The pass that follows a forward one, and gives each row's largest score as its lse."""
    kept = {name: x for name, x in arrays.items() if name not in ("out", "rng_state", "sinks")}
    return options._replace(flags=options.flags | _abi.MAX_SCORES, dropout=0.0), kept


def attend(
    options: Options,
    arrays: Arrays,
    return_lse: bool,
    is_cache: bool = False,
    return_max_scores: bool = False,
) -> Any:
    try:
        if is_torch(arrays["q"]):
            import oneflash._torch.dispatch as dispatch

            arrays = dispatch.autocast(arrays, is_cache)
            attend_now, find_max_scores = dispatch.attend, dispatch.max_scores
        else:
            attend_now, find_max_scores = _without_torch.attend, _without_torch.max_scores
        results = attend_now(options, arrays, return_lse)
        if return_max_scores:
            largest = find_max_scores(*max_scores_call(options, arrays))
            return *results[: 2 if return_lse else 1], largest
    except ARGUMENT_ERRORS as error:
        reword(error, _CACHE_NAMES if is_cache else _NAMES)
        raise
    return tuple(results) if return_lse else results[0]


@repeatable
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    rng_state: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    chunk: int | None = None,
    top_left: bool = False,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    deterministic: bool = False,
    center_keys: bool = False,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    out: Array | None = None,
    indices: Array | None = None,
    return_max_scores: bool = False,
) -> Any:
    """Exact attention, softmax(scale * q @ k.T) @ v, over a batch of sequences.

    q is (batch, queries, heads, dim), k (batch, keys, key heads, dim) and v (batch, keys, key
    heads, value dim); layout="bhsd" swaps the middle axes. They are torch tensors, NumPy arrays or
    CuPy arrays with any strides, and the result is of the same kind.

    Query i sits at position p = i + keys - queries (p = i with `top_left`). `causal` hides keys
    after p, and window=(left, right) those outside p - left to p + right. A row that sees no key
    gives zeros.

    Returns out, shaped as q with v's last extent. With `return_lse` it returns (out, lse), where
    lse is float32 (batch, heads, queries): the log of each row's sum of exp(score).
    `return_max_scores` appends each row's largest score, shaped as lse. The result is written into
    `out` if that is given.

    With `indices`, (batch, queries, [key heads,] count), each query attends only to those keys.
    """
    options = make_options(
        causal=causal,
        window=window,
        scale=scale,
        layout=layout,
        softcap=softcap,
        dropout=dropout,
        chunk=chunk,
        top_left=top_left,
        deterministic=deterministic,
        center_keys=center_keys,
        num_splits=num_splits,
        flags=_mask_flags(mask),
    )
    arrays = gather(
        q,
        k,
        v,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        rng_state=rng_state,
        bias=bias,
        mask=mask,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out=out,
        indices=indices,
    )
    if isinstance(mask, BlockMask):
        _check_mask_lengths(mask, q, k, options.heads_first)
    return attend(options, arrays, return_lse, return_max_scores=return_max_scores)


@repeatable
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None = None,
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    return_lse: bool = False,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    rng_state: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    chunk: int | None = None,
    top_left: bool = False,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    deterministic: bool = False,
    center_keys: bool = False,
    block_table: Array | None = None,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    out: Array | None = None,
    indices: Array | None = None,
    return_max_scores: bool = False,
) -> Any:
    """`attention` over sequences of different lengths, packed end to end.

    q, k and v are (tokens, heads, dim). Sequence b has the rows from cu_seqlens[b] up to
    cu_seqlens[b + 1]; cu_seqlens_k defaults to cu_seqlens_q. Rows in no sequence give zeros. With
    `block_table`, k and v are pages as in `cache_attention`. lse is (heads, tokens).
    """
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q is None, but must be an array of batch + 1 offsets")
    options = make_options(
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        chunk=chunk,
        top_left=top_left,
        deterministic=deterministic,
        center_keys=center_keys,
        num_splits=num_splits,
        flags=_mask_flags(mask),
    )
    arrays = gather(
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        rng_state=rng_state,
        bias=bias,
        mask=mask,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        block_table=block_table,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out=out,
        indices=indices,
    )
    return attend(options, arrays, return_lse, return_max_scores=return_max_scores)


def cache_lengths(cache_seqlens: Any, q: Array, cu_seqlens_q: Array | None) -> Array | None:
    """One length for all becomes one for each sequence."""
    if cache_seqlens is None or rank_of(cache_seqlens):
        return cache_seqlens
    kind = kind_of("q", q)
    # Where these are malformed any batch will do, since the call goes on to refuse them.
    if cu_seqlens_q is None:
        batch = q.shape[0] if q.ndim else 0
    else:
        batch = max(cu_seqlens_q.shape[0] - 1, 0) if rank_of(cu_seqlens_q) else 0
    if is_torch(cache_seqlens) and is_torch(q) and cache_seqlens.device == q.device:
        return cache_seqlens.expand(batch)  # reading it would stall a GPU
    if isinstance(cache_seqlens, (list, tuple)):
        kind.refuse_kind("cache_seqlens", cache_seqlens)
    return kind.full(q, batch, integer("cache_seqlens", cache_seqlens, LARGEST_INT64))


@repeatable
def cache_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array | int | None,
    *,
    k: Array | None = None,
    v: Array | None = None,
    block_table: Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    seqused_q: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    rotary_seqlens: Array | None = None,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    chunk: int | None = None,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    out: Array | None = None,
    indices: Array | None = None,
    return_max_scores: bool = False,
) -> Any:
    """`attention` over a KV cache, for inference.

    The caches are (batch, rows, key heads, dim), or with `block_table` (pages, page rows, key
    heads, dim). `cache_seqlens` gives the rows filled so far; None means all. New `k` and `v` are
    written in place after those rows and attended to. `cache_seqlens` is not advanced.

    Lengths are never read on the host, so the call can be captured in a CUDA graph.
    """
    options = make_options(
        causal=causal,
        window=window,
        scale=scale,
        layout=layout,
        softcap=softcap,
        chunk=chunk,
        num_splits=num_splits,
        flags=(_abi.ROTARY_INTERLEAVED if rotary_interleaved else 0) | _mask_flags(mask),
    )
    arrays = gather(
        q,
        k_cache,
        v_cache,
        seqused_k=cache_lengths(cache_seqlens, q, cu_seqlens_q),
        k_new=k,
        v_new=v,
        block_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        seqused_q=seqused_q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        bias=bias,
        mask=mask,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out=out,
        indices=indices,
    )
    if isinstance(mask, BlockMask):
        _check_mask_lengths(mask, q, None, options.heads_first)
    return attend(options, arrays, return_lse, is_cache=True, return_max_scores=return_max_scores)


def dropout_mask(rng_state: Array, shape: Sequence[int], dropout: float) -> Array:
    """The probabilities that a call with this `rng_state` and `dropout` keeps.

    `shape` is (batch, heads, queries, keys). The result is a bool array beside `rng_state`.
    """
    extents = [integer("shape", each) for each in shape] if isinstance(shape, Iterable) else []
    if len(extents) != 4 or min(extents) < 0 or max(extents[2:]) > LONGEST:
        raise ValueError(
            f"shape is {shape!r}, but must be (batch, heads, queries, keys), with lengths from 0 "
            f"to {LONGEST}"
        )
    share = make_options(dropout=dropout).dropout
    if is_torch(rng_state):
        import oneflash._torch.dispatch as dispatch

        return dispatch.dropout_mask(rng_state, extents, share)
    kind = plain_kind_of("rng_state", rng_state)
    return _calls.dropout_mask(kind, kind.addressable("rng_state", rng_state), extents, share)
