"""A pass on one device, as a primitive that lowers to a call of the library's XLA handler."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from oneflash import _abi
from oneflash._arrays import Arrays
from oneflash._axes import Fold, source_of
from oneflash._fields import ATTENTION
from oneflash._jax.passes import Packed, Pass

_TARGET = "oneflash_attention"

primitive = Primitive(_TARGET)
primitive.multiple_results = True


def _spec(operand: Any) -> tuple[Any, ...]:
    return (*operand.sharding.spec, *[None] * operand.ndim)[: operand.ndim]


@primitive.def_abstract_eval
def _types(*operands: Any, call: Pass) -> list[Any]:
    """On a mesh with explicit axes, each result is sharded like the operand that it resembles."""
    named = dict(zip(call.names, operands))
    leading = [
        next(filter(None, (_spec(x)[axis] for x in operands)), None) for axis in range(call.mapped)
    ]
    meshes = [x.sharding.mesh for x in operands if not x.sharding.mesh.empty]
    types = []
    for name, result in zip(call.wanted, call.results(operands)):
        source = named[source_of(name)]
        spec = _spec(source)[call.mapped :]
        if name == "out":
            spec = (*spec[:-1], None)
        elif name == "lse":
            spec = spec[:-1] if call.options.heads_first else (*spec[:-3], spec[-2], spec[-3])
        mesh = next(iter(meshes), source.sharding.mesh)
        sharding = NamedSharding(mesh, PartitionSpec(*leading, *spec))
        types.append(
            source.update(
                shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
            )
        )
    return types


@functools.partial(jax.jit, static_argnums=0)
def _compiled(call: Pass, *operands: jax.Array) -> Any:
    return primitive.bind(*operands, call=call)


@primitive.def_impl
def _run_eagerly(*operands: jax.Array, call: Pass) -> Any:
    with jax.disable_jit(False):
        return _compiled(call, *operands)


def _one_of_each_gpu() -> list[int]:
    gpus = {each.device_kind: each for each in jax.local_devices(backend="cuda")}
    return [each.local_hardware_id for each in gpus.values()]


def _call_handler(device_type: int, call: Pass, arrays: Arrays) -> Sequence[jax.Array]:
    operands = list(arrays.values())
    packed = Packed(call._replace(mapped=0), operands)
    results, places = list(packed.results), list(packed.places)
    indices = _one_of_each_gpu() if device_type == _abi.CUDA else [0]
    if size := packed.reserve_workspace(device_type, indices):
        results.append(jax.ShapeDtypeStruct((size,), "uint8"))
        places.append(ATTENTION.offsets["workspace"])
    in_place = {call.names.index(x): i for i, x in enumerate(call.wanted) if x in call.names}
    found = jax.ffi.ffi_call(_TARGET, results, input_output_aliases=in_place)(
        *operands,
        call=numpy.frombuffer(packed.on((device_type, 0, 0)), "uint8"),
        places=numpy.array(places, "int32"),
    )
    return found[: len(call.wanted)]


def _run(device_type: int, call: Pass, *operands: jax.Array) -> Sequence[jax.Array]:
    run_one = functools.partial(_call_handler, device_type, call)
    leading = call.mapped_shape(operands)
    count, shapes = math.prod(leading), call.results(operands)
    if count == 0:
        return [jnp.zeros(each.shape, each.dtype) for each in shapes]

    def with_one_mapped_axis(x: jax.Array) -> jax.Array:
        own = x.shape[call.mapped :]
        if math.prod(x.shape[: call.mapped]) == 1:
            return x.reshape(1, *own)
        return jnp.broadcast_to(x, (*leading, *own)).reshape(count, *own)

    if not call.mapped:
        return run_one(dict(zip(call.names, operands)))
    arrays = dict(zip(call.names, map(with_one_mapped_axis, operands)))
    if fold := Fold(jnp, count, call.options.heads_first, arrays, call.wanted):
        results = fold.run(run_one)
    else:
        results = jax.lax.map(
            lambda index: run_one({name: x[index % len(x)] for name, x in arrays.items()}),
            jnp.arange(count),
        )
    return [x.reshape(each.shape) for x, each in zip(results, shapes)]


def _lower(device_type: int, context: Any, *operands: Any, call: Pass) -> Any:
    # Sharding has been dealt with by now, and would only get in the way of reshaping.
    plain = [jax.core.ShapedArray(each.shape, each.dtype) for each in context.avals_in]
    lower = mlir.lower_fun(functools.partial(_run, device_type, call), multiple_results=True)
    return lower(context.replace(avals_in=plain), *operands)


def _refuse_platform(context: Any, *_: Any, call: Pass) -> NoReturn:
    platforms = " and ".join(context.module_context.platforms)
    raise _abi.UnsupportedError(
        f"the program is for {platforms}; oneflash runs on CPUs and NVIDIA GPUs"
    )


mlir.register_lowering(primitive, _refuse_platform)
for _device_type, _platform in ((_abi.CPU, "cpu"), (_abi.CUDA, "CUDA")):
    _handler = jax.ffi.pycapsule(_abi.library.oneflash_xla_handler)
    jax.ffi.register_ffi_target(_TARGET, _handler, _platform)
    mlir.register_lowering(primitive, functools.partial(_lower, _device_type), _platform.lower())
