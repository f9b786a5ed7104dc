"""The weights of open_clip's plain CLIP, without the seconds that importing open_clip takes. Our towers run them."""

from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.models.open_clip.towers import SelfAttention

_MODEL = {"quick_gelu": False, "init_logit_scale": np.log(1 / 0.07), "init_logit_bias": None}
_VISION = {
    "layers": 12,
    "width": 768,
    "head_width": 64,
    "mlp_ratio": 4.0,
    "patch_size": 16,
    "image_size": 224,
    "patch_dropout": 0.0,
}
_TEXT = {"context_length": 77, "vocab_size": 49408, "width": 512, "heads": 8, "layers": 12, "mlp_ratio": 4.0}


def is_plain(config: dict[str, Any]) -> bool:
    """Whether the configuration uses nothing but what `PlainClip` has."""
    vision, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
    return (
        set(config) - set(_MODEL) == {"embed_dim", "vision_cfg", "text_cfg"}
        and set(vision) <= set(_VISION)
        and set(text) <= set(_TEXT)
        and all(isinstance(vision.get(name, 0), int) for name in ("layers", "image_size", "patch_size"))
    )


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return _MODEL | config | {"vision_cfg": _VISION | config["vision_cfg"], "text_cfg": _TEXT | config["text_cfg"]}


class _QuickGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


def _block(width: int, heads: int, hidden: int, quick_gelu: bool) -> nn.Module:
    attention = SelfAttention(nn.Linear(width, 3 * width), nn.Linear(width, width), heads)
    nn.init.xavier_uniform_(attention.qkv.weight)
    nn.init.zeros_(attention.qkv.bias)
    nn.init.zeros_(attention.proj.bias)
    activation = _QuickGelu() if quick_gelu else nn.GELU()
    mlp = nn.Sequential(OrderedDict(c_fc=nn.Linear(width, hidden), gelu=activation, c_proj=nn.Linear(hidden, width)))
    first, second = nn.LayerNorm(width), nn.LayerNorm(width)
    return nn.ModuleDict(
        {"ln_1": first, "attn": attention, "ls_1": nn.Identity(), "ln_2": second, "mlp": mlp, "ls_2": nn.Identity()}
    )


def _transformer(config: dict[str, Any], heads: int, quick_gelu: bool) -> Any:
    width, hidden = config["width"], int(config["width"] * config["mlp_ratio"])
    blocks = nn.ModuleList(_block(width, heads, hidden, quick_gelu) for _ in range(config["layers"]))
    return nn.ModuleDict({"resblocks": blocks})


class _Visual(nn.Module):
    pool_type, attn_pool = "tok", None

    def __init__(self, config: dict[str, Any], embed_dim: int, quick_gelu: bool) -> None:
        super().__init__()
        width, patch = config["width"], config["patch_size"]
        side = config["image_size"] // patch
        self.grid_size, self.patch_dropout = (side, side), SimpleNamespace(prob=config["patch_dropout"])
        self.conv1 = nn.Conv2d(3, width, patch, patch, bias=False)
        self.class_embedding = nn.Parameter(width**-0.5 * torch.randn(width))
        self.positional_embedding = nn.Parameter(width**-0.5 * torch.randn(side**2 + 1, width))
        self.ln_pre = nn.LayerNorm(width)
        self.transformer = _transformer(config, width // config["head_width"], quick_gelu)
        self.ln_post = nn.LayerNorm(width)
        self.proj = nn.Parameter(width**-0.5 * torch.randn(width, embed_dim))


class PlainClip(nn.Module):
    """The text tower's parts sit at the top level, because open_clip's keys do."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        config = with_defaults(config)
        text, width = config["text_cfg"], config["text_cfg"]["width"]
        self.visual = _Visual(config["vision_cfg"], config["embed_dim"], config["quick_gelu"])
        self.token_embedding = nn.Embedding.from_pretrained(0.02 * torch.randn(text["vocab_size"], width), freeze=False)
        self.positional_embedding = nn.Parameter(0.01 * torch.randn(text["context_length"], width))
        self.transformer = _transformer(text, text["heads"], config["quick_gelu"])
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(width**-0.5 * torch.randn(width, config["embed_dim"]))
        self.logit_scale = nn.Parameter(torch.tensor(float(config["init_logit_scale"])))
        bias = config["init_logit_bias"]
        self.logit_bias = None if bias is None else nn.Parameter(torch.tensor(float(bias)))
        for block in self.transformer.resblocks:
            nn.init.normal_(block.attn.qkv.weight, std=width**-0.5)
            nn.init.normal_(block.mlp.c_fc.weight, std=(2 * width) ** -0.5)
            for output in (block.attn.proj, block.mlp.c_proj):
                nn.init.normal_(output.weight, std=(2 * text["layers"] * width) ** -0.5)

    def no_weight_decay(self) -> set[str]:
        return {"positional_embedding", "visual.positional_embedding"}
