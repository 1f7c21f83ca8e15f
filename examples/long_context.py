"""One causal sequence split among ranks: torchrun --nproc-per-node 2 examples/long_context.py

It uses NCCL if there is a GPU for every rank, and otherwise gloo on the CPU.
"""

from __future__ import annotations

import os
import sys
import time

import torch
import torch.distributed as dist

import oneflash
from oneflash import distributed


def main() -> int:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ranks = dist.get_world_size()
    device, dtype, rows = ("cuda", torch.float16, 16384) if on_gpus else ("cpu", torch.float32, 512)

    # Every rank makes the whole sequence only so that the result can be checked.
    torch.manual_seed(0)
    whole = [torch.randn(1, ranks * rows, 4 * ranks, 64).to(device, dtype) for _ in "qkv"]
    expected = distributed.shard(oneflash.attention(*whole, causal=True), order="zigzag")
    q, k, v = (distributed.shard(x, order="zigzag").requires_grad_() for x in whole)

    largest_error = 0.0
    for strategy in ("ring", "heads"):
        began = time.perf_counter()
        out = distributed.attention(q, k, v, causal=True, order="zigzag", strategy=strategy)
        out.square().sum().backward()
        error = float((out.detach() - expected).abs().max())
        largest_error = max(error, largest_error)
        if dist.get_rank() == 0:
            print(
                f"{strategy}: {ranks} ranks x {rows} tokens, both passes in "
                f"{time.perf_counter() - began:.2f} s, {error:.1e} from one full call"
            )
    dist.destroy_process_group()
    return 0 if largest_error < 4e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
