"""daliclip merge: the weighted mean of models' weights, as a checkpoint with no optimizer."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.storage.transfer import output_folder
from trainer.data.opening import plain_transform
from trainer.jobs.resumed_model import same_architecture
from trainer.models.registry import Blueprint, base_of, trained_model
from trainer.models.spec import ModelSpec
from trainer.settings.config import ModelSettings, SourceSettings, TrainConfig
from trainer.settings.passes import MergeSettings
from trainer.settings.stored import settings_of
from trainer.store.checkpoint import Checkpoint, write_checkpoint
from trainer.store.run_folder import STATE, RunFolder

_RELATED = 0.5  # the cosine of two models' weights; those that were initialised apart have about 0


def _base(name: str, run: Blueprint) -> tuple[str, Blueprint]:
    spec = ModelSpec.of(run.weights) if isinstance(run.weights, Checkpoint) else run.spec
    if not (isinstance(run.weights, Checkpoint) and spec.base) or spec.has_random_projections:
        raise InputError(f"{name}: is no fine-tune of a whole pretrained model. Give the models to merge it with.")
    try:
        weights = base_of(spec).weights
    except InputError as error:
        reason = str(error.__cause__).rstrip(".")
        raise InputError(f"{name}: its base is gone. {reason}. Give it as a second model: merge RUN BASE.") from error
    return spec.base["pretrained"] or spec.base["model"], Blueprint(dataclasses.replace(spec, lora=None), weights)


def _check_alike(first: Blueprint, other: Blueprint, names: str) -> None:
    def describe(blueprint: Blueprint) -> dict[str, object]:
        transform = plain_transform(blueprint.spec, SourceSettings())
        pixels = {name: repr(tuple(of) if isinstance(of, list) else of) for name, of in vars(transform).items()}
        return {"tokenizer": TokenCodec(blueprint.tokenizer()).fingerprint} | pixels | {"pixel_range": None}

    if not same_architecture(first.spec, other.spec) or not same_architecture(other.spec, first.spec):
        raise InputError(f"{names}: are different architectures, or have other input sizes, and cannot be averaged")
    ours, theirs = describe(first), describe(other)
    if odd := [name for name in ours if ours[name] != theirs.get(name)]:
        raise InputError(f"{names}: differ in their {odd[0]}, so their weights mean different things")


def _tensors(blueprint: Blueprint, task_weights: list[str]) -> dict[str, Tensor]:
    """With any adapters merged."""
    encoder, run = blueprint.build(), blueprint.weights
    new = () if isinstance(run, Checkpoint) else blueprint.spec.new  # what a base lacks has no say
    tensors = {name: tensor.detach() for name, tensor in encoder.weights().items() if name not in new}
    return tensors | (run.weights(blueprint.averaged, only=task_weights) if isinstance(run, Checkpoint) else {})


def _mean(models: list[tuple[str, Blueprint]], shares: list[float], task_weights: list[str]) -> dict[str, Tensor]:
    """One model is in memory at a time, beside the sums."""
    means: dict[str, Tensor] = {}
    totals: dict[str, float] = {}
    for (model, blueprint), share in zip(models, shares, strict=True):
        tensors = _tensors(blueprint, task_weights)
        shared = sorted(tensors.keys() & means.keys())
        odd = [name for name in tensors.keys() ^ means.keys() if means and name not in ("logit_bias", *task_weights)]
        if odd := odd + [name for name in shared if tensors[name].shape != means[name].shape]:
            raise InputError(f"{models[0][0]} and {model}: are different architectures; see {min(odd)}")
        matrices = [(tensors[name].flatten(), means[name].flatten()) for name in shared if means[name].ndim == 2]
        cosines = [torch.cosine_similarity(new.float(), mean.float(), dim=0) for new, mean in matrices]
        if cosines and torch.stack(cosines).median() < _RELATED:
            raise InputError(
                f"{model} and {models[0][0]}: did not begin from the same weights, so their mean is useless"
            )
        for name, tensor in tensors.items():
            totals[name] = totals.get(name, 0) + share
            if name not in means:
                means[name] = tensor.contiguous().clone()
            elif share and tensor.is_floating_point():
                means[name].lerp_(tensor.to(means[name].dtype), share / totals[name])
    return means


def _state(runs: list[Checkpoint], name: str) -> dict[str, Any]:
    """The first run's, so that `eval` still knows its columns and what it was trained on."""
    if runs:
        unlike = ("checksums", "model", "version")
        return {key: value for key, value in runs[0].state.items() if key not in unlike}
    config = settings_of(TrainConfig(model=name, train_data=("synthetic",), output="", steps=1))
    return {"step": 0, "skipped_batches": 0, "sources": [], "facts": {}, "task_weights": [], "config": config}


def merge(settings: MergeSettings) -> str:
    models = [
        (name, trained_model(ModelSettings(model=name, trust_code=settings.trust_code))) for name in settings.models
    ]
    models += [_base(*models[0])] if len(models) == 1 else []
    shares = list(settings.weights or [1.0] * len(models))
    if len(shares) != len(models) or not sum(shares):
        raise InputError(f"--weights: give one for each of the {len(models)} models, and not all 0")
    shares = [share / math.fsum(shares) for share in shares]
    for name, blueprint in models:
        blueprint.averaged = settings.ema
        _check_alike(models[0][1], blueprint, f"{models[0][0]} and {name}")
    runs = [blueprint.weights for _, blueprint in models if isinstance(blueprint.weights, Checkpoint)]
    if (
        len(
            {
                (of.settings["task"], str(of.metadata.get("classes")))
                for of in runs
                if of.settings["task"] != "contrastive"
            }
        )
        > 1
    ):
        raise InputError(f"{' and '.join(settings.models)}: were trained for different tasks or classes")
    state = _state(runs, settings.models[0])
    state["merged"] = [
        {"step": getattr(of.weights, "step", None), "share": share}
        for (_, of), share in zip(models, shares, strict=True)
    ]
    spec = max((blueprint.spec for _, blueprint in models), key=lambda spec: spec.usual_loss == "siglip")
    base = ModelSpec.of(runs[0]).base if runs else spec.base
    stored = dataclasses.replace(spec, base=base, lora=None, new=[]).stored()
    with output_folder(settings.output, last=STATE) as folder:
        means = _mean(models, shares, state["task_weights"])
        written = write_checkpoint(RunFolder(folder.with_name("run")), state, stored, {"model": means})
        written.replace(folder)
    parts = (f"{share:.3g} x {name}" for (name, _), share in zip(models, shares, strict=True))
    return f"wrote {settings.output}: {' + '.join(parts)}"
