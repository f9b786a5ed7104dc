"""RWKV-CLIP by name, or as rwkv:FILE.json with the fields that differ from B/32."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import Tokenizer
from trainer.models.encoder import Encoder
from trainer.models.open_clip.files import clip_tokenizer
from trainer.models.rwkv.clip import RwkvClip
from trainer.models.spec import ModelSpec
from trainer.models.weights import read_weights

FORMATS = ("rwkv", "peft")
PADS_PATCHES = True  # so it takes an image of any size
_B_32: dict[str, Any] = {
    "width": 640,
    "image_size": 224,
    "patch_size": 32,
    "image_layers": 12,
    "image_heads": 8,
    "drop_path": 0.3,
    "context_length": 77,
    "text_layers": 6,
    "text_heads": 10,
    "dropout": 0.0,
    "logit_bias": False,
}
_TINY = {
    "width": 96,
    "image_size": 64,
    "patch_size": 8,
    "image_layers": 3,
    "image_heads": 4,
    "text_layers": 2,
    "text_heads": 4,
    "drop_path": 0.1,
}
SIZES: dict[str, dict[str, Any]] = {"RWKV-CLIP-B-32": {}, "RWKV-CLIP-B-16": {"patch_size": 16}, "RWKV-CLIP-tiny": _TINY}


def resolve(name: str, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    if name not in SIZES and not name.startswith("rwkv:"):
        raise InputError(f"--model {name}: no such size. There are {', '.join(SIZES)}, and rwkv:FILE.json.")
    if pretrained and not os.path.isfile(pretrained):
        raise InputError(f"--pretrained {pretrained}: no such file. RWKV-CLIP has no tags; give the checkpoint's path.")
    config = _B_32 | SIZES[name] if name in SIZES else _read_config(name.removeprefix("rwkv:"))
    return ModelSpec("rwkv", config, {"size": config["image_size"]}), pretrained


def owner_of(file: Path) -> str | None:
    config = file.with_name("rwkv.json")
    return f"rwkv:{config}" if file.name == "model.pt" and config.is_file() else None


def full_config(spec: ModelSpec) -> dict[str, Any]:
    return spec.config


def _read_config(path: str) -> dict[str, Any]:
    try:
        config = _B_32 | json.loads(Path(path).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read as a JSON object: {error}") from error
    for name, value in config.items():
        if name not in _B_32:
            raise InputError(f"{path}: has no field {name!r}. There are: {', '.join(_B_32)}.")
        is_rate = isinstance(_B_32[name], float)
        if name != "logit_bias" and not (
            isinstance(value, int | float) and (0 <= value < 1 if is_rate else type(value) is int and value > 0)
        ):
            raise InputError(
                f"{path}: {name} must be {'at least 0 and below 1' if is_rate else 'a whole number above 0'}"
            )
    for tower in ("image", "text"):
        if config["width"] % (4 * config[f"{tower}_heads"]) or config[f"{tower}_layers"] < 2:
            raise InputError(
                f"{path}: the {tower} tower needs at least 2 layers, and heads whose size is a multiple of 4"
            )
    return config


def resize(spec: ModelSpec, image_size: int | None, context_length: int | None) -> None:
    spec.config |= {
        name: value for name, value in (("image_size", image_size), ("context_length", context_length)) if value
    }


def patch_size(spec: ModelSpec) -> Any:
    return spec.config["patch_size"]


def has_logit_bias(spec: ModelSpec) -> bool:
    return bool(spec.config["logit_bias"])


def add_logit_bias(spec: ModelSpec) -> None:
    if not has_logit_bias(spec):
        spec.config["logit_bias"] = True
        spec.new.append("logit_bias")


def tokenizer(spec: ModelSpec) -> Tokenizer:
    return clip_tokenizer(spec.config["context_length"])


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    return RwkvClip(spec)


def read_file(encoder: Encoder, path: str) -> dict[str, Tensor]:
    return read_weights(path)
