"""The two pretrained towers and their projections, under the names that open_clip gives such a model."""

import inspect
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.fast.masked_text import MaskedText, mean_of
from trainer.models.positions import allow_other_sizes
from trainer.models.spec import ModelSpec
from trainer.models.tower import Captions, MediaTower
from trainer.models.transformers.family import library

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
        net, report = kind.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
        missing = {name.removeprefix("encoder." * config.is_encoder_decoder) for name in report["missing_keys"]}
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


class _LibraryImage(MediaTower):
    def trunk(self, images: Tensor) -> Tensor:
        return self.net.visual.trunk(images)

    def allow_other_sizes(self) -> None:
        allow_other_sizes(self.net.visual.trunk)

    def drop_patches(self, share: float) -> None:
        from timm.layers import PatchDropout

        trunk = self.net.visual.trunk
        if not isinstance(getattr(trunk, "patch_drop", None), nn.Identity):
            super().drop_patches(share)
        trunk.patch_drop = PatchDropout(share, trunk.num_prefix_tokens)


class _Text(MaskedText):
    projection = "text.proj"

    def __init__(self, net: Any, config: dict[str, Any]) -> None:
        super().__init__(net, {"text"}, config["context_length"], config["pad_id"])
        self._takes_mean = config["pooling"] != "first"

    def trunk(self, captions: Captions) -> Tensor:
        encoded = self.encode(captions)
        return mean_of(encoded) if self._takes_mean else encoded.states[:, 0]


class Composed(Encoder):
    def __init__(self, spec: ModelSpec) -> None:
        from trainer.models.fast.timm_vit import TimmVit, is_plain_vit

        net = _Towers(spec.config, spec.preprocess["size"])
        image = TimmVit(net) if is_plain_vit(net.visual.trunk) else _LibraryImage(net, {"visual"})
        image.projection = "visual.head.proj"
        super().__init__(spec, net, image, _Text(net, spec.config))

    def undecayed(self) -> set[str]:
        return {f"visual.trunk.{name}" for name in getattr(self.net.visual.trunk, "no_weight_decay", set)()}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for trunk in (self.net.visual.trunk, self.net.text.transformer):  # as when its outputs are stored
            if not any(tensor.requires_grad for tensor in trunk.parameters()):
                for module in trunk.modules():
                    module.training = mode and type(module).__name__ == "PatchDropout"
        return self
