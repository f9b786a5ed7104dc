"""Position tables for an image of another size, made in the forward pass so that the stored shape stays."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def resampled(table: Tensor, side: int) -> Tensor:
    """A square grid's rows, for another side. As products, whose gradient is deterministic on a GPU too."""
    own = math.isqrt(len(table))
    if side == own:
        return table
    with torch.autocast(table.device.type, enabled=False):
        identity = torch.eye(own, dtype=table.dtype, device=table.device)[None, None]
        shares = F.interpolate(identity, (side, own), mode="bicubic", antialias=True)[0, 0]
        return torch.einsum("ay,bx,yxw->abw", shares, shares, table.unflatten(0, (own, own))).flatten(0, 1)


def allow_other_sizes(trunk: Any) -> None:
    """What `dynamic_img_size=True` does to one of timm's ViTs, after it is built."""
    if getattr(trunk, "dynamic_img_size", True):
        return
    from timm.layers import Format

    trunk.dynamic_img_size, embedding = True, trunk.patch_embed
    embedding.strict_img_size, embedding.flatten, embedding.output_fmt = False, False, Format.NHWC
