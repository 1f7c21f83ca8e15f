"""Turns an image into tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn


def _height_and_width(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size, size)


class PatchEmbed(nn.Module):
    """A linear layer on each patch's (channel, row, column). `fused_bias_fc` chooses nothing."""

    def __init__(
        self,
        img_size: int | Sequence[int] = 224,
        patch_size: int | Sequence[int] = 16,
        in_chans: int = 3,
        embed_dim: int = 768,
        norm_layer: Callable[[int], nn.Module] | None = None,
        flatten: bool = True,
        bias: bool = True,
        fused_bias_fc: bool = False,
    ) -> None:
        super().__init__()
        self.img_size, self.patch_size = map(_height_and_width, (img_size, patch_size))
        self.grid_size = tuple(whole // part for whole, part in zip(self.img_size, self.patch_size))
        self.num_patches, self.flatten = self.grid_size[0] * self.grid_size[1], flatten
        self.proj = nn.Linear(in_chans * self.patch_size[0] * self.patch_size[1], embed_dim, bias)
        self.norm = nn.Identity() if norm_layer is None else norm_layer(embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or tuple(x.shape[2:]) != tuple(self.img_size):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but must be (batch, channels, height, width) with "
                f"the size {self.img_size}"
            )
        height, width = self.patch_size
        patches = x.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 1, 3, 5)
        tokens = self.proj(patches.flatten(3))
        out: Tensor = self.norm(tokens.flatten(1, 2) if self.flatten else tokens)
        return out
