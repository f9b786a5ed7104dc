"""RWKV-CLIP (Gu et al. 2024, arXiv 2406.06973): two towers of RWKV blocks, with no projections."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.models.encoder import Encoder
from trainer.models.positions import resampled
from trainer.models.rwkv.block import BlockShape, RwkvBlock
from trainer.models.rwkv.wkv import Wkv, choose_wkv
from trainer.models.spec import ModelSpec
from trainer.models.tower import Tower


class _Stack(nn.ModuleList):
    def __init__(self, shape: BlockShape, drop_path: float = 0.0) -> None:
        super().__init__(RwkvBlock(shape, layer) for layer in range(shape.layers))
        self.head_size, self.drop_path, self.checkpointing = shape.width // shape.heads, drop_path, False
        self.wkv: Wkv | None = None  # chosen ahead for the compiler, which would trace the choice

    def forward(self, x: Tensor) -> Tensor:
        wkv = self.wkv or choose_wkv(x.device, self.head_size)
        for layer, block in enumerate(self):
            paths = None
            if self.training and self.drop_path:
                kept = 1 - self.drop_path * layer / (len(self) - 1)
                paths = (torch.rand(2, len(x), 1, 1, device=x.device) < kept) / kept
            recompute = self.checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, x, wkv, paths, use_reentrant=False) if recompute else block(x, wkv, paths)
        return x


class _ImageTower(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.patch = config["width"], config["patch_size"]
        grid = -(-config["image_size"] // self.patch)
        self.patch_embed = nn.ModuleDict({"projection": nn.Conv2d(3, width, self.patch, self.patch)})
        self.pos_embed = nn.Parameter(torch.zeros(1, grid * grid, width))
        self.layers = _Stack(
            BlockShape(width, config["image_heads"], 5 * width, config["image_layers"], grid), config["drop_path"]
        )
        self.ln1 = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        missing = -images.shape[-1] % self.patch
        patches = self.patch_embed["projection"](F.pad(images, (0, missing, 0, missing)) if missing else images)
        positions = resampled(self.pos_embed[0], patches.shape[-1])
        return self.ln1(self.layers((patches.flatten(2).mT + positions).contiguous())).mean(1)


class _TextTower(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["width"]
        self.emb = nn.Embedding.from_pretrained(torch.empty(49408, width).uniform_(-1e-4, 1e-4), freeze=False)
        self.dropout = nn.Dropout(config["dropout"])
        hidden = 32 * int(3.5 * width / 32)
        self.blocks = _Stack(
            BlockShape(width, config["text_heads"], hidden, config["text_layers"], dropout=config["dropout"])
        )
        self.ln_out = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        # Padding is an ordinary token here: every position sees it, and it counts in the mean.
        return F.normalize(self.ln_out(self.blocks(self.dropout(self.emb(tokens)))), dim=-1).mean(1)


class _Towers(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.image_model, self.text_model = _ImageTower(config), _TextTower(config)
        has_bias = config["logit_bias"]
        self.logit_scale = nn.Parameter(torch.tensor(math.log(10 if has_bias else 1 / 0.07)))
        self.logit_bias = nn.Parameter(torch.tensor(-10.0)) if has_bias else None


class RwkvClip(Encoder):
    def __init__(self, spec: ModelSpec) -> None:
        net = _Towers(spec.config)
        image = Tower.of(net, ["image_model"], ["image_model.layers"])
        super().__init__(spec, net, image, Tower.of(net, ["text_model"], ["text_model.blocks"]))

    def encode_media(self, media: Tensor) -> Tensor:
        return self.net.image_model(media)

    def encode_text(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        return self.net.text_model(tokens)

    def use_activation_checkpointing(self) -> None:
        self.net.image_model.layers.checkpointing = self.net.text_model.blocks.checkpointing = True

    def expect_compilation(self) -> None:
        for stack in (self.net.image_model.layers, self.net.text_model.blocks):
            stack.wkv = choose_wkv(self.logit_scale.device, stack.head_size)

    def undecayed(self) -> set[str]:
        return {
            "image_model.pos_embed",
            *(name for name, _ in self.net.named_parameters() if name.endswith("time_faaaa")),
        }

    def training_flops(self, lengths: np.ndarray) -> float | None:
        """Matrix products, and WKV counted as its two scans."""
        image, text = self.net.image_model, self.net.text_model
        if not (image.pos_embed.requires_grad and text.emb.weight.requires_grad):
            return None
        patches, config = image.pos_embed.shape[1], self.spec.config
        products = 2 / 3 * patches * image.patch_embed["projection"].weight.numel()
        for stack, tokens in ((image.layers, patches), (text.blocks, config["context_length"])):
            matrices = sum(tensor.numel() for tensor in stack[0].parameters() if tensor.numel() > config["width"])
            products += tokens * len(stack) * (matrices + 4 * config["width"] * stack.head_size)
        return 6 * products * len(lengths)
