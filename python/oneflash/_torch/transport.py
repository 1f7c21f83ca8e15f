"""Moves tensors between the ranks of a torch.distributed group."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_DESCRIPTION_BYTES = 1024


class Transport:
    def __init__(self, group: Any, device: torch.device) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("call torch.distributed.init_process_group first")
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.rank < 0:
            raise ValueError(f"group does not include this rank, {dist.get_rank()}")
        # gloo cannot send a GPU's memory, so there tensors go by way of the host.
        backend = str(dist.get_backend(self.group))
        self.wire_device = torch.device("cpu") if backend == "gloo" else device

    def _outgoing(self, x: Tensor) -> Tensor:
        return x.detach().contiguous().to(self.wire_device).view(-1).view(torch.uint8)

    @staticmethod
    def _arrived(wire: Tensor, like: Tensor) -> Tensor:
        return wire.view(like.dtype).view(like.shape).to(like.device)

    def start_shift(self, x: Tensor, tag: int) -> Callable[[], Tensor]:
        """Sends x to the next rank. The result waits for the previous rank's, and returns it."""
        if self.size == 1:
            return lambda: x
        sent = self._outgoing(x)
        received = torch.empty_like(sent)
        after, before = (
            dist.get_global_rank(self.group, (self.rank + step) % self.size) for step in (1, -1)
        )
        transfers = [
            dist.P2POp(dist.isend, sent, after, self.group, tag),
            dist.P2POp(dist.irecv, received, before, self.group, tag),
        ]
        requests = dist.batch_isend_irecv(transfers)

        def finish() -> Tensor:
            for request in requests:
                request.wait()
            transfers.clear()  # until now it kept the buffers alive
            return self._arrived(received, x)

        return finish

    def all_to_all(self, x: Tensor) -> Tensor:
        """x[i] goes to rank i, and the result's [i] comes from it."""
        sent = self._outgoing(x)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return self._arrived(received, x)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        sent = self._outgoing(x)
        received = [torch.empty_like(sent) for _ in range(self.size)]
        dist.all_gather(received, sent, group=self.group)
        return [self._arrived(wire, x) for wire in received]

    def require_agreement(self, facts: dict[str, object]) -> None:
        """Raises on every rank unless all state the same facts."""
        text = json.dumps({name: str(value)[:64] for name, value in facts.items()}).encode()
        padded = bytearray(text.ljust(_DESCRIPTION_BYTES))
        gathered = self.all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        first, *others = (json.loads(each.numpy().tobytes()) for each in gathered)
        for rank, other in enumerate(others, 1):
            for name, value in first.items():
                if other.get(name) != value:
                    raise ValueError(
                        f"{name} is {value} on rank 0 but {other.get(name)} on rank {rank}; it "
                        "must be the same on all"
                    )
