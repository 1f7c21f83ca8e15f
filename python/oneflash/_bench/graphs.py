"""Replays calls from a CUDA graph, so that host time does not count."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from oneflash._bench.sample import WrongResult, agree

Call = Callable[[], Sequence[Tensor]]


@contextlib.contextmanager
def one_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured, and autograd stays on the stream of its forward."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def replayed(
    calls: Sequence[Call],
    device: torch.device,
    between: Tensor | None,
    expected: Sequence[Tensor] | None,
) -> Callable[[], object]:
    """Makes all the calls, each after a small kernel that writes to `between`.

    The last must give what is `expected`, on a second replay too. Needs `one_stream`.
    """

    def run_all() -> Sequence[Tensor]:
        results: Sequence[Tensor] = ()
        for call in calls:
            if between is not None:
                between.add_(1)
            results = ()  # frees them for the next call
            results = call()
        return results

    if device.type != "cuda":
        return run_all
    # torch.cuda.graph would also empty the allocator's cache, which is slow to fill again.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        results = [x.detach() for x in run_all()]
    finally:
        graph.capture_end()
    graph.replay()
    if expected is not None:
        for result in results:
            result.fill_(math.nan)
        graph.replay()
        if not agree(results, expected):
            raise WrongResult("wrong result: a CUDA graph's replay differs from the call")

    def replay(kept: object = run_all) -> None:  # a graph holds only the addresses of its inputs
        graph.replay()

    return replay
