"""From what --model says to a model, its tokenizer and its weights."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.storage import fs
from dali_pipe.storage.cache import local_copy
from trainer.models.encoder import Encoder
from trainer.models.image_size import check_image_passes, check_patch_fits, set_image_size
from trainer.models.origin import adopt_origin
from trainer.models.spec import ModelSpec, family_of
from trainer.models.trial_input import keep_dimensions
from trainer.models.weights import describe_positions, is_position_table, without_prefix
from trainer.settings.config import ModelSettings
from trainer.settings.own_code import PREFIX, OwnCode
from trainer.store.bucket import checkpoints_at
from trainer.store.checkpoint import Checkpoint, Damaged, find_checkpoint, open_checkpoint
from trainer.store.dependencies import kept_copy
from trainer.store.run_folder import STATE, RunFolder, names_best

# By the start of --model. All other names are open_clip's.
_FAMILIES = {PREFIX: "own", "timm:": "composed", "transformers:": "transformers", "RWKV-CLIP": "rwkv", "rwkv:": "rwkv"}
_MARKS = (("local-dir", "open_clip_config.json"), ("transformers", "config.json"), ("transformers", "modules.json"))


@dataclass
class Blueprint:
    """A model that is known but not yet built. Its weights are a file, a checkpoint, or nothing."""

    spec: ModelSpec
    weights: str | Checkpoint | None = None
    averaged: bool = True  # take a checkpoint's moving average, if it has one
    keeps_positions: tuple[str, ...] = ()  # the towers whose position table nobody has asked to resize
    dim: int | None = None

    def tokenizer(self) -> Tokenizer:
        return self.spec.library.tokenizer(self.spec)

    def build(self) -> Encoder:
        """The model with its weights. A checkpoint's adapters come merged."""
        check_patch_fits(self.spec)
        family = self.spec.library
        encoder = family.build(
            self.spec, from_scratch=self.weights is None and torch.get_default_device().type != "meta"
        )
        if isinstance(self.weights, str):
            stored = without_prefix(family.read_file(encoder, self.weights), encoder.weights())
            self._check_nothing_shrinks(encoder, stored)
            encoder.load_weights(stored, self.weights.removeprefix("transformers:"))
            self.spec.stored_positions = describe_positions(stored)
        elif self.weights is not None:
            _load_checkpoint(encoder, self.weights, self.averaged)
        check_image_passes(encoder)
        return keep_dimensions(encoder, self.dim)

    def _check_nothing_shrinks(self, encoder: Encoder, stored: dict[str, torch.Tensor]) -> None:
        for name, table in encoder.weights().items():
            given, tower = stored.get(name, table), encoder.tower_of(name)
            is_longer = given.numel() > table.numel() and given.shape[-1:] == table.shape[-1:]
            if is_position_table(name) and is_longer and tower in self.keeps_positions:
                setting = "--context-length" if tower == "text" else "--image-size"
                raise InputError(
                    f"{self.weights}: {name} has {given.shape[-2]} positions, and this model has {table.shape[-2]}. "
                    f"Give the size that these weights were trained for as {setting}, or another one to resize them."
                )


def absolute_model_name(name: str) -> str:
    """The same model from any working directory."""
    if isinstance(name, OwnCode) or fs.is_remote(name):
        return name
    if name.startswith("timm:") and "+transformers:" in name:
        image, joined, text = name.partition("+transformers:")
        return f"{absolute_model_name(image)}+{absolute_model_name(joined[1:] + text)}"
    scheme, colon, path = name.rpartition(":")
    return f"{scheme}{colon}{os.path.abspath(path)}" if scheme != "hf-hub" and os.path.exists(path) else name


def _with_scheme(name: str) -> str:
    """A bare folder is recognised by the files that its library writes."""
    for scheme, file in _MARKS:
        if os.path.isfile(os.path.join(name, file)) and not RunFolder.is_one(os.listdir(name)):
            return f"{scheme}:{name}"
    return name


def _downloaded(name: str) -> str:
    """A model's folder at a URL. A run's checkpoint is fetched when it is opened."""
    scheme = next((prefix for prefix in ("local-dir:", "transformers:", "rwkv:") if name.startswith(prefix)), "")
    place = name.removeprefix(scheme).rstrip("/")
    if not fs.is_remote(place) or (not scheme and checkpoints_at(place)):
        return name
    if not scheme and not {file for _, file in _MARKS} & {*fs.children(place)}:
        raise InputError(f"--model {name}: is neither a run that has a checkpoint nor a model's folder")
    return scheme + local_copy(place)


