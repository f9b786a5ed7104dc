"""The vision transformer for images that keep their aspect ratios. A batch's shape never depends on theirs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from trainer.models.fast.block import run_blocks
from trainer.models.fast.text import attention_mask
from trainer.models.tower import MediaTower

Patches = dict[str, Tensor]  # "patches" [images, most, values], row by row, and "grids" [images, 2]


class FlexibleStem(NamedTuple):
    embed: Any
    positions: Tensor  # [rows, columns, width]
    filter: str  # that resamples them: bilinear or bicubic
    prefix: Tensor | None = None  # [tokens, width]
    norm: nn.Module | None = None


def coordinates(media: Patches) -> tuple[Tensor, Tensor]:
    """Each patch's row and column, and whether it is one of its image's."""
    grids = media["grids"]
    places = torch.arange(media["patches"].shape[1], device=grids.device)
    is_real = places < grids[:, :1] * grids[:, 1:]
    return torch.stack([places // grids[:, 1:], places % grids[:, 1:]], -1) * is_real[..., None], is_real


def _shares(places: Tensor, sides: Tensor, stored: int, filter: str) -> Tensor:
    """What an antialiased resize from `stored` to `sides` takes from each stored place, as Pillow and torch do it."""
    scale = stored / sides[..., None]
    centres = (places[..., None] + 0.5) * scale - 0.5
    far = (torch.arange(stored, device=places.device) - centres).abs() / scale.clamp_min(1)
    cubic = torch.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, (((5 - far) * far - 8) * far + 4) / 2 * (far < 2))
    shares = cubic if filter == "bicubic" else (1 - far).clamp_min(0)
    return shares / shares.sum(-1, keepdim=True)


class FlexibleTower(MediaTower):
    """A subclass knows where its library keeps the weights."""

    savings = "each image on its own grid, in one compiled shape"
    patch_dropout = 0.0
    has_faint_blocks = False  # see `VisionTower`

    def __init__(self, net: nn.Module, parts: set[str], stack: str) -> None:
        super().__init__(net, parts, [stack])
        self.blocks: Any = net.get_submodule(stack)

    def stem(self) -> FlexibleStem:
        raise NotImplementedError

    def head(self, x: Tensor, is_real: Tensor) -> Tensor:
        raise NotImplementedError

    def drop_patches(self, share: float) -> None:
        self.patch_dropout = share

    def mixed(self, media: Any, shares: Tensor) -> Tensor:
        raise InputError("--mixup cannot mix images of different shapes, as --max-patches gives")

    def trunk(self, media: Patches) -> Tensor:
        return self.head(*self.states(media))

    def states(self, media: Patches) -> tuple[Tensor, Tensor]:
        """The last block's output, and which of its patches are real."""
        stem, patches, (places, is_real) = self.stem(), media["patches"], coordinates(media)
        if self.net.training and self.patch_dropout:
            wanted = max(1, int(patches.shape[1] * (1 - self.patch_dropout)))
            kept = (torch.rand_like(is_real, dtype=torch.float32) + is_real).topk(wanted, sorted=False).indices
            patches, places = (part.take_along_dim(kept[..., None], 1) for part in (patches, places))
            is_real = is_real.take_along_dim(kept, 1)
        embedded, table, grids = stem.embed(patches), stem.positions, media["grids"]
        with torch.autocast(table.device.type, enabled=False):
            down, across = (_shares(places[..., at], grids[:, at, None], table.shape[at], stem.filter) for at in (0, 1))
            x = embedded + (down[..., None] * across[..., None, :]).flatten(2).to(table.dtype) @ table.flatten(0, 1)
        is_key = is_real
        if stem.prefix is not None:
            x = torch.cat([stem.prefix.expand(len(x), -1, -1), x], 1)
            is_key = torch.cat([is_real.new_ones(len(x), len(stem.prefix)), is_real], 1)
        x = (x if stem.norm is None else stem.norm(x)).to(x.dtype if self.has_faint_blocks else embedded.dtype)
        return run_blocks(self.blocks, x, attention_mask(is_key[:, None, None], x), None, None), is_real
