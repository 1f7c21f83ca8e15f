"""vmap over our operators: the mapped calls become one, or where they cannot, a loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _functorch

from oneflash._arrays import Arrays
from oneflash._axes import Fold
from oneflash._fields import Options

Run = Callable[[Arrays], Sequence[Tensor]]

_LEVELS = 64  # torch's limit on nested vmaps


def _run_mapped(options: Options, arrays: Arrays, wanted: Sequence[str], run: Run) -> list[Tensor]:
    """Each of `arrays` has a leading axis, of extent 1 if it is not mapped."""
    count = next((len(x) for x in arrays.values() if len(x) != 1), 1)
    if count != 1 and (fold := Fold(torch, count, options.heads_first, arrays, wanted)):
        with contextlib.suppress(ValueError):  # the loop reports it with the caller's shapes
            return fold.run(run)
    calls = (run({key: x[index % len(x)] for key, x in arrays.items()}) for index in range(count))
    return [torch.stack(results) for results in zip(*calls)]


def under_func_vmap(
    options: Options, arrays: Arrays, wanted: Sequence[str], run: Run
) -> Sequence[Tensor]:
    level = _functorch.current_level()
    pairs = {key: _functorch._unwrap_batched(x, level) for key, x in arrays.items()}
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.FuncTorchBatched)):
        if all(axis is None for _, axis in pairs.values()):  # only an outer vmap maps them
            return run(arrays)
        inner = {
            key: x[None] if axis is None else x.movedim(axis, 0) for key, (x, axis) in pairs.items()
        }
        results = _run_mapped(options, inner, wanted, run)
    return [_functorch._add_batch_dim(x, 0, level) for x in results]


def under_autograd_vmap(
    options: Options, arrays: Arrays, wanted: Sequence[str], run: Run
) -> Sequence[Tensor]:
    """The older vmap of is_grads_batched and vectorize=True, which does not tell its level."""
    batched = next(filter(_functorch.is_legacy_batchedtensor, arrays.values()))
    # A tensor without that level is expanded to the size given.
    level = next(n for n in range(1, _LEVELS) if len(torch._remove_batch_dim(batched, n, 0, 0)))
    inner = {key: torch._remove_batch_dim(x, level, 1, 0) for key, x in arrays.items()}
    return [torch._add_batch_dim(x, 0, level) for x in _run_mapped(options, inner, wanted, run)]
