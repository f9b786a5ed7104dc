"""Position tables for an image of another size, made in the forward pass so that the stored shape stays."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def resampled(table: Tensor, grid: tuple[int, int], wanted: tuple[int, int]) -> Tensor:
    """A grid's rows, for another grid. As products, whose gradient is deterministic on a GPU too."""
    if tuple(grid) == tuple(wanted):
        return table
    with torch.autocast(table.device.type, enabled=False):
        down, across = (_shares(*sides, table) for sides in zip(grid, wanted, strict=True))
        return torch.einsum("ay,bx,yxw->abw", down, across, table.unflatten(0, grid)).flatten(0, 1)


def _shares(side: int, wanted: int, like: Tensor) -> Tensor:
    identity = torch.eye(side, dtype=like.dtype, device=like.device)[None, None]
    return F.interpolate(identity, (wanted, side), mode="bicubic", antialias=True)[0, 0]


def allow_other_sizes(trunk: Any) -> None:
    """What `dynamic_img_size=True` does to one of timm's ViTs, after it is built."""
    if getattr(trunk, "dynamic_img_size", True):
        return
    from timm.layers import Format

    trunk.dynamic_img_size, embedding = True, trunk.patch_embed
    embedding.strict_img_size, embedding.flatten, embedding.output_fmt = False, False, Format.NHWC
    if getattr(trunk, "rope", None) is not None:
        trunk.rope._use_cached_embed = False
