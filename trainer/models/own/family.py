"""Models named as py:MODULE.NAME. A checkpoint stores that name, and never the code."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import Tokenizer
from trainer.models.encoder import Encoder
from trainer.models.open_clip.files import clip_tokenizer
from trainer.models.own.adapter import OwnAdapter
from trainer.models.own.code import OwnModel
from trainer.models.spec import ModelSpec
from trainer.models.weights import read_weights
from trainer.settings.own_code import OwnCode, untrusted

FORMATS = ("safetensors", "peft")
log = logging.getLogger("daliclip")


def resolve(name: OwnCode, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    if pretrained and not os.path.isfile(pretrained):
        raise InputError(f"--pretrained {pretrained}: no such file")
    own = OwnModel(name)
    net = own.peek()
    size = np.asarray(getattr(net, "image_size", 224))
    if size.shape not in ((), (2,)) or size.dtype.kind not in "iu" or size.min() < 1:
        raise InputError(f"{name}: its image_size must be a whole number, or a height and a width")
    preprocess = {"size": size.tolist()}
    for statistic in ("mean", "std"):
        if (values := getattr(net, f"image_{statistic}", None)) is not None:
            preprocess[statistic] = np.asarray(values, float).ravel().tolist()
            if len(preprocess[statistic]) != 3:
                raise InputError(f"{name}: its image_{statistic} must be three numbers")
    config = {"code": str(name), "logit_bias": getattr(net, "logit_bias", None) is not None, "context_length": 77}
    config["given_built"] = isinstance(name.given, nn.Module)
    new = ["logit_scale"] if pretrained and getattr(net, "logit_scale", None) is None else []
    return ModelSpec("own", config, preprocess, new=new, own=own), pretrained


def _trusted(spec: ModelSpec) -> OwnModel:
    if spec.own is None:
        raise untrusted(spec.config["code"])
    return spec.own


def owner_of(file: Path) -> str | None:
    return None


def full_config(spec: ModelSpec) -> dict[str, Any]:
    return {}  # only loading shows whether weights fit


def resize(spec: ModelSpec, image_size: int | None, context_length: int | None) -> None:
    if context_length and _trusted(spec).tokenizer:
        raise InputError(f"--context-length has no effect: {spec.config['code']} has a tokenizer of its own")
    spec.config["context_length"] = context_length or spec.config["context_length"]


def patch_size(spec: ModelSpec) -> Any:
    return None


def has_logit_bias(spec: ModelSpec) -> bool:
    return spec.config["logit_bias"]


def add_logit_bias(spec: ModelSpec) -> None:
    if not has_logit_bias(spec):
        spec.config["logit_bias"] = True
        spec.new.append("logit_bias")


def tokenizer(spec: ModelSpec) -> Tokenizer:
    return _trusted(spec).tokenizer or clip_tokenizer(spec.config["context_length"])


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    tokenizer(spec)  # while the module that has it is still waiting
    own = _trusted(spec)
    if spec.config["given_built"] and own.code.given is None:
        log.warning(
            f"this run trained an object that was built in Python. Here {own.code} is called with no arguments."
        )
    return OwnAdapter(spec, own.take())


def read_file(encoder: Encoder, path: str) -> dict[str, Tensor]:
    return read_weights(path)
