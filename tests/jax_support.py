"""Sets JAX up for the tests, and carries arrays to it from torch."""

import contextlib
import os

import numpy
import pytest
import torch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU's memory too
jax = pytest.importorskip("jax")
with contextlib.suppress(RuntimeError):  # too late, in a run without the tests that need them
    jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the tests' time


def to_jax(x):
    if not isinstance(x, torch.Tensor):
        return x
    values = x.detach().cpu()
    values = values.float() if x.is_floating_point() else values
    dtype = "int32" if x.dtype == torch.int64 else str(x.dtype).removeprefix("torch.")
    return jax.device_put(values.numpy().astype(dtype))


def to_torch(x, device="cpu"):
    values = torch.from_numpy(numpy.array(x).astype("float32"))
    return values.to(device, getattr(torch, x.dtype.name))


def normal(*shape, dtype="float32"):
    return jax.device_put(numpy.random.standard_normal(shape).astype(dtype))


def assert_close(found, expected, tolerance=4e-5):
    """Trees of arrays, to a share of each one's largest value: that of float32 gradients."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (numpy.asarray(x).astype("float64") for x in (ours, theirs))
        size = abs(theirs[numpy.isfinite(theirs)]).max(initial=0)
        numpy.testing.assert_allclose(ours, theirs, 0, tolerance * size, equal_nan=False)


def with_gradients(function):
    """Also gives the gradients of half the sum of its squared result."""

    def run(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(out)

    return run
