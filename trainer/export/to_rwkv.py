"""RWKV-CLIP's published layout: a bare state dict. The configuration beside it is for daliclip."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.export.check import Reloaded
from trainer.models.encoder import Encoder
from trainer.models.registry import resolve_model
from trainer.models.spec import ModelSpec
from trainer.settings.config import ModelSettings


def write(encoder: Encoder, folder: Path) -> None:
    torch.save({name: tensor.detach() for name, tensor in encoder.weights().items()}, folder / "model.pt")
    (folder / "rwkv.json").write_text(json.dumps(encoder.spec.config, indent=2))


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    blueprint = resolve_model(ModelSettings(model=f"rwkv:{folder / 'rwkv.json'}", pretrained=str(folder / "model.pt")))
    encoder, tokenizer = blueprint.build().eval(), blueprint.tokenizer()
    text = encoder.encode_text(tokenizer(captions), np.empty(0))
    return Reloaded(None, encoder.encode_media(media), text, tokenizer, encoder.net)
