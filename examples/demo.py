"""One checked and timed causal attention call, on a GPU if one can be used, else on the CPU."""

from __future__ import annotations

import importlib.util
import sys
import time
from typing import Any

import numpy

import oneflash

HEADS, DIM = 16, 128


def has_usable_gpu() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    if not torch.cuda.is_available():
        return False
    try:
        oneflash.attention(*torch.zeros(3, 1, 1, 1, DIM, dtype=torch.float16).cuda())
    except oneflash.UnsupportedError as error:
        print(f"The GPU is not used: {error}")
        return False
    return True


def main() -> int:
    if on_gpu := has_usable_gpu():
        import torch
    batch, tokens, dtype = (4, 8192, "float16") if on_gpu else (1, 2048, "float32")
    shape = (3, batch, tokens, HEADS, DIM)
    inputs = numpy.random.default_rng(0).standard_normal(shape, "float32").astype(dtype)
    q, k, v = torch.from_numpy(inputs).cuda() if on_gpu else inputs

    def attend(repeats: int) -> Any:
        for _ in range(repeats):
            out = oneflash.attention(q, k, v, causal=True)
        first_head = out[0, :, 0]
        return first_head.cpu().numpy() if on_gpu else first_head

    # The textbook formula for one head, in float64.
    q0, k0, v0 = inputs[:, 0, :, 0].astype("float64")
    weights = numpy.tril(numpy.exp(q0 @ k0.T / DIM**0.5))
    error = abs(attend(1) - weights @ v0 / weights.sum(-1, keepdims=True)).max()
    is_right = error < (4e-3 if on_gpu else 1e-5)

    repeats = 20 if on_gpu else 3
    began = time.perf_counter()
    attend(repeats)
    seconds = (time.perf_counter() - began) / repeats
    flops = 4 * DIM * batch * HEADS * tokens * (tokens + 1) / 2
    speed = (
        f"{flops / seconds / 1e12:.1f} TFLOP/s"
        if on_gpu
        else f"{flops / seconds / 1e9:.0f} GFLOP/s"
    )
    matrix_bytes = batch * HEADS * tokens**2 * inputs.itemsize

    device = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"oneflash {oneflash.__version__} on {device}")
    print(f"causal attention, {dtype}: batch {batch}, {tokens} tokens, {HEADS} heads of {DIM}")
    print(f"largest error against float64: {error:.1e} ({'ok' if is_right else 'WRONG'})")
    print(f"{seconds * 1e3:.2f} ms a call, {speed}")
    print(f"never stored: a score matrix of {matrix_bytes / 1e6:,.0f} MB")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
