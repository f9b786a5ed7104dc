"""The one face that every two-tower model shows to tasks, evaluation and export."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dali_pipe.media.image_transform import ImageTransform
from trainer.models.decoder import Decoder
from trainer.models.spec import ModelSpec
from trainer.models.tower import MediaTower, TextTower, Tower, lineage
from trainer.models.weights import fit_weights


class Encoder(nn.Module):
    """Wraps `net`, whose weights carry the names of the library that the model comes from."""

    pixel_scale: Tensor
    pixel_shift: Tensor
    decoder: Decoder | None = None

    def __init__(self, spec: ModelSpec, net: nn.Module, media: MediaTower, text: TextTower) -> None:
        super().__init__()
        self.spec, self.media, self.text = spec, media, text
        self.net: Any = net
        self.towers: dict[str, Tower] = {"media": media, "text": text}
        # The weights that go on training in a frozen tower.
        self.projections = frozenset(f"{tower.projection}.weight" for tower in (media, text) if tower.projection)
        if spec.modality == "image":
            transform = ImageTransform(**spec.preprocess)
            mean, std = (torch.tensor(values).double().view(-1, 1, 1) for values in (transform.mean, transform.std))
            self.register_buffer("pixel_scale", (1 / (255 * std)).float(), persistent=False)
            self.register_buffer("pixel_shift", (-mean / std).float(), persistent=False)

    def normalise(self, media: Any) -> Any:
        """The loader's 8-bit pixels as the floats that the model takes. Other media stay as they are."""
        if isinstance(media, Tensor) and media.dtype == torch.uint8:
            return media.float().mul_(self.pixel_scale).add_(self.pixel_shift)
        if isinstance(media, dict) and "grids" in media and media["patches"].dtype == torch.uint8:
            pixels = media["patches"].unflatten(-1, (-1, 3)).float().mul_(self.pixel_scale.flatten())
            return media | {"patches": pixels.add_(self.pixel_shift.flatten()).flatten(-2)}
        return media

    def encode_media(self, media: Any) -> Tensor:
        """Projected features, not yet of unit length."""
        return self.media(media)

    def encode_text(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        return self.text(self.text.prepare(tokens, lengths))

    def undecayed(self) -> set[str]:
        return set(self.net.no_weight_decay()) if hasattr(self.net, "no_weight_decay") else set()

    @property
    def logit_scale(self) -> Tensor:
        return self.net.logit_scale

    @property
    def logit_bias(self) -> Tensor | None:
        return getattr(self.net, "logit_bias", None)

    def logit_terms(self) -> tuple[Tensor, Tensor]:
        """The factor and the offset that turn a cosine into a logit."""
        scale, bias = self.logit_scale.reshape(()).exp(), self.logit_bias
        return scale, torch.zeros_like(scale.detach()) if bias is None else bias.reshape(()).clone()

    def weights(self) -> dict[str, Tensor]:
        """Parameters and buffers, live, under their home library's names."""
        fused = [name for name, module in self.net.named_modules() if getattr(module, "has_open_clip_keys", False)]
        renamed = {f"{name}.qkv.{kind}": f"{name}.in_proj_{kind}" for name in fused for kind in ("weight", "bias")}
        renamed |= {f"{name}.proj.{kind}": f"{name}.out_proj.{kind}" for name in fused for kind in ("weight", "bias")}
        weights, seen = {}, set()
        for name, tensor in self.net.state_dict(keep_vars=True).items():
            name = name.replace(".base_layer.", ".").replace(".default.weight", ".weight")
            if id(tensor) not in seen:  # tied weights count once
                weights[renamed.get(name, name)] = tensor
            seen.add(id(tensor))
        return weights

    def load_weights(self, stored: Mapping[str, Tensor], origin: str) -> None:
        """Load strictly, resizing position tables where the input has grown or shrunk."""
        aliases = set(self.net.state_dict()) - set(self.weights())
        wanted = {name: tensor for name, tensor in self.weights().items() if name in stored or not self.is_new(name)}
        with torch.no_grad():
            for name, tensor in fit_weights(
                {k: v for k, v in stored.items() if k not in aliases}, wanted, origin
            ).items():
                wanted[name].copy_(tensor)

    def is_new(self, name: str) -> bool:
        return ".lora_" in name or name in self.spec.new

    def tower_of(self, name: str) -> str | None:
        """None for what neither tower has, such as the logit scale."""
        return next((side for side, tower in self.towers.items() if tower.owns(name)), None)

    def layers(self, *towers: str) -> dict[str, nn.Module]:
        """The blocks of these towers, or of both, from input to output."""
        return {
            name: self.net.get_submodule(name) for side in towers or self.towers for name in self.towers[side].layers
        }

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name, module in self.net.named_modules():  # a frozen batch norm must not drift either
            if mode and isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
                module.train(module.weight.requires_grad if module.affine else self._learns(name))
        return self

    def _learns(self, name: str) -> bool:
        """A module without weights goes by the nearest one around it that has some, or else by its tower."""
        weights = {
            key: weight
            for key, weight in self.net.named_parameters()
            if weight.numel() > 1 and key not in self.projections
        }
        around = ([weight for key, weight in weights.items() if key.startswith(f"{part}.")] for part in lineage(name))
        in_tower = [weight for key, weight in weights.items() if self.tower_of(key) == self.tower_of(name)]
        return any(weight.requires_grad for weight in next(filter(None, around), in_tower))
