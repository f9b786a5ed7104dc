"""RWKV-CLIP (Gu et al. 2024, arXiv 2406.06973): two towers of RWKV blocks, with no projections."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.encoder import Encoder
from trainer.models.positions import resampled
from trainer.models.rwkv.block import BlockShape, RwkvBlock
from trainer.models.rwkv.wkv import Wkv, choose_wkv
from trainer.models.spec import ModelSpec
from trainer.models.tower import Captions, Flops, MediaTower, TextTower


class _Stack(nn.ModuleList):
    def __init__(self, shape: BlockShape, drop_path: float = 0.0) -> None:
        super().__init__(RwkvBlock(shape, layer) for layer in range(shape.layers))
        self.head_size, self.drop_path = shape.width // shape.heads, drop_path
        self.wkv: Wkv | None = None

    def choose_ahead(self, device: torch.device) -> None:
        """The compiler would trace the choice."""
        self.wkv = choose_wkv(device, self.head_size)

    def forward(self, x: Tensor) -> Tensor:
        wkv = self.wkv or choose_wkv(x.device, self.head_size)
        for layer, block in enumerate(self):
            paths = None
            if self.training and self.drop_path:
                kept = 1 - self.drop_path * layer / (len(self) - 1)
                paths = (torch.rand(2, len(x), 1, 1, device=x.device) < kept) / kept
            x = block(x, wkv, paths)
        return x


class _ImageTower(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, self.patch = config["width"], config["patch_size"]
        grid = -(-config["image_size"] // self.patch)
        self.grid = grid, grid
        self.patch_embed = nn.ModuleDict({"projection": nn.Conv2d(3, width, self.patch, self.patch)})
        self.pos_embed = nn.Parameter(torch.zeros(1, grid * grid, width))
        self.layers = _Stack(
            BlockShape(width, config["image_heads"], 5 * width, config["image_layers"], grid), config["drop_path"]
        )
        self.ln1 = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        missing = -images.shape[-1] % self.patch
        patches = self.patch_embed["projection"](F.pad(images, (0, missing, 0, missing)) if missing else images)
        positions = resampled(self.pos_embed[0], self.grid, patches.shape[-2:])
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


def _stack_flops(stack: _Stack, width: int, tokens: int) -> float:
    """Matrix products, and WKV counted as its two scans."""
    matrices = sum(tensor.numel() for tensor in stack[0].parameters() if tensor.numel() > width)
    return 6 * tokens * len(stack) * (matrices + 4 * width * stack.head_size)


class _Image(MediaTower):
    def trunk(self, images: Tensor) -> Tensor:
        return self.net.image_model(images)

    def expect_compilation(self) -> None:
        self.net.image_model.layers.choose_ahead(self.net.logit_scale.device)

    def flops(self, shape: tuple[int, int]) -> Flops | None:
        model = self.net.image_model
        patches = math.prod(-(-side // model.patch) for side in shape)
        embedding = 4 * patches * model.patch_embed["projection"].weight.numel()
        return Flops(embedding + _stack_flops(model.layers, model.pos_embed.shape[-1], patches))


class _Text(TextTower):
    def __init__(self, net: nn.Module, context: int) -> None:
        super().__init__(net, {"text_model"}, ["text_model.blocks"])
        self._context = context

    def trunk(self, captions: Captions) -> Tensor:
        return self.net.text_model(captions.tokens)

    def expect_compilation(self) -> None:
        self.net.text_model.blocks.choose_ahead(self.net.logit_scale.device)

    def flops(self) -> Flops | None:
        model = self.net.text_model
        return Flops(_stack_flops(model.blocks, model.emb.embedding_dim, self._context))


class RwkvClip(Encoder):
    def __init__(self, spec: ModelSpec) -> None:
        net = _Towers(spec.config)
        image = _Image(net, {"image_model"}, ["image_model.layers"])
        super().__init__(spec, net, image, _Text(net, spec.config["context_length"]))

    def undecayed(self) -> set[str]:
        return {
            "image_model.pos_embed",
            *(name for name, _ in self.net.named_parameters() if name.endswith("time_faaaa")),
        }
