"""Checks a call as it is traced, and ties its two passes together for jax.grad."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from oneflash import _abi, _latent
from oneflash._arrays import Arrays
from oneflash._errors import wrong
from oneflash._fields import Options, gradients_for
from oneflash._jax.passes import Packed, Pass
from oneflash._jax.transforms import run_pass

SAVED_NAME = "oneflash_attention"  # of out and lse, for a policy of jax.checkpoint


def _run(options: Options, arrays: Arrays, wanted: Sequence[str]) -> Arrays:
    names = sorted(arrays, key=lambda name: name != "q")  # whose sharding counts first
    call, operands = Pass(options, tuple(names), tuple(wanted)), [arrays[name] for name in names]
    Packed(call, operands).check()
    return dict(zip(wanted, run_pass(call, operands)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(options: Options, wanted: tuple[str, ...], arrays: Arrays) -> Arrays:
    return _run(options, arrays, wanted)


def _forward(options: Options, wanted: tuple[str, ...], primals: Arrays) -> tuple[Arrays, Any]:
    arrays = {name: primal.value for name, primal in primals.items()}
    # As keys, since only the structure of what is saved stays known.
    perturbed = {name: None for name, primal in primals.items() if primal.perturbed}
    results = _run(options, arrays, list(dict.fromkeys((*wanted, "lse"))))
    saved = {name: checkpoint_name(results[name], SAVED_NAME) for name in ("out", "lse")}
    results.update(saved)
    return {name: results[name] for name in wanted}, ({**arrays, **saved}, perturbed)


def _backward(options: Options, _: Any, residuals: Any, cotangents: Arrays) -> tuple[Arrays]:
    saved, perturbed = residuals
    if "alibi_slopes" in perturbed:
        complaint = "gets no gradient: apply jax.lax.stop_gradient, or pass a learned bias as bias"
        raise wrong(ValueError, "alibi_slopes", complaint)
    options = options._replace(flags=options.flags | _abi.WHOLE_ROWS)
    arrays = dict(saved)
    for name in ("out", "lse"):
        if name in cotangents and not isinstance(cotangents[name], SymbolicZero):
            arrays["d" + name] = cotangents[name]
    if "dout" not in arrays:
        arrays["dout"] = jnp.zeros_like(saved["out"])
    if _latent.can_join(arrays):
        found = _run(*_latent.joined(jnp, options, arrays), gradients_for(perturbed))
        width = arrays["v"].shape[-1]
        dq, dk = found["dq"], found["dk"]
        found.update(dqv=dq[..., :width], dq=dq[..., width:], dk=dk[..., width:])
        found["dv"] += dk[..., :width]
    else:
        found = _run(options, arrays, gradients_for(perturbed))
    inputs = {name: x for name, x in saved.items() if name not in ("out", "lse")}
    return (
        {
            n: found["d" + n].astype(x.dtype) if "d" + n in found else None
            for n, x in inputs.items()
        },
    )


_attend.defvjp(_forward, _backward, symbolic_zeros=True)


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    kind: Any = jax.typeof(x)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)  # from JAX 0.10


def _varying_alike(arrays: Arrays) -> Arrays:
    """Inside shard_map. This is what sums the gradient of an array that the shards share."""
    every = frozenset().union(*map(_varying_axes, arrays.values()))
    lax: Any = jax.lax
    vary = functools.partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary
    missing = {name: tuple(sorted(every - _varying_axes(x))) for name, x in arrays.items()}
    return {name: vary(x, missing[name]) if missing[name] else x for name, x in arrays.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def attend(options: Options, wanted: tuple[str, ...], arrays: Arrays) -> Arrays:
    """`arrays` go by the library's names, but for rng_state, which is a key."""
    if "rng_state" in arrays:
        arrays = {**arrays, "rng_state": jax.random.bits(arrays["rng_state"], (4,), "uint32")}
    return _attend(options, wanted, _varying_alike(arrays))
