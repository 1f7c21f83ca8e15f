"""Token and position embeddings. A table of size 0 or less is left out."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from flash_attn.utils.distributed import _HoldsGroup, _leave_parallel


def _positions(input_ids: Tensor, position_ids: Tensor | None) -> Tensor:
    if position_ids is None:
        return torch.arange(input_ids.shape[1], device=input_ids.device)
    return position_ids


class GPT2Embeddings(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        padding_idx: int | None = None,
        word_embed_proj_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        width = word_embed_proj_dim or embed_dim
        self.max_position_embeddings = max_position_embeddings
        self.word_embeddings = nn.Embedding(vocab_size, width, padding_idx, **like)
        self.project_in = (
            nn.Linear(width, embed_dim, False, **like) if word_embed_proj_dim else None
        )
        if max_position_embeddings > 0:
            self.position_embeddings = nn.Embedding(max_position_embeddings, embed_dim, **like)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        x: Tensor = self.word_embeddings(input_ids)
        if self.project_in is not None:
            x = self.project_in(x)
        if self.max_position_embeddings > 0:
            x = x + self.position_embeddings(_positions(input_ids, position_ids))
        return x


class BertEmbeddings(GPT2Embeddings):
    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        type_vocab_size: int,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = embed_dim, vocab_size, max_position_embeddings
        super().__init__(*sizes, padding_idx, None, device, dtype)
        self.type_vocab_size = type_vocab_size
        if type_vocab_size > 0:
            self.token_type_embeddings = nn.Embedding(
                type_vocab_size, embed_dim, device=device, dtype=dtype
            )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        x = super().forward(input_ids, position_ids)
        if self.type_vocab_size > 0:
            types = input_ids.new_zeros(1) if token_type_ids is None else token_type_ids
            x = x + self.token_type_embeddings(types)
        return x


def _equal_share(name: str, size: int, group: Any) -> int:
    ranks = 1 if group is None else dist.get_world_size(group)
    if size % ranks:
        raise ValueError(f"{name} is {size}, but must be a multiple of the {ranks} ranks")
    return size // ranks


class VocabParallelEmbedding(nn.Embedding, _HoldsGroup):
    """Each rank holds a run of the tokens, and gives zeros for the others."""

    def __init__(
        self,
        num_embeddings: int,
        *args: Any,
        process_group: Any = None,
        padding_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        share = _equal_share("num_embeddings", num_embeddings, process_group)
        if padding_idx is not None and share != num_embeddings:
            raise ValueError(f"padding_idx is {padding_idx}, but must be None on several ranks")
        super().__init__(share, *args, **{"padding_idx": padding_idx, **kwargs})
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        if self.process_group is None:
            return super().forward(input)
        ids = input - dist.get_rank(self.process_group) * self.num_embeddings
        own = ids.clamp(0, self.num_embeddings - 1)
        return super().forward(own).masked_fill((own != ids).unsqueeze(-1), 0)


class ColumnParallelEmbedding(nn.Embedding, _HoldsGroup):
    """Each rank holds a run of the features."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *args: Any,
        process_group: Any = None,
        **kwargs: Any,
    ) -> None:
        share = _equal_share("embedding_dim", embedding_dim, process_group)
        super().__init__(num_embeddings, share, *args, **kwargs)
        self.process_group = process_group


class ParallelGPT2Embeddings(_HoldsGroup):
    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        process_group: Any,
        padding_idx: int | None = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        like = {"process_group": process_group, "device": device, "dtype": dtype}
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        self.max_position_embeddings = max_position_embeddings
        self.word_embeddings = VocabParallelEmbedding(
            vocab_size, embed_dim, padding_idx=padding_idx, **like
        )
        if max_position_embeddings > 0:
            self.position_embeddings = ColumnParallelEmbedding(
                max_position_embeddings, embed_dim, **like
            )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        combine_batch_seqlen_dim: bool = False,
    ) -> Any:
        group = self.process_group
        x = self.word_embeddings(input_ids)
        if self.max_position_embeddings > 0:
            own = self.position_embeddings(_positions(input_ids, position_ids))
            before = dist.get_rank(group) * own.shape[-1]
            x = x + functional.pad(own, (before, x.shape[-1] - before - own.shape[-1]))
        x = x.flatten(0, 1) if combine_batch_seqlen_dim else x
        is_alone = dist.get_world_size(group) == 1
        return x if is_alone else _leave_parallel(x, group, self.sequence_parallel)
