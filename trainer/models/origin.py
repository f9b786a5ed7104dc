"""A file of weights says nothing of activations or preprocessing, but its folder or its header may."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dali_pipe.base.errors import InputError
from dali_pipe.media.audio_transform import AudioTransform
from dali_pipe.media.image_transform import ImageTransform
from trainer.models.spec import HEADER_KEY, ModelSpec, flattened
from trainer.store.checkpoint import Damaged, open_checkpoint

log = logging.getLogger("daliclip")
_ACTIVATION = ("quick_gelu", "hidden_act")
# Sizes that position tables are resized to, choices of training, and notes that libraries leave in a configuration.
_FREE = re.compile(
    r"image_size|context_length|max_position|drop|init|logit_bias|custom_text|pretrained|hf_\w+_name"
    r"|version|name_or_path|dtype|architectures|label|^output_|return_dict"
)


def adopt_origin(spec: ModelSpec, path: str, family: Any) -> None:
    """Give `spec` the activation, preprocessing and tokenizer of the model that the file at `path` belongs to."""
    origin = _describe(path, family)
    if origin is None or (origin.family, origin.modality) != (spec.family, spec.modality):
        return  # such weights will not fit, and loading says so
    advice = "Give the folder that it belongs to as --model, without --pretrained."
    if origin.lora:
        raise InputError(f"--pretrained {path}: holds only LoRA adapters. {advice}")
    changes = _adopt_activation(spec, origin, family, f"--pretrained {path}", advice)
    size = {"size": spec.preprocess["size"]} if spec.modality == "image" else {}
    before, after = _transform(spec, spec.preprocess), _transform(spec, origin.preprocess | size)
    changes += [f"{name} {value}" for name, value in after.items() if value != before[name]]
    spec.preprocess = origin.preprocess | size
    if origin.files and origin.files != spec.files:
        spec.files = origin.files
        if size and size["size"] != origin.preprocess["size"]:
            family.resize(spec, size["size"], None)
    if changes:
        log.warning(f"{path} brings what it was trained with, in place of what --model says: {', '.join(changes)}")


def _adopt_activation(spec: ModelSpec, origin: ModelSpec, family: Any, what: str, advice: str) -> list[str]:
    """Any other difference is refused, since not all of them show in the shapes: the count of heads does not."""
    if origin.config == spec.config:
        return []
    ours, theirs = (flattened(family.full_config(each)) for each in (spec, origin))
    changes = []
    for keys in [keys for keys in theirs if keys in ours and ours[keys] != theirs[keys]]:
        name = ".".join(keys)
        if keys[-1] in _ACTIVATION:
            (spec.config[keys[0]] if len(keys) > 1 else spec.config)[keys[-1]] = theirs[keys]
            changes.append(f"{name} {theirs[keys]}")
        elif not any(map(_FREE.search, keys)):
            raise InputError(
                f"{what}: these weights do not fit the model. They were trained with {name} {theirs[keys]}, "
                f"and --model has {ours[keys]}. {advice}"
            )
    return changes


def _transform(spec: ModelSpec, preprocess: dict[str, Any]) -> dict[str, Any]:
    kind = AudioTransform if spec.modality == "audio" else ImageTransform
    return json.loads(json.dumps(dataclasses.asdict(kind(**preprocess))))


def _describe(path: str, family: Any) -> ModelSpec | None:
    for file in dict.fromkeys([Path(path), Path(os.path.realpath(path))]):
        with contextlib.suppress(Damaged):  # or no checkpoint at all
            checkpoint = open_checkpoint(file.parent, for_training=False)
            if file.name in checkpoint.state["checksums"]:
                return ModelSpec.of(checkpoint)
        if name := family.owner_of(file):
            try:
                return family.resolve(name, None)[0]
            except InputError as error:
                log.warning(f"{path} is taken as bare weights, because the files beside it are of no use: {error}")
    with (
        contextlib.suppress(SafetensorError, OSError, KeyError, ValueError, TypeError),
        safe_open(path, "pt") as stored,
    ):
        return ModelSpec(**json.loads(stored.metadata()[HEADER_KEY]))
    return None