def open_run(run: Path | str, base: str | None, trust_code: bool) -> Checkpoint:
    """A run's checkpoint. `base` is what --pretrained says: where a LoRA run's base is now."""
    checkpoint = dataclasses.replace(find_checkpoint(run), is_trusted=trust_code)
    if base and not checkpoint.state["model"]["lora"]:
        raise InputError(f"--pretrained has no effect: {run} brings its own weights")
    return checkpoint.with_base_at(absolute_model_name(base)) if base else checkpoint


def resolve_model(settings: ModelSettings) -> Blueprint:
    name, pretrained = absolute_model_name(settings.model), settings.pretrained
    if pretrained and (os.path.isfile(pretrained) or os.path.isdir(_with_scheme(name))):
        pretrained = absolute_model_name(os.fspath(pretrained))
    urls = {key: value for key, value in (("model", name), ("pretrained", pretrained)) if fs.is_remote(value or "")}
    name = _with_scheme(_downloaded(name))
    if os.path.isdir(name) or fs.is_remote(name) or names_best(Path(name)):
        checkpoint = open_run(name, pretrained, settings.trust_code)
        blueprint, name = Blueprint(ModelSpec.of(checkpoint), checkpoint), checkpoint.place
        urls.pop("model", None)
        blueprint.spec.lora, blueprint.spec.new = None, []
    else:
        if pretrained and (
            checkpoints_at(pretrained)
            if fs.is_remote(pretrained)
            else os.sep in pretrained and os.path.isdir(pretrained) or RunFolder(pretrained).checkpoints()
        ):
            raise InputError(
                f"--pretrained {pretrained}: a run or a model's folder goes to --model, without --pretrained"
            )
        pretrained = pretrained and local_copy(pretrained)
        family = next((family for prefix, family in _FAMILIES.items() if name.startswith(prefix)), "open_clip")
        blueprint = Blueprint(*family_of(family).resolve(name, pretrained))
        if pretrained and os.path.isfile(pretrained):
            adopt_origin(blueprint.spec, pretrained, family_of(family))
    spec = blueprint.spec
    spec.base = {"model": str(name), "pretrained": pretrained} | urls if blueprint.weights else None
    sizes = {"media": settings.image_size, "text": settings.context_length}
    blueprint.keeps_positions = tuple(tower for tower, size in sizes.items() if not size)
    _apply_changes(settings, spec, is_new_composition=name.startswith("timm:"))
    return blueprint


def trained_model(settings: ModelSettings) -> Blueprint:
    """For every use but training, where random weights would give results that only look like some."""
    blueprint = resolve_model(settings)
    if blueprint.weights is None and not blueprint.spec.own:  # a user's model may load weights itself
        raise InputError(
            f"--model {settings.model}: has random weights. Give --pretrained, or a run folder as --model."
        )
    if blueprint.spec.has_random_projections:
        raise InputError(f"--model {settings.model}: has random projections. Train it, and give the run folder.")
    return blueprint


def _apply_changes(settings: ModelSettings, spec: ModelSpec, is_new_composition: bool) -> None:
    set_image_size(spec, settings.image_size, settings.max_patches)
    for name_of_flag, statistic in (("--image-mean", "mean"), ("--image-std", "std")):
        if values := getattr(settings, f"image_{statistic}"):
            if spec.modality != "image":
                raise InputError(f"{name_of_flag} has no effect on an audio model")
            spec.preprocess[statistic] = list(values)
            if processor := spec.files.get("preprocessor_config.json"):  # which an export takes along
                changed = json.loads(processor) | {f"image_{statistic}": values, "do_normalize": True}
                spec.files["preprocessor_config.json"] = json.dumps(changed, indent=2).encode()
    if settings.quick_gelu:
        if spec.family != "open_clip":
            raise InputError("--quick-gelu has no effect: it is for open_clip's models")
        spec.config["quick_gelu"] = True
    if settings.embed_dim:
        if not is_new_composition:
            raise InputError("--embed-dim has no effect: it is for a new timm:NAME+transformers:ID model")
        spec.config["embed_dim"] = settings.embed_dim
    if settings.audio_fill:
        if spec.modality != "audio":
            raise InputError("--audio-fill has no effect on an image model")
        spec.preprocess["audio_fill"] = settings.audio_fill
    spec.library.resize(spec, None, settings.context_length)


