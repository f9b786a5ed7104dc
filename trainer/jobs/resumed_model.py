"""The model of a run that carries on: always its checkpoint's, though what it started from may have moved."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs
from trainer.jobs.resume import allowed_changes, refuse_changes
from trainer.models.image_size import set_image_size
from trainer.models.own.code import OwnModel
from trainer.models.registry import Blueprint, absolute_model_name, base_of, recorded_weights, resolve_model
from trainer.models.spec import ModelSpec, flattened
from trainer.models.weights import read_weights
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.setting import flag
from trainer.store.checkpoint import Checkpoint

log = logging.getLogger("daliclip")
# What --loss siglip adds, what a library notes about itself, and where a user's code is.
_NOT_ARCHITECTURE = {
    "code",
    "given_built",
    "image_seq_len",
    "text_model",
    "init_logit_scale",
    "init_logit_bias",
    "logit_bias",
    "transformers_version",
    "_name_or_path",
}


def resumed_blueprint(config: TrainConfig, checkpoint: Checkpoint, is_fork: bool) -> Blueprint:
    checkpoint = dataclasses.replace(checkpoint, is_trusted=config.trust_code)
    spec, before = ModelSpec.of(checkpoint), checkpoint.config
    spec.run = spec.run if is_fork else fs.absolute(config.output)  # of which the folder may be only a copy
    now = {"model": absolute_model_name(config.model), "pretrained": config.pretrained}
    renamed = {
        name: f"{flag(name)} was {getattr(before, name)} and is now {value}"
        for name, value in now.items()
        if value != getattr(before, name)
    }
    if isinstance(config.model, OwnCode) or spec.family == "own":  # before anything is imported
        refuse_changes(checkpoint, {name: renamed[name] for name in renamed.keys() - allowed_changes(config)})
    if isinstance(config.model, OwnCode) and spec.family == "own":  # only loading shows whether it is the same model
        spec.own, spec.config["code"] = OwnModel(config.model), str(config.model)
    if renamed and set(renamed) <= allowed_changes(config):
        _follow_move(config, spec, checkpoint, "; ".join(renamed.values()), "model" in renamed)
    if config.generator != before.generator and "generator" in allowed_changes(config):
        _check_generator(config.generator, before.generator, checkpoint)
    if is_fork and (config.image_size, config.max_patches) != (before.image_size, before.max_patches):
        set_image_size(spec, config.image_size, config.max_patches)
    if config.loss == "siglip":
        had = list(spec.new)
        spec.library.add_logit_bias(spec)
        if spec.new != had:
            log.info("--loss siglip: the checkpoint has no logit bias, so one is added")
    if not spec.lora:
        return Blueprint(spec, checkpoint, averaged=False)
    try:
        return base_of(spec)
    except InputError:
        # The first release noted a base's new name among the settings, but not in the model's description.
        refuse_changes(checkpoint, {name: renamed[name] for name in renamed.keys() - allowed_changes(config)})
        if not (named := _resolve_if_present(config, checkpoint)):
            raise
        _record_base(spec, named)
        return base_of(spec)


def _follow_move(config: TrainConfig, spec: ModelSpec, checkpoint: Checkpoint, change: str, is_renamed: bool) -> None:
    """Refuse a new name that provably means another model, and else point `spec` at it."""

    def refuse(reason: str) -> NoReturn:
        raise InputError(
            f"{checkpoint.folder}: {change}, but {reason}. --allow-change accepts only a model that has moved, since "
            "the run goes on with its checkpoint's. To train the other model, choose another --output."
        )

    if spec.base and _are_other_published_weights(config, spec.base):
        refuse("those are other published weights")
    if config.pretrained and not spec.base:
        refuse("this run began from random weights")
    named = _resolve_if_present(config, checkpoint)
    if named and is_renamed and not same_architecture(named.spec, spec):
        refuse("that is another architecture")
    if named and named.weights and not spec.base:
        refuse("this run began from random weights")
    original = _original_weights(spec)
    if named and original and not (named.weights and _same_tensors(_tensors(named.weights), _tensors(original))):
        refuse("those are not the weights that this run began from")
    if not (spec.lora or (named and (original or not spec.base))):  # adapters check their base as they attach
        log.warning(
            f"{change}. The two cannot be compared, and are taken for one model that has moved: the run goes on with "
            "its checkpoint's architecture and weights."
        )
    if named and named.weights:
        _record_base(spec, named)
    elif spec.lora and spec.base and config.pretrained:  # its file or folder is enough, even if --model is gone
        spec.base["pretrained"] = absolute_model_name(config.pretrained)


def _record_base(spec: ModelSpec, named: Blueprint) -> None:
    spec.base = (spec.base or {}) | (named.spec.base or {})  # a LoRA base's checksum stays


def _is_path(name: str) -> bool:
    place = name.rpartition(":")[2]
    return place.startswith(("/", ".")) or name.startswith(("local-dir:", "rwkv:")) or os.path.exists(place)


def _is_weights_file(pretrained: str) -> bool:
    return (
        "/" in pretrained or pretrained.endswith((".safetensors", ".pt", ".pth", ".bin")) or os.path.exists(pretrained)
    )


def _is_downloaded(model: str, pretrained: str | None) -> bool:
    if pretrained:
        return not _is_weights_file(pretrained)
    return model.startswith(("hf-hub:", "transformers:", "timm:")) and not _is_path(model) and ":/" not in model


def _are_other_published_weights(config: TrainConfig, base: dict[str, Any]) -> bool:
    """Two tags, or two repositories. A tag and a repository may hold the same weights."""
    now, before = (config.model, config.pretrained), (base["model"], base["pretrained"])
    if not (_is_downloaded(*now) and _is_downloaded(*before)) or bool(now[1]) != bool(before[1]):
        return False
    return (now[1] or now[0]) != (before[1] or before[0])


def _resolve_if_present(config: TrainConfig, checkpoint: Checkpoint) -> Blueprint | None:
    """None for files that are not there: a checkpoint does not need them."""
    try:
        return resolve_model(config)
    except InputError:
        is_folder = "/" in config.model or os.path.abspath(config.model) == checkpoint.config.model
        is_path = _is_path(config.model) or (is_folder and ":" not in config.model)
        paths = [config.model.rpartition(":")[2]] if is_path else []
        paths += [config.pretrained] if config.pretrained and _is_weights_file(config.pretrained) else []
        if all(map(os.path.exists, paths)):
            raise
        return None


def _original_weights(spec: ModelSpec) -> str | Checkpoint | None:
    """What the run began from, if it is still on this machine's disks."""
    if not spec.base or _is_downloaded(spec.base["model"], spec.base["pretrained"]):
        return None
    if spec.base["model"].startswith("timm:") and not spec.base["pretrained"]:
        return None  # they are in two libraries' files
    if file := spec.base["pretrained"]:
        return file if os.path.isfile(file) else None
    try:
        return recorded_weights(spec.base["model"], None)
    except InputError:
        return None


