"""Our own towers for open_clip's plain configurations: the same weights and results, with less arithmetic."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dali_pipe.batch import Batch, packing_to_device
from dali_pipe.packing import Packing, RowPacker
from trainer.models.encoder import Encoder
from trainer.models.open_clip.transformer import Transformer
from trainer.models.positions import resampled
from trainer.models.spec import ModelSpec
from trainer.models.tower import Tower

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
    """Whether the configuration uses nothing but what these towers implement."""
    vision, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
    return (
        set(config) - set(_MODEL) == {"embed_dim", "vision_cfg", "text_cfg"}
        and set(vision) <= set(_VISION)
        and set(text) <= set(_TEXT)
        and all(isinstance(vision.get(name, 0), int) for name in ("layers", "image_size", "patch_size"))
    )


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    return _MODEL | config | {"vision_cfg": _VISION | config["vision_cfg"], "text_cfg": _TEXT | config["text_cfg"]}


def _transformer(config: dict[str, Any], heads: int, quick_gelu: bool) -> Transformer:
    return Transformer(config["width"], config["layers"], heads, config["mlp_ratio"], quick_gelu)


class VisionTower(nn.Module):
    def __init__(self, config: dict[str, Any], embed_dim: int, quick_gelu: bool) -> None:
        super().__init__()
        width, self.patch = config["width"], config["patch_size"]
        self.grid = config["image_size"] // self.patch
        self.patch_dropout = config["patch_dropout"]
        self.conv1 = nn.Conv2d(3, width, self.patch, self.patch, bias=False)
        self.class_embedding = nn.Parameter(width**-0.5 * torch.randn(width))
        self.positional_embedding = nn.Parameter(width**-0.5 * torch.randn(self.grid**2 + 1, width))
        self.ln_pre = nn.LayerNorm(width)
        self.transformer = _transformer(config, width // config["head_width"], quick_gelu)
        self.ln_post = nn.LayerNorm(width)
        self.proj = nn.Parameter(width**-0.5 * torch.randn(width, embed_dim))

    def kept_patches(self, grid: int) -> int:
        return max(1, int(grid**2 * (1 - self.patch_dropout))) if self.training else grid**2

    def forward(self, images: Tensor) -> Tensor:
        grid, patch, count = images.shape[-1] // self.patch, self.patch, len(images)
        # The patch embedding as one matrix product, on pixels as the loader lays them out: channels last.
        pixels = images.permute(0, 2, 3, 1)[:, : grid * patch, : grid * patch]
        patches = pixels.reshape(count, grid, patch, grid, patch * 3).transpose(2, 3)
        if torch.is_autocast_enabled(images.device.type):  # the cast and the rearrangement share one pass
            patches = patches.to(torch.get_autocast_dtype(images.device.type), memory_format=torch.contiguous_format)
        patches, positions = patches.reshape(count, grid * grid, -1), resampled(self.positional_embedding[1:], grid)
        if (wanted := self.kept_patches(grid)) < grid * grid:
            kept = torch.rand(count, grid * grid, device=images.device).topk(wanted, sorted=False).indices
            patches, positions = patches.take_along_dim(kept[..., None], 1), nn.functional.embedding(kept, positions)
        x = nn.functional.linear(patches, self.conv1.weight.permute(0, 2, 3, 1).flatten(1))
        first = (self.class_embedding + self.positional_embedding[0]).expand(count, 1, -1)
        x = self.ln_pre(torch.cat([first, x + positions], 1)).to(x.dtype)
        return self.ln_post(self.transformer(x)) @ self.proj


class Clip(nn.Module):
    """The text tower's parts sit at the top level, because open_clip's keys do."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        text, width = config["text_cfg"], config["text_cfg"]["width"]
        self.visual = VisionTower(config["vision_cfg"], config["embed_dim"], config["quick_gelu"])
        self.token_embedding = nn.Embedding.from_pretrained(0.02 * torch.randn(text["vocab_size"], width), freeze=False)
        self.positional_embedding = nn.Parameter(0.01 * torch.randn(text["context_length"], width))
        self.transformer = _transformer(text, text["heads"], config["quick_gelu"])
        self.ln_final = nn.LayerNorm(width)
        self.text_projection = nn.Parameter(width**-0.5 * torch.randn(width, config["embed_dim"]))
        self.logit_scale = nn.Parameter(torch.tensor(float(config["init_logit_scale"])))
        bias = config["init_logit_bias"]
        self.logit_bias = None if bias is None else nn.Parameter(torch.tensor(float(bias)))
        block: Any
        for block in self.transformer.resblocks:
            nn.init.normal_(block.attn.qkv.weight, std=width**-0.5)
            nn.init.normal_(block.mlp.c_fc.weight, std=(2 * width) ** -0.5)
            for output in (block.attn.proj, block.mlp.c_proj):
                nn.init.normal_(output.weight, std=(2 * text["layers"] * width) ** -0.5)