def base_of(spec: ModelSpec) -> Blueprint:
    """The pretrained model under a LoRA checkpoint's adapters."""
    assert spec.base
    try:
        model, pretrained = spec.base["model"], spec.base["pretrained"]
        if pretrained and (copy := kept_copy(spec.run, pretrained)):
            pretrained = f"{copy}/{Path(pretrained).name}" if pretrained.endswith(".safetensors") else copy
        return Blueprint(spec, _base_weights(kept_copy(spec.run, model) or model, pretrained, spec.own is not None))
    except InputError as error:
        raise InputError(
            f"this LoRA run holds only adapters, and needs its base model. {str(error).rstrip('.')}. "
            "If the base has moved, give its new place as --pretrained."
        ) from error


def checkpoints_needed(name: str, weights: str | Checkpoint | None) -> Iterator[tuple[str, Checkpoint]]:
    """Those that these weights lie in or, as adapters, build on. Each comes with the name that it is known by."""
    if isinstance(weights, str) and Path(weights).with_name(STATE).is_file():
        with contextlib.suppress(Damaged):
            yield name, open_checkpoint(Path(weights).parent.resolve(), for_training=False)
    elif isinstance(weights, Checkpoint):
        yield name, weights
        if (spec := ModelSpec.of(weights)).lora and spec.base:
            base = base_of(spec).weights
            yield from checkpoints_needed(name_of_base(spec, base), base)


def name_of_base(spec: ModelSpec, weights: str | Checkpoint | None) -> str:
    """A base that is a LoRA run too passes `pretrained` on to its own base."""
    assert spec.base
    inner = ModelSpec.of(weights) if isinstance(weights, Checkpoint) else None
    is_passed_on = inner and inner.lora and inner.base and inner.base["pretrained"] == spec.base["pretrained"]
    return spec.base["model"] if is_passed_on else spec.base["pretrained"] or spec.base["model"]


def _base_weights(model: str, pretrained: str | None, trust_code: bool) -> str | Checkpoint:
    """The run describes the model itself, so a file or folder in `pretrained` is enough, even if `model` is gone."""
    is_lora_run = pretrained and os.path.isdir(_with_scheme(model)) and ModelSpec.of(find_checkpoint(Path(model))).lora
    if pretrained and not is_lora_run:
        if (stat := fs.stat(pretrained)) and not stat.is_folder and not pretrained.endswith("/best"):
            return local_copy(pretrained)
        if ":" in pretrained or os.sep in pretrained:  # a tag has neither
            model, pretrained = pretrained, None
    if (weights := recorded_weights(model, pretrained, trust_code)) is None:
        raise InputError(f"{model} has no weights")
    return weights


def recorded_weights(model: str, pretrained: str | None, trust_code: bool = False) -> str | Checkpoint | None:
    """For names that come from a checkpoint and not from the user, and so must never be imported."""
    if model.startswith(PREFIX):
        raise InputError(f"{pretrained or model}: no such file")
    return resolve_model(ModelSettings(model=model, pretrained=pretrained, trust_code=trust_code)).weights


def _load_checkpoint(encoder: Encoder, checkpoint: Checkpoint, averaged: bool) -> None:
    stored = checkpoint.weights(averaged, but=checkpoint.task_weights)
    spec = ModelSpec.of(checkpoint)
    if spec.lora:
        from trainer.models.lora import merged_weights

        stored = merged_weights(adapted_model(spec, stored))
    encoder.spec.stored_positions = spec.stored_positions if spec.lora else describe_positions(stored)
    encoder.load_weights(stored, str(checkpoint.folder))


def adapted_model(spec: ModelSpec, adapters: dict[str, torch.Tensor]) -> Encoder:
    """A LoRA checkpoint's base with its adapters in place."""
    from trainer.models.lora import attach_adapters

    encoder = base_of(spec).build()
    attach_adapters(encoder)
    weights = encoder.weights()
    with torch.no_grad():
        for name, tensor in adapters.items():
            weights[name].copy_(tensor)
    return encoder