def _tensors(weights: str | Checkpoint) -> dict[str, Tensor]:
    if isinstance(weights, Checkpoint):
        return weights.weights()
    if not weights.startswith("transformers:"):
        return read_weights(weights)
    from huggingface_hub import snapshot_download

    source = weights.removeprefix("transformers:")
    folder = Path(source if os.path.isdir(source) else snapshot_download(source, allow_patterns="*.safetensors"))
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin"))
    return {name: tensor for file in files for name, tensor in read_weights(str(file)).items()}


def _same_tensors(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    shared = first.keys() & second.keys()  # formats differ in the buffers that they keep
    return bool(shared) and all(first[name].float().equal(second[name].float()) for name in shared)


def same_architecture(named: ModelSpec, stored: ModelSpec) -> bool:
    ours, theirs = flattened(named.config), flattened(stored.config)
    # Transformers spells out every field, and adds some with each version. A tag may have brought QuickGELU.
    keys = ours.keys() & theirs.keys() if stored.family == "transformers" else ours.keys() | theirs.keys()
    keys = {key for key in keys - ({("quick_gelu",)} - ours.keys()) if _NOT_ARCHITECTURE.isdisjoint(key)}
    return named.family == stored.family and all(ours.get(key) == theirs.get(key) for key in keys)


def _check_generator(now: str | None, before: str | None, checkpoint: Checkpoint) -> None:
    can_compare = now and before and os.path.isfile(now) and os.path.isfile(before)
    if now and (not before or (can_compare and not _same_tensors(read_weights(now), read_weights(before)))):
        raise InputError(
            f"--generator {now}: {checkpoint.folder} did not begin from these weights, and a resumed run keeps its "
            "own. To start from them, choose another --output."
        )
    if not can_compare:
        log.warning("another --generator has no effect: the run goes on with its checkpoint's weights")
