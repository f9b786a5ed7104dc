"""A user's own model as its bare state dict, with what it needs around it in daliclip.json."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from dali_pipe.media.image_transform import ImageTransform
from trainer.export.check import Reloaded
from trainer.models.encoder import Encoder
from trainer.models.registry import Blueprint
from trainer.models.spec import ModelSpec

_WEIGHTS = "model.safetensors"


def write(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    weights = {name: tensor.contiguous().clone() for name, tensor in encoder.net.state_dict().items()}  # tied ones too
    save_file(weights, folder / _WEIGHTS, spec.header())
    transform = ImageTransform(**spec.preprocess)
    preprocess = {name: getattr(transform, name) for name in ("size", "mean", "std", "interpolation", "resize_mode")}
    terms = dict(zip(("logit_factor", "logit_offset"), map(float, encoder.logit_terms()), strict=True))
    (folder / "daliclip.json").write_text(json.dumps({"code": spec.config["code"], **preprocess, **terms}, indent=2))


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    assert spec.own
    net, tokenizer = spec.own.take().eval(), Blueprint(spec).tokenizer()
    net.load_state_dict(load_file(folder / _WEIGHTS))
    text = net.encode_text(torch.as_tensor(tokenizer(captions)))
    return Reloaded(None, net.encode_image(media.contiguous()), text, tokenizer, net)
