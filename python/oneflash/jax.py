"""oneflash's attention for JAX, on CPUs and NVIDIA GPUs. See docs/jax.md."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from oneflash import _abi, _attention
from oneflash._arrays import Array, Arrays, rank_of, type_name
from oneflash._block_mask import BlockMask
from oneflash._errors import ARGUMENT_ERRORS, reword, wrong
from oneflash._fields import ATTENTION, TENSOR
from oneflash._masks.tiles import Tiles
from oneflash._options import Window, integer, make_options

if jax.__version_info__ < (0, 7):
    raise ImportError(f"jax is {jax.__version__}, but oneflash.jax needs 0.7 or later: upgrade it")

from oneflash._jax.derivative import attend

__all__ = ["attention", "cache_attention", "dot_product_attention", "varlen_attention"]

# The callers' names for the library's arguments.
_NAMES = {**_attention._NAMES, "rng_state": "dropout_key"}
_JAX_NN_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "seqused_q": "query_seq_lengths",
    "seqused_k": "key_value_seq_lengths",
}


jax.tree_util.register_pytree_node(
    BlockMask,
    lambda mask: ((mask._arrays(),), (mask.shape, mask._hints)),
    lambda static, arrays: BlockMask._with_shape(Tiles(arrays[0], static[1]), static[0]),
)


def _require_array(name: str, value: object) -> None:
    if not isinstance(value, (jax.Array, numpy.ndarray)):
        raise wrong(TypeError, name, f"is {type_name(value)}, but must be a JAX or NumPy array")


def _require_one_key(key: Any) -> None:
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    is_raw = getattr(key, "dtype", None) == "uint32"
    if not ((is_typed and key.ndim == 0) or (is_raw and key.ndim == 1)):
        found = f"{key.dtype}{list(key.shape)}" if hasattr(key, "dtype") else type_name(key)
        raise TypeError(f"dropout_key is {found}, but dropout needs one key of jax.random")


def _call(names: Mapping[str, str], arguments: dict[str, Any], flags: int = 0) -> Any:
    """Takes a function's `arguments`. Those in `names` have another name in the library."""
    ours = {theirs: name for name, theirs in names.items()}
    arguments = {ours.get(name, name): value for name, value in arguments.items()}
    wanted: tuple[str, ...] = ("out", "lse") if arguments.pop("return_lse") else ("out",)
    wants_max = arguments.pop("return_max_scores", False)
    tensors = [
        n for n, field in ATTENTION.fields.items() if field.code == TENSOR and n in arguments
    ]
    given = {name: arguments.pop(name) for name in tensors}
    mask, key = given["mask"], given.pop("rng_state", None)
    try:
        options = make_options(flags=flags | _attention._mask_flags(mask), **arguments)
        arrays: Arrays = _attention.gather(**given)
        for name, array in arrays.items():
            _require_array(name, array)
        if isinstance(mask, BlockMask):
            k = None if "k_new" in given else given["k"]
            _attention._check_mask_lengths(mask, given["q"], k, options.heads_first)
        if options.dropout:
            _require_one_key(key)
            arrays["rng_state"] = key
        caches = ("k", "v") if "k_new" in arrays else ()
        results = attend(options, wanted + caches, arrays)
        if wants_max:
            arrays.update({name: results[name] for name in caches})
            options, arrays = _attention.max_scores_call(options, arrays)
            results["max_scores"] = attend(options, ("lse",), jax.lax.stop_gradient(arrays))["lse"]
            wanted += ("max_scores",)
        wanted += caches
    except ARGUMENT_ERRORS as error:
        reword(error, names)
        raise
    return tuple(results[name] for name in wanted) if len(wanted) > 1 else results["out"]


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
    dropout_key: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    chunk: int | None = None,
    top_left: bool = False,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    deterministic: bool = False,
    center_keys: bool = False,
    indices: Array | None = None,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    return_max_scores: bool = False,
) -> Any:
    """oneflash.attention on JAX's arrays. Dropout draws its mask from `dropout_key`."""
    return _call(_NAMES, locals())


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
    dropout_key: Array | None = None,
    bias: Array | None = None,
    mask: Array | BlockMask | None = None,
    chunk: int | None = None,
    top_left: bool = False,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    deterministic: bool = False,
    center_keys: bool = False,
    block_table: Array | None = None,
    indices: Array | None = None,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    return_max_scores: bool = False,
) -> Any:
    """oneflash.varlen_attention on JAX's arrays. Dropout draws its mask from `dropout_key`."""
    _require_array("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is None:
        cu_seqlens_k = cu_seqlens_q
    return _call(_NAMES, locals())


def _cache_lengths(lengths: Any, q: Array, cu_seqlens_q: Array | None) -> Array | None:
    """One length for all becomes one for each sequence."""
    if lengths is None or rank_of(lengths) or isinstance(lengths, (list, tuple)):
        return lengths
    # Where these are malformed any batch will do, since the call goes on to refuse them.
    rows = getattr(q if cu_seqlens_q is None else cu_seqlens_q, "shape", ())[:1]
    batch = max(sum(rows) - (cu_seqlens_q is not None), 0)
    is_array = isinstance(lengths, jax.Array)
    return jnp.full(batch, lengths if is_array else integer("cache_seqlens", lengths))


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
    indices: Array | None = None,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    return_max_scores: bool = False,
) -> Any:
    """oneflash.cache_attention on JAX's arrays.

    With new `k` and `v` it also returns the updated caches: (out, k_cache, v_cache), with any lse
    and max scores after out. The update is in place if jit is given the caches as donated
    arguments.
    """
    cache_seqlens = _cache_lengths(cache_seqlens, q, cu_seqlens_q)
    arguments = dict(locals())
    flags = _abi.ROTARY_INTERLEAVED if arguments.pop("rotary_interleaved") else 0
    return _call(_attention._CACHE_NAMES, arguments, flags)


def _window_of(size: Any) -> Window:
    if size is None:
        return None
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    window = [integer("local_window_size", side) for side in sides]
    if len(window) != 2 or min(window) < 0:
        raise ValueError(f"local_window_size is {size}, but must be one or two sizes from 0")
    return window


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """jax.nn.dot_product_attention on oneflash's kernels, whichever `implementation` is named.

    A query that sees no key gives zeros, where JAX's gives the mean of the values.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}, but must be None, xla or cudnn")
    query, key, value = map(jnp.asarray, (query, key, value))
    if isinstance(scale, jax.core.Tracer):
        query, scale = (query * scale).astype(query.dtype), 1.0
    if bias is not None:
        bias = jnp.asarray(bias)
        if bias.dtype not in ("float16", "bfloat16"):
            bias = bias.astype("float32")
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (query, key, value))

    def used(lengths: Any, x: jax.Array) -> jax.Array | None:
        return None if lengths is None else jnp.asarray(lengths).clip(0, x.shape[1])

    arguments = {
        "query": q,
        "key": k,
        "value": v,
        "bias": bias,
        "mask": mask if mask is None or isinstance(mask, BlockMask) else jnp.asarray(mask),
        "scale": scale,
        "causal": is_causal,
        "top_left": True,
        "query_seq_lengths": used(query_seq_lengths, q),
        "key_value_seq_lengths": used(key_value_seq_lengths, k),
        "window": _window_of(local_window_size),
        "return_lse": True,
    }
    out, lse = _call(_JAX_NN_NAMES, arguments)
    out = out.reshape(*query.shape[:-1], out.shape[-1])
    if not return_residual:
        return out
    residual = lse.swapaxes(1, 2).reshape(query.shape[:-1]).astype(key.dtype)
    return out, jax.lax.stop_gradient(residual)
