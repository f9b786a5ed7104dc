"""Models named as timm:NAME+transformers:ID. Either half may be a folder."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.models.composed.sentence_transformers import pooling_of
from trainer.models.composed.towers import PROJECTIONS, Composed, image_trunk, text_config, text_trunk
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec, saved_files
from trainer.models.transformers.family import PaddingTokenizer, library, load_failure
from trainer.models.weights import read_weights

FORMATS = ("onnx", "open_clip", "peft")
_CONTEXT, _WIDTH = 77, 512


def _halves(name: str) -> tuple[str, str]:
    """In the terms of timm and of Transformers."""
    image, joined, text = name.removeprefix("timm:").partition("+transformers:")
    if not (image and joined and text):
        raise InputError(f"--model {name}: expected timm:NAME+transformers:ID, an image model and a text encoder")
    return f"local-dir:{image}" if os.path.isdir(image) else f"hf-hub:{image}" if "/" in image else image, text


def _describe_image_model(name: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """The weights' settings, the architecture, and its arguments."""
    from timm import models

    scheme, _, place = name.partition(":")
    if place:
        return (models.load_model_config_from_hf if scheme == "hf-hub" else models._hub.load_model_config_from_path)(
            place
        )
    if not (pretrained := models.get_pretrained_cfg(name)) or not pretrained.has_weights:
        raise ValueError("timm has no pretrained model of that name. timm.list_pretrained() has the names.")
    return pretrained.to_dict(), name.partition(".")[0], {}


def resolve(name: str, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    image, text = _halves(name)
    if pretrained and not os.path.isfile(pretrained):
        raise InputError(f"--pretrained {pretrained}: no such file")
    try:
        settings, architecture, arguments = _describe_image_model(image)
    except Exception as error:  # the hub's client has many exceptions
        raise load_failure(image, error) from error
    try:
        config, inner = library().AutoConfig.from_pretrained(text), library().AutoTokenizer.from_pretrained(text)
        pooling = pooling_of(text)
    except (OSError, ValueError) as error:
        raise load_failure(text, error) from error
    if inner.pad_token_id is None or not hasattr(config, "vocab_size") or hasattr(config, "vision_config"):
        raise InputError(f"{text}: is not a text encoder with a padding token, such as BERT, RoBERTa or T5")
    size = settings["input_size"][-1]
    stored = {
        "embed_dim": _WIDTH,
        "image_model": architecture,
        "image_arguments": arguments | ({"img_size": size} if settings.get("fixed_input_size") else {}),
        "text_model": text,
        "text_config": json.loads(config.to_json_string(use_diff=False)) | {"dtype": "float32", "_name_or_path": ""},
        "pooling": pooling,
        "pad_id": inner.pad_token_id,
        "context_length": min(_CONTEXT, inner.model_max_length),
        "logit_bias": False,
    }
    preprocess = {"size": size, "mean": list(settings["mean"]), "std": list(settings["std"])}
    preprocess["interpolation"] = "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic"
    preprocess["resize_mode"] = "squash" if settings.get("crop_mode") == "squash" else "shortest"
    new = [] if pretrained else [*PROJECTIONS, "logit_scale"]
    return ModelSpec("composed", stored, preprocess, new=new, files=saved_files(inner)), pretrained or name


def owner_of(file: Path) -> str | None:
    return None


def full_config(spec: ModelSpec) -> dict[str, Any]:
    return {name: spec.config[name] for name in ("embed_dim", "image_model", "pooling")}


def resize(spec: ModelSpec, image_size: int | None, context_length: int | None) -> None:
    if image_size and "img_size" in spec.config["image_arguments"]:
        spec.config["image_arguments"]["img_size"] = image_size
    if context_length:
        if context_length > (limit := tokenizer(spec).tokenizer.model_max_length):
            raise InputError(f"--context-length {context_length}: this text encoder takes at most {limit} tokens")
        spec.config["context_length"] = context_length


def patch_size(spec: ModelSpec) -> Any:
    return None  # building the tower tries the size


def has_logit_bias(spec: ModelSpec) -> bool:
    return spec.config["logit_bias"]


def add_logit_bias(spec: ModelSpec) -> None:
    if not has_logit_bias(spec):
        spec.config["logit_bias"] = True
        spec.new.append("logit_bias")


def tokenizer(spec: ModelSpec) -> PaddingTokenizer:
    with spec.as_folder() as folder:
        config = text_config(spec.config["text_config"])
        inner = library().AutoTokenizer.from_pretrained(folder, config=config, padding_side="right")
    return PaddingTokenizer(inner, spec.config["context_length"])


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    return Composed(spec)


def read_file(encoder: Encoder, path: str) -> dict[str, Tensor]:
    if not path.startswith("timm:"):
        return read_weights(path)
    (image, text), config = _halves(path), encoder.spec.config
    try:
        visual = image_trunk(image, config["image_arguments"], pretrained=True)
    except Exception as error:
        raise load_failure(image, error) from error
    try:
        transformer, missing = text_trunk(text_config(config["text_config"]), text)
    except (OSError, RuntimeError) as error:
        raise load_failure(text, error) from error
    return {f"visual.trunk.{name}": tensor for name, tensor in visual.state_dict().items()} | {
        f"text.transformer.{name}": tensor for name, tensor in transformer.state_dict().items() if name not in missing
    }