class FastClip(Encoder):
    def __init__(self, spec: ModelSpec) -> None:
        net = Clip(with_defaults(spec.config))
        text = ["token_embedding", "positional_embedding", "transformer", "ln_final", "text_projection"]
        image = Tower.of(net, ["visual"], ["visual.transformer.resblocks"])
        super().__init__(spec, net, image, Tower.of(net, text, ["transformer.resblocks"]))

    def encode_media(self, media: Tensor) -> Tensor:
        return self.net.visual(media)

    def row_packer(self, device: torch.device, training: bool = False) -> RowPacker:
        if device.type != "cuda" and not self.net.transformer.rows_vary:
            return RowPacker()
        # Fused attention wants aligned masks. Rows that only grow depend on earlier batches, as do the last bits of
        # the result, so a CPU keeps its bit-identical resume by doing without.
        width = -(-len(self.net.positional_embedding) // 16) * 16
        return RowPacker(width, only_grows=training and device.type == "cuda")

    def _pack(self, lengths: np.ndarray, device: torch.device) -> Packing:
        return packing_to_device(self.row_packer(device)(lengths), device)

    def packing_for(self, batch: Batch) -> Packing:
        packing = batch.packing or self._pack(batch.lengths, batch.tokens.device)
        if self.net.transformer.rows_vary:
            torch._dynamo.maybe_mark_dynamic(packing.captions, 0)
            torch._dynamo.maybe_mark_dynamic(packing.positions, 0)
        return packing

    def encode_text(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        return self.encode_packed(tokens, self._pack(lengths, tokens.device))

    def encode_packed(self, tokens: Tensor, packing: Packing | None) -> Tensor:
        assert packing is not None
        net, (captions, positions, ends) = self.net, packing
        x = net.token_embedding(tokens[captions, positions]) + nn.functional.embedding(
            positions, net.positional_embedding
        )
        # A token sees those before it in its own caption. Gaps see each other, so no row of the softmax is empty.
        visible = (captions[:, None, :, None] == captions[:, None, None, :]).tril()
        device = tokens.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        mask = torch.where(visible, 0, -torch.inf).to(dtype)
        return net.ln_final(net.transformer(x, mask, ends)) @ net.text_projection

    def load_weights(self, stored: Mapping[str, Tensor], origin: str) -> None:
        # open_clip's other model class keeps the same text tower under "text.".
        super().load_weights({name.removeprefix("text."): tensor for name, tensor in stored.items()}, origin)

    def use_activation_checkpointing(self) -> None:
        self.net.transformer.checkpointing = self.net.visual.transformer.checkpointing = True

    def use_patch_dropout(self, share: float) -> None:
        self.net.visual.patch_dropout = share

    def expect_compilation(self) -> None:
        self.net.transformer.rows_vary = True

    def undecayed(self) -> set[str]:
        return {"positional_embedding", "visual.positional_embedding"}

    def training_flops(self, lengths: np.ndarray) -> float | None:
        net, visual, count = self.net, self.net.visual, len(lengths)
        if not (visual.conv1.weight.requires_grad and net.token_embedding.weight.requires_grad):
            return None  # frozen parts skip some of the backward pass
        tokens = visual.kept_patches(visual.grid) + 1
        image = visual.transformer.forward_flops(tokens, 1, tokens**2, from_first=True) + 2 * visual.proj.numel()
        text = net.transformer.forward_flops(int(lengths.sum()), count, int((lengths * (lengths + 1) // 2).sum()))
        # Pixels need no gradient, so the patch embedding has one product in the backward pass and not two.
        patches = 2 * (tokens - 1) * visual.conv1.weight.numel()
        return 3 * (count * (image + 2 * net.text_projection.numel()) + text) + 2 * count * patches
