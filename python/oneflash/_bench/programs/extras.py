"""What other libraries lack, beside our own plain call: tangents, and masks made at every step."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import oneflash
from oneflash._bench.programs.program import Program
from oneflash._bench.timing import Job


def _tangents(device: torch.device, dim: int) -> dict[str, Job]:
    x = tuple(torch.randn(6, 4, 4096, 2048 // dim, dim, dtype=torch.bfloat16, device=device))
    return {
        "forward": Job(lambda: oneflash.attention(*x[:3])),
        "jvp": Job(lambda: torch.func.jvp(oneflash.attention, x[:3], x[3:])),
    }


def _chosen_blocks(device: torch.device) -> dict[str, Job]:
    tokens, heads = 32768, 16
    x = tuple(torch.randn(3, 1, tokens, heads, 128, dtype=torch.bfloat16, device=device))
    chosen = torch.rand(1, heads, tokens // 64, tokens // 64, device=device).topk(tokens // 640)[1]

    def sparse() -> object:
        mask = oneflash.BlockMask.from_blocks(chosen, tokens, tokens, block_size=64)
        return oneflash.attention(*x, mask=mask)

    return {"dense": Job(lambda: oneflash.attention(*x)), "sparse": Job(sparse)}


def programs(device: torch.device) -> Iterator[Program]:
    if device.type != "cuda":
        return
    program = functools.partial(Program, agree=False, is_gpu_bound=True)
    for dim in (64, 128):
        yield program(f"tangents, d{dim}", functools.partial(_tangents, device, dim))
    yield program("a tenth of the blocks of 64", functools.partial(_chosen_blocks, device))
