"""Runs under each platform's own Python, with NumPy alone, and prints what it found as JSON."""

import importlib.metadata
import json
import sys

import numpy

import oneflash
from oneflash import _abi, _arrays

STREAM = 0x1234_5678_9ABC  # too wide for a 32-bit long
random = numpy.random.default_rng(0)


def reference(q, k, v):
    """Causal, with grouped heads."""
    q, k, v = (x.astype("float64").swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    weights = numpy.tril(numpy.exp(scores), k.shape[2] - q.shape[2])
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


def inputs(dtype):
    shapes = [(2, 130, 4, 40), (2, 150, 2, 40), (2, 150, 2, 40)]
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def errors(dtype):
    q, k, v = inputs(dtype)
    packed = [x.reshape(-1, *x.shape[2:]) for x in (q, k, v)]
    offsets = [numpy.arange(3) * x.shape[1] for x in (q, k)]
    pages = [x.reshape(10, 30, 2, 40) for x in (k, v)]
    table, lengths = numpy.arange(10).reshape(2, 5), numpy.array([150, 150])
    results = [
        oneflash.attention(q, k, v, causal=True),
        oneflash.varlen_attention(*packed, *offsets, causal=True).reshape(q.shape),
        oneflash.cache_attention(q, *pages, lengths, block_table=table, causal=True),
    ]
    return float(abs(numpy.stack(results) - reference(q, k, v)).max())


def refusal(call):
    """The library's exception has to unwind, and come out as an error of Python's."""
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return None


def use_cpu():
    q, k, v = inputs("float32")
    return {
        "version": oneflash.__version__,
        "alias": importlib.metadata.version("flash-attn"),
        "errors": {dtype: errors(dtype) for dtype in ("float32", "float16")},
        "refusal": refusal(lambda: oneflash.attention(q, k[..., :8], v)),
    }


def use_gpu():
    _arrays.NumpyArrays.device = lambda self, array: (_abi.CUDA, 0, STREAM)
    outs, lses = numpy.zeros((2, 1, 8, 2, 64), "float16"), numpy.zeros((2, 1, 2, 8), "float32")
    qkv = numpy.zeros((3, 1, 512, 2, 64), "float16")
    refused = refusal(lambda: (oneflash.attention(*qkv), oneflash.merge(outs, lses)))
    return {"refusal": refused, "stream": STREAM}


if __name__ == "__main__":
    found = use_gpu() if sys.argv[1] == "gpu" else use_cpu()
    print(json.dumps({**_abi.describe(True), **found}))
