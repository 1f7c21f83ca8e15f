"""The state that a model keeps between the steps of generation."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from oneflash._torch.earlier_releases import also_takes


def _former_name_of(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, x: setattr(self, name, x))


@dataclass
class InferenceParams:
    """`key_value_memory_dict` maps each layer's index to its cache."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    max_sequence_len = _former_name_of("max_seqlen")
    sequence_len_offset = _former_name_of("seqlen_offset")

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Starts again, in the same caches."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


InferenceParams.__init__ = also_takes(  # type: ignore[method-assign]
    "self max_sequence_len max_batch_size sequence_len_offset batch_size_offset "
    "key_value_memory_dict fused_ft_kernel lengths_per_sample"
)(InferenceParams.__init__)
