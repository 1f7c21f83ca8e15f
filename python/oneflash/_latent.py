"""Gives `qv` its derivatives: q.k + qv.v is the product of [qv, q] and [v, k]."""

from __future__ import annotations

from typing import Any

from oneflash import _abi
from oneflash._arrays import Arrays
from oneflash._fields import Options

_WIDEST = 1024
_FORWARD_ONLY = ("k_new", "block_table", "q_descale", "k_descale", "v_descale")


def can_join(arrays: Arrays) -> bool:
    """If not, the library says what is wrong with the call."""
    if "qv" not in arrays or any(name in arrays for name in _FORWARD_ONLY):
        return False
    q, k, v, qv = (arrays[name] for name in ("q", "k", "v", "qv"))
    return bool(
        min(q.ndim, k.ndim) >= 3
        and q.dtype == k.dtype == v.dtype == qv.dtype
        and (*q.shape[:-1], *v.shape[-1:]) == tuple(qv.shape)
        and (*v.shape[:-1], q.shape[-1]) == tuple(k.shape)
        and q.shape[-1] + v.shape[-1] <= _WIDEST
    )


def joined(module: Any, options: Options, arrays: Arrays) -> tuple[Options, Arrays]:
    """The same call without qv. `module` is torch or jax.numpy.

    V is then the first columns of K, which Hopper's kernels load once and differentiate once.
    """
    q = module.concatenate([arrays["qv"], arrays["q"]], -1)
    k = module.concatenate([arrays["v"], arrays["k"]], -1)
    others = {name: x for name, x in arrays.items() if name != "qv"}
    options = options._replace(flags=options.flags | _abi.SUM_OF_DK_DV)
    return options, {**others, "q": q, "k": k, "v": k[..., : arrays["v"].shape[-1]]}
