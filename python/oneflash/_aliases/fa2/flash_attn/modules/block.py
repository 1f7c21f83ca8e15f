"""Transformer blocks. The attribute names are those in existing checkpoints.

A pre-norm block returns its last branch and the residual stream apart, for the next one to add.
`fused_dropout_add_ln` keeps the sum in float32 until it is normalised.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flash_attn.modules.mha import MHA
from flash_attn.modules.mlp import Mlp
from flash_attn.ops.triton.layer_norm import RMSNorm, _widened, layer_norm_fn

Factory = Callable[..., Any]


class _DropPath(nn.Module):
    """Drops a branch for whole sequences."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not (self.p and self.training):
            return x
        return x * nn.functional.dropout(x.new_ones(len(x), *[1] * (x.ndim - 1)), self.p)


class _Block(nn.Module):
    mixer: Any
    mlp: Any

    def __init__(self, fused_dropout_add_ln: bool, residual_in_fp32: bool) -> None:
        super().__init__()
        self.fused_dropout_add_ln, self.residual_in_fp32 = fused_dropout_add_ln, residual_in_fp32

    def _mark_norms(self, sequence_parallel: bool, mark_shared_params: bool) -> None:
        """For flash_attn.utils.distributed."""
        marks = {"_sequence_parallel": sequence_parallel, "_shared_params": mark_shared_params}
        for name, parameter in self.named_parameters():
            if name.startswith(("norm1.", "norm2.")):
                vars(parameter).update({mark: True for mark, is_set in marks.items() if is_set})

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    def _add_and_norm(
        self, branches: list[Tensor], residual: Tensor | None, *norms: Any
    ) -> list[Tensor]:
        """The sum under each of `norms`, and then the sum itself."""
        first, *others = branches + ([] if residual is None else [residual])
        if not self.fused_dropout_add_ln:
            total = sum(others, first)
            normals = [norm(total.to(norm.weight.dtype)) for norm in norms]
            return [*normals, total.float() if self.residual_in_fp32 else total]
        total = sum(others, _widened(first))
        normals = [
            layer_norm_fn(
                total,
                norm.weight,
                norm.bias,
                eps=norm.eps,
                is_rms_norm=isinstance(norm, RMSNorm),
                out_dtype=first.dtype,
            )
            for norm in norms
        ]
        dtype = torch.float32 if self.residual_in_fp32 else first.dtype
        return [*normals, total.to(dtype if residual is None else residual.dtype)]


class Block(_Block):
    """The mixer and then the MLP, which may be nn.Identity for none."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory | None = None,
        mlp_cls: Factory | None = None,
        norm_cls: Factory = nn.LayerNorm,
        dropout_cls: Factory = nn.Dropout,
        prenorm: bool = True,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        drop_path1: float = 0.0,
        drop_path2: float = 0.0,
        fused_dropout_add_ln: bool = False,
        return_residual: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__(fused_dropout_add_ln, residual_in_fp32)
        if residual_in_fp32 and not prenorm:
            raise ValueError("residual_in_fp32 is set, but needs prenorm=True")
        self.prenorm, self.return_residual = prenorm, return_residual
        self.mixer = mixer_cls(dim) if mixer_cls else MHA(dim, dim // 64)
        self.dropout1, self.drop_path1 = dropout_cls(resid_dropout1), _DropPath(drop_path1)
        self.norm1 = norm_cls(dim)
        self.mlp = (mlp_cls or Mlp)(dim)
        if not isinstance(self.mlp, nn.Identity):
            self.dropout2, self.drop_path2 = dropout_cls(resid_dropout2), _DropPath(drop_path2)
            self.norm2 = norm_cls(dim)
        self._mark_norms(sequence_parallel, mark_shared_params)

    def _join(self, stage: int, branch: Tensor, residual: Tensor | None) -> list[Tensor]:
        dropout, drop_path, norm = (
            getattr(self, f"{name}{stage}") for name in ("dropout", "drop_path", "norm")
        )
        return self._add_and_norm([drop_path(dropout(branch))], residual, norm)

    def _post_norm(self, stage: int, result: Any, x: Tensor) -> Tensor:
        branch, x = result if self.return_residual else (result, x)
        return self._join(stage, branch, x)[0]

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        mixer_subset: Any = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """`mixer_subset` picks the rows that a pre-norm block goes on with."""
        x, options = hidden_states, dict(mixer_kwargs or {})
        has_mlp = not isinstance(self.mlp, nn.Identity)
        if not self.prenorm:
            if residual is not None:
                raise ValueError("residual is given, but needs prenorm=True")
            x = self._post_norm(1, self.mixer(x, **options), x)
            return self._post_norm(2, self.mlp(x), x) if has_mlp else x
        x, residual = self._join(1, x, residual)
        if mixer_subset is not None:
            options["mixer_subset"], residual = mixer_subset, residual[:, mixer_subset]
        x = self.mixer(x, **options)
        if not has_mlp:
            return x, residual
        x, residual = self._join(2, x, residual)
        return self.mlp(x), residual


class ParallelBlock(_Block):
    """The mixer beside the MLP, as in GPT-J."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory | None = None,
        mlp_cls: Factory | None = None,
        norm_cls: Factory = nn.LayerNorm,
        dropout_cls: Factory = nn.Dropout,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        tied_norm: bool = False,
        fused_dropout_add_ln: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__(fused_dropout_add_ln, residual_in_fp32)
        self.tied_norm = tied_norm
        self.mixer = mixer_cls(dim) if mixer_cls else MHA(dim, dim // 64)
        self.dropout1, self.norm1 = dropout_cls(resid_dropout1), norm_cls(dim)
        self.mlp, self.dropout2 = (mlp_cls or Mlp)(dim), dropout_cls(resid_dropout2)
        if not tied_norm:
            self.norm2 = norm_cls(dim)
        self._mark_norms(sequence_parallel, mark_shared_params)

    def forward(
        self,
        hidden_states1: Tensor,
        hidden_states2: Tensor | None = None,
        residual: Tensor | None = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        branches = [self.dropout1(hidden_states1)]
        if hidden_states2 is not None:
            branches.append(self.dropout2(hidden_states2))
        norms = [self.norm1] if self.tied_norm else [self.norm1, self.norm2]
        *normals, total = self._add_and_norm(branches, residual, *norms)
        return self.mixer(normals[0], **mixer_kwargs or {}), self.mlp(normals[-1]), total
