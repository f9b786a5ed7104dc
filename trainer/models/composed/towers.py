"""The two pretrained towers and their projections, under the names that open_clip gives such a model."""

import inspect
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dali_pipe.batch import Batch
from dali_pipe.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.positions import allow_other_sizes
from trainer.models.spec import ModelSpec
from trainer.models.tower import Tower
from trainer.models.transformers.family import library, recompute_blocks

PROJECTIONS = ("visual.head.proj.weight", "text.proj.weight")


def image_trunk(name: str, arguments: dict[str, Any], pretrained: bool) -> Any:
    import timm

    trunk = timm.create_model(name, pretrained=pretrained, **arguments)
    trunk.reset_classifier(0)
    return trunk


def text_config(stored: dict[str, Any]) -> Any:
    return library().CONFIG_MAPPING[stored["model_type"]].from_dict(dict(stored))


def text_trunk(config: Any, source: str | None = None) -> tuple[Any, set[str]]:
    """Without a decoder or a pooling layer. Also gives the names of the weights that `source` lacks."""
    kind, missing = library().MODEL_MAPPING[type(config)], set()
    options = {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(kind).parameters else {}
    if source:
        net, found = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
        missing = {name.removeprefix("encoder." * config.is_encoder_decoder) for name in found["missing_keys"]}
    else:
        net = library().AutoModel.from_config(config, dtype=torch.float32, **options)
    return net.get_encoder() if config.is_encoder_decoder else net, missing


class _Towers(nn.Module):
    def __init__(self, config: dict[str, Any], size: int) -> None:
        super().__init__()
        width, image = config["embed_dim"], image_trunk(config["image_model"], config["image_arguments"], False)
        text = text_trunk(text_config(config["text_config"]))[0]
        try:
            with torch.no_grad():
                features = image.eval()(torch.zeros(1, 3, size, size)).shape[-1]
        except (RuntimeError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{config['image_model']} cannot take images of {size} pixels: {cause}") from error
        head = nn.ModuleDict({"proj": nn.Linear(features, width, bias=False)})
        self.visual = nn.ModuleDict({"trunk": image.train(), "head": head})
        self.text = nn.ModuleDict({"transformer": text, "proj": nn.Linear(text.config.hidden_size, width, bias=False)})
        self.logit_scale = nn.Parameter(torch.tensor(math.log(10 if config["logit_bias"] else 1 / 0.07)))
        self.logit_bias = nn.Parameter(torch.tensor(-10.0)) if config["logit_bias"] else None


class Composed(Encoder):
    projections = frozenset(PROJECTIONS)

    def __init__(self, spec: ModelSpec) -> None:
        net = _Towers(spec.config, spec.preprocess["size"])
        super().__init__(spec, net, Tower.by_convention(net, {"visual"}), Tower.by_convention(net, {"text"}))
        self._keeps_padding = False

    def media_trunk(self, media: Tensor) -> Tensor:
        return self.net.visual.trunk(media)

    def text_trunk(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        tokens = tokens[:, : max(1, lengths.max())] if len(lengths) else tokens
        is_real = tokens != self.spec.config["pad_id"]
        states = self.net.text.transformer(input_ids=tokens, attention_mask=is_real.long()).last_hidden_state
        if self.spec.config["pooling"] == "first":
            return states[:, 0]
        return (states * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True).clamp_min(1)

    def project(self, tower: str, features: Tensor) -> Tensor:
        return (self.net.visual.head if tower == "media" else self.net.text).proj(features)

    def encode_media(self, media: Tensor) -> Tensor:
        return self.project("media", self.media_trunk(media))

    def encode_text(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        return self.project("text", self.text_trunk(tokens, lengths))

    def tokens_of(self, batch: Batch) -> Tensor:
        return batch.tokens if self._keeps_padding else batch.tokens[:, : max(1, batch.lengths.max())]

    def expect_compilation(self) -> None:
        self._keeps_padding = True

    def allow_other_image_sizes(self) -> None:
        allow_other_sizes(self.net.visual.trunk)

    def use_activation_checkpointing(self) -> None:
        try:
            self.net.visual.trunk.set_grad_checkpointing()
            recompute_blocks(self.net.text.transformer)
        except (AttributeError, AssertionError, ValueError) as error:
            raise InputError(f"--activation-checkpointing: one of these towers does not offer it ({error})") from error

    def use_patch_dropout(self, share: float) -> None:
        from timm.layers import PatchDropout

        trunk = self.net.visual.trunk
        if not isinstance(getattr(trunk, "patch_drop", None), nn.Identity):
            super().use_patch_dropout(share)
        trunk.patch_drop = PatchDropout(share, trunk.num_prefix_tokens)

    def undecayed(self) -> set[str]:
        return {f"visual.trunk.{name}" for name in getattr(self.net.visual.trunk, "no_weight_decay", set)()}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for trunk in (self.net.visual.trunk, self.net.text.transformer):  # as when its outputs are stored
            if not any(tensor.requires_grad for tensor in trunk.parameters()):
                for module in trunk.modules():
                    module.training = mode and type(module).__name__ == "PatchDropout"
        return self
