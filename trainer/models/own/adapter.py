"""A user's module as an `Encoder`. Its towers are found by running them."""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.own.code import LAYER_METHODS
from trainer.models.spec import ModelSpec
from trainer.models.tower import Captions, MediaTower, TextTower, lineage
from trainer.models.use_order import order_of_use, run_tower

log = logging.getLogger("daliclip")
_TRIED = 3  # samples; few models are so wide, so transposed features show


class _Image(MediaTower):
    def trunk(self, images: Tensor) -> Tensor:
        return self.net.encode_image(images.contiguous())  # the loader's are channels last, on which `view` fails

    def drop_patches(self, share: float) -> None:
        raise InputError("--patch-dropout: drop the patches in your model's encode_image, while it trains")


class _Text(TextTower):
    def trunk(self, captions: Captions) -> Tensor:
        return self.net.encode_text(captions.tokens)


class OwnAdapter(Encoder):
    def __init__(self, spec: ModelSpec, net: Any) -> None:
        super().__init__(spec, net, _Image(net, ()), _Text(net, ()))
        self._name, has_bias = spec.config["code"], spec.config["logit_bias"]
        starts = {"logit_scale": math.log(10 if has_bias else 1 / 0.07)} | ({"logit_bias": -10.0} if has_bias else {})
        # The user's module stays as it is, so what it lacks is kept here.
        lacking = {name: start for name, start in starts.items() if getattr(net, name, None) is None}
        self.added = nn.ParameterDict({name: nn.Parameter(torch.tensor(start)) for name, start in lacking.items()})
        self._check_logit_terms()
        self.cpu()._check_features()
        used = {side: set(order_of_use(self, side)) for side in self.towers}
        shared = used["media"] & used["text"]
        shared_modules = {part for name in shared for part in lineage(name)}
        for side, names in used.items():
            tower = self.towers[side]
            tower.layers = self._named_layers(side)
            tower.parts = frozenset({*names - shared, *set(tower.layers) - shared_modules})

    def _check_logit_terms(self) -> None:
        for name in ("logit_scale", "logit_bias"):
            term = getattr(self, name)
            if term is not None and not (
                any(term is weight for weight in self.weights().values()) and term.numel() == 1
            ):
                raise InputError(f"{self._name}: its {name} must be an nn.Parameter or a buffer of one element")
        if (start := self.logit_scale.item()) > math.log(1000):
            raise InputError(
                f"{self._name}: its logit_scale of {start:g} means e^{start:g}. Store the logarithm, as open_clip does."
            )

    def _check_features(self) -> None:
        outputs = {"encode_image": run_tower(self, "media", _TRIED), "encode_text": run_tower(self, "text", _TRIED)}
        for method, features in outputs.items():
            is_tensor = isinstance(features, Tensor)
            if not (is_tensor and features.ndim == 2 and len(features) == _TRIED and features.is_floating_point()):
                given = (
                    f"{features.dtype} of the shape {list(features.shape)}" if is_tensor else type(features).__name__
                )
                raise InputError(
                    f"{self._name}: {method} must give floats of the shape [batch, width]. For a batch of {_TRIED} it "
                    f"gave {given}."
                )
        image, text = (features.shape[1] for features in outputs.values())
        if image != text:
            raise InputError(
                f"{self._name}: encode_image gives a width of {image} and encode_text of {text}. They must agree."
            )

    def _named_layers(self, side: str) -> tuple[str, ...]:
        names = {id(module): name for name, module in self.net.named_modules() if name}
        listed = getattr(self.net, LAYER_METHODS[side], ())
        layers = list(listed if isinstance(listed, nn.Module) or not callable(listed) else listed())  # type: ignore[arg-type]
        if not all(id(layer) in names for layer in layers):
            raise InputError(f"{self._name}: {LAYER_METHODS[side]}() must list modules that are part of the model")
        return tuple(dict.fromkeys(names[id(layer)] for layer in layers))

    def _logit_term(self, name: str) -> Any:
        return getattr(self.added if name in self.added else self.net, name, None)

    @property
    def logit_scale(self) -> Tensor:
        return self._logit_term("logit_scale")

    @property
    def logit_bias(self) -> Tensor | None:
        return self._logit_term("logit_bias")

    def weights(self) -> dict[str, Tensor]:
        return super().weights() | dict(self.added.items())
