"""A pass under vmap and sharding.

vmap only adds a leading axis, so that it can be sharded like the batch. Each device then folds its
share of those axes into one call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from oneflash._abi import UnsupportedError
from oneflash._axes import HEADS, axes_of, separable
from oneflash._jax.passes import Pass
from oneflash._jax.primitive import primitive

MeshAxes = tuple[str, ...]


class _Factors:
    """Names the axes that may be sharded: "m0", ... for the mapped ones, then "b", "h" and "g"."""

    def __init__(self, call: Pass, operands: Sequence[Any]) -> None:
        self.call, self.letters = call, "".join(separable(call.names))
        named = dict(zip(call.names, operands))
        keys = named["k"].shape[call.mapped :]
        self.key_heads = keys[axes_of("k", len(keys), call.options.heads_first).index("g")]
        self.operands = [self._of(name, x.shape) for name, x in named.items()]
        self.results = [self._of(n, x.shape) for n, x in zip(call.wanted, call.results(operands))]

    def _of(self, name: str, shape: Sequence[int]) -> list[str | None]:
        call = self.call
        axes = axes_of(name, len(shape) - call.mapped, call.options.heads_first).lower()
        names: list[str | None] = [f"m{axis}" for axis in range(call.mapped)]
        names += [letter if letter in self.letters else None for letter in axes]
        return [each if extent > 1 else None for each, extent in zip(names, shape)]

    def rule(self) -> str:
        """For XLA to propagate shardings by.

        It keeps "h" and "g" apart, or XLA would give key heads a part of a mesh axis, which JAX
        cannot express.
        """
        texts = [
            " ".join(factor or f"own{index}_{axis}" for axis, factor in enumerate(factors))
            for index, factors in enumerate(self.operands + self.results)
        ]
        count = len(self.operands)
        return f"{', '.join(texts[:count])} -> {', '.join(texts[count:])}"

    def split(self, mesh: Any, operands: Sequence[Any]) -> dict[str, MeshAxes]:
        """The mesh axes of each factor, from the first operand that has it evenly sharded."""
        found: dict[str, MeshAxes] = {}
        for factors, x in zip(self.operands, operands):
            for factor, extent, entry in zip(factors, x.shape, getattr(x.sharding, "spec", ())):
                if not (factor and entry) or factor in found:
                    continue
                axes = entry if isinstance(entry, tuple) else (entry,)
                if factor in HEADS and self.key_heads > 1:
                    extent = self.key_heads
                is_free = not any(axis in taken for taken in found.values() for axis in axes)
                if is_free and extent % math.prod(mesh.shape[axis] for axis in axes) == 0:
                    found.update(dict.fromkeys(HEADS if factor in HEADS else [factor], axes))
        return found


def _partition(call: Pass, mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
    factors = _Factors(call, operands)
    split = factors.split(mesh, operands)

    def shardings(tensors: list[list[str | None]]) -> tuple[NamedSharding, ...]:
        specs = (PartitionSpec(*(split.get(factor or "") for factor in each)) for each in tensors)
        return tuple(NamedSharding(mesh, spec) for spec in specs)

    def run_shard(*shards: jax.Array) -> tuple[jax.Array, ...]:
        results = primitive.bind(*shards, call=call)
        for index, name in enumerate(call.wanted):
            own = {
                axis for factor in factors.results[index] for axis in split.get(factor or "", ())
            }
            # Each shard has a part of the gradient of what they share.
            others = sorted({axis for axes in split.values() for axis in axes} - own)
            if others and name not in call.names:
                results[index] = jax.lax.psum(results[index], tuple(others))
        return tuple(results)

    return mesh, run_shard, shardings(factors.results), shardings(factors.operands)


def _sharded(call: Pass, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    def run(*operands: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(primitive.bind(*operands, call=call))

    is_in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
    if is_in_shard_map or not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        return run(*operands)
    partitioned = custom_partitioning(run)
    rule = _Factors(call, operands).rule()
    partitioned.def_partition(functools.partial(_partition, call), sharding_rule=rule)
    results: Sequence[jax.Array] = partitioned(*operands)
    return results


def _mappable(call: Pass, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    run = jax.custom_batching.custom_vmap(lambda *operands: tuple(_sharded(call, operands)))

    @run.def_vmap
    def run_mapped(_: int, are_mapped: Sequence[bool], *operands: jax.Array) -> Any:
        widened = [x if is_mapped else x[None] for x, is_mapped in zip(operands, are_mapped)]
        results = _mappable(call._replace(mapped=call.mapped + 1), widened)
        return results, (True,) * len(results)

    results: Sequence[jax.Array] = run(*operands)
    return results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run_pass(call: Pass, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return _mappable(call, operands)


@run_pass.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "oneflash.jax has no second or forward-mode derivatives: apply jax.lax.stop_gradient to "
        "the gradients that came through it"
    )
