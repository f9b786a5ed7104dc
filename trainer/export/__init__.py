"""Weights in the formats that people already load. Each format is a module with `write` and `reload`."""

import importlib
import re
from pathlib import Path

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.storage.transfer import output_folder
from trainer.export.check import Reference
from trainer.export.model_card import write_model_card
from trainer.models.registry import Blueprint, adapted_model, trained_model
from trainer.models.spec import ModelSpec
from trainer.models.trial_input import keep_dimensions
from trainer.settings.config import ModelSettings
from trainer.store.checkpoint import Checkpoint


def export(
    run: Path | str,
    format: str,
    output: Path | str,
    averaged: bool = True,
    base: str | None = None,
    trust_code: bool = False,
    dim: int | None = None,
    repository: str | None = None,
) -> float:
    """Write, reload and compare; only then does `output` appear. Returns the greatest difference in embeddings."""
    if repository and not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise InputError(f"--repository {repository}: expected OWNER/NAME")
    with output_folder(str(output), last="config") as folder, torch.no_grad():
        blueprint = trained_model(ModelSettings(model=str(run), pretrained=base, trust_code=trust_code))
        checkpoint = blueprint.weights if isinstance(blueprint.weights, Checkpoint) else None
        spec = ModelSpec.of(checkpoint) if checkpoint else blueprint.spec
        if format == "peft" and not spec.lora:
            raise InputError(f"{run}: was not trained with --lora-rank, so it has no adapter. Choose another --format.")
        if format not in (formats := spec.library.FORMATS):
            raise InputError(f"--format {format} cannot hold this model. Export it with --format {formats[0]}.")
        if spec.preprocess.get("max_patches") and format not in (formats[0], "peft"):
            raise InputError(f"--format {format} takes only squares. Export this model with --format {formats[0]}.")
        blueprint = Blueprint(spec, blueprint.weights, averaged, dim=dim)
        # The reference is the model as it was trained, so that a mistake in merging would show.
        if checkpoint and spec.lora:
            adapters = checkpoint.weights(averaged, but=checkpoint.task_weights)
            encoder = keep_dimensions(adapted_model(ModelSpec.of(checkpoint), adapters), dim)
        else:
            encoder = blueprint.build()
        reference = Reference(encoder, blueprint.tokenizer())
        if spec.lora and format != "peft":
            encoder = blueprint.build()
        target = importlib.import_module(f"trainer.export.to_{format}")
        target.write(encoder, folder)
        media = reference.input if format == "peft" and spec.family != "transformers" else reference.native_input
        difference = reference.compare(target.reload(folder, encoder.spec, media, reference.captions))
        if format == "open_clip":
            target.name_for_the_hub(folder, spec, repository)
        if format in ("open_clip", "transformers"):
            write_model_card(folder, format, spec, checkpoint, repository)
    return difference
