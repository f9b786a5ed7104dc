"""The vision transformer."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.fast.block import blocks_flops, in_product_type, run_blocks
from trainer.models.positions import resampled
from trainer.models.tower import Flops, MediaTower

_ALIGNMENT = 8  # of a product's inner side, for the fastest kernels


class Stem(NamedTuple):
    patches: nn.Conv2d
    positions: Tensor  # [patches, width]
    grid: tuple[int, int]  # that `positions` are for
    prefix: Tensor | None  # [tokens, width]: the class and register tokens, with their positions added
    norm: nn.Module | None


class VisionTower(MediaTower):
    """A subclass knows where its library keeps the weights."""

    pooled_token: int | None = None  # if the head reads no other
    patch_dropout = 0.0
    has_rotations = False
    has_faint_blocks = False  # what they add to the stream would be lost in bf16
    savings = "patches as one product"

    def __init__(self, net: nn.Module, parts: set[str], stack: str) -> None:
        super().__init__(net, parts, [stack])
        self.blocks: Any = net.get_submodule(stack)

    def stem(self) -> Stem:
        raise NotImplementedError

    def rotations(self, grid: tuple[int, int]) -> Tensor:
        """[patches, 2, head size]: signed sines, and cosines."""
        raise NotImplementedError

    def head(self, x: Tensor) -> Tensor:
        """From the last block's output, which is `pooled_token` alone if there is one."""
        raise NotImplementedError

    def drop_patches(self, share: float) -> None:
        self.patch_dropout = share

    def _kept(self, patches: int) -> int:
        return max(1, int(patches * (1 - self.patch_dropout))) if self.net.training else patches

    def trunk(self, images: Tensor) -> Tensor:
        return self.head(self.states(images, self.pooled_token))

    def states(self, images: Tensor, pooled: int | None) -> Tensor:
        """The last block's output."""
        stem, count = self.stem(), len(images)
        patches, grid = _cut(images, stem.patches.kernel_size)
        positions = resampled(stem.positions, stem.grid, grid)
        rotations = self.rotations(grid)[None] if self.has_rotations else None
        if (wanted := self._kept(math.prod(grid))) < math.prod(grid):
            kept = torch.rand(count, math.prod(grid), device=images.device).topk(wanted, sorted=False).indices
            patches, positions = patches.take_along_dim(kept[..., None], 1), F.embedding(kept, positions)
            rotations = None if rotations is None else rotations[0][kept]
        embedded = _embedded(patches, stem.patches)
        x = embedded + positions
        if stem.prefix is not None:
            x = torch.cat([stem.prefix.expand(count, -1, -1), x], 1)
        if rotations is not None:
            rotations = _with_still_prefix(rotations, x.shape[1])[:, :, None]
        # Under autocast the stream between the blocks has the products' type, as in open_clip's own ViT.
        x = (x if stem.norm is None else stem.norm(x)).to(positions.dtype if self.has_faint_blocks else embedded.dtype)
        return run_blocks(self.blocks, x, None, rotations, pooled)

    def flops(self, shape: tuple[int, int]) -> Flops | None:
        stem = self.stem()
        patches = self._kept(math.prod(side // step for side, step in zip(shape, stem.patches.stride, strict=True)))
        tokens = patches + (0 if stem.prefix is None else len(stem.prefix))
        per_token, pooled = blocks_flops(self.blocks, tokens, self.pooled_token is not None, not self.has_rotations)
        # Pixels need no gradient, so the patch embedding has one product in the backward pass and not two.
        return Flops(3 * (tokens * per_token + pooled) + 4 * patches * stem.patches.weight.numel())


def cuts_plain_patches(layer: Any) -> bool:
    return type(layer) is nn.Conv2d and layer.kernel_size == layer.stride and layer.padding in ((0, 0), "valid")


def _cut(images: Tensor, patch: tuple[int, ...]) -> tuple[Tensor, tuple[int, int]]:
    """[batch, patches, values], from pixels as the loader lays them out: channels last."""
    rows, columns = images.shape[2] // patch[0], images.shape[3] // patch[1]
    pixels = images.permute(0, 2, 3, 1)[:, : rows * patch[0], : columns * patch[1]]
    patches = pixels.reshape(-1, rows, patch[0], columns, patch[1] * 3).transpose(2, 3)
    if torch.is_autocast_enabled(images.device.type):  # the cast and the rearrangement share one pass
        patches = patches.to(torch.get_autocast_dtype(images.device.type), memory_format=torch.contiguous_format)
    return patches.reshape(-1, rows * columns, 3 * patch[0] * patch[1]), (rows, columns)


def _embedded(patches: Tensor, layer: nn.Conv2d) -> Tensor:
    matrix = in_product_type(layer.weight.permute(0, 2, 3, 1).flatten(1))
    if patches.is_cuda and (missing := -patches.shape[-1] % _ALIGNMENT):
        patches, matrix = F.pad(patches, (0, missing)), F.pad(matrix, (0, missing))
    return F.linear(patches, matrix, layer.bias)


def _with_still_prefix(rotations: Tensor, tokens: int) -> Tensor:
    """Turning the prefix by no angle spares cutting it off the queries and keys in each block."""
    still = torch.arange(2, device=rotations.device, dtype=rotations.dtype)[:, None]
    return torch.cat([still.expand(len(rotations), tokens - rotations.shape[1], 2, rotations.shape[-1]), rotations], 1)
