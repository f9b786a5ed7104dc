"""Weights in the formats that people already load. Each format is a module with `write` and `reload`."""

import importlib
import tempfile
from pathlib import Path

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs, transfer
from trainer.export.check import Reference
from trainer.models.registry import Blueprint, adapted_model, open_run
from trainer.models.spec import ModelSpec


def export(
    run: Path | str,
    format: str,
    output: Path | str,
    averaged: bool = True,
    base: str | None = None,
    trust_code: bool = False,
) -> float:
    """Write, reload and compare; only then does `output` appear. Returns the greatest difference in embeddings."""
    if fs.is_remote(url := str(output).rstrip("/")):
        if fs.children(url):
            raise InputError(f"--output {url}: exists and is not an empty folder")
        with tempfile.TemporaryDirectory() as scratch:
            difference = export(run, format, folder := Path(scratch, "export"), averaged, base, trust_code)
            for file in sorted(folder.iterdir(), key=lambda file: "config" in file.name):  # which makes it a model
                transfer.upload(file, f"{url}/{file.name}")
        return difference
    if (output := Path(output)).exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output}: exists and is not an empty folder")
    checkpoint = open_run(run, base, trust_code)
    spec = ModelSpec.of(checkpoint)
    if format == "peft" and not spec.lora:
        raise InputError(f"{run}: was not trained with --lora-rank, so it has no adapter. Choose another --format.")
    if format not in (formats := spec.library.FORMATS):
        raise InputError(f"--format {format} cannot hold this model. Export it with --format {formats[0]}.")
    blueprint = Blueprint(spec, checkpoint, averaged)
    tokenizer = blueprint.tokenizer()
    # The reference is the model as it was trained, so that a mistake in merging would show.
    encoder = (
        adapted_model(ModelSpec.of(checkpoint), checkpoint.weights(averaged, but=checkpoint.task_weights))
        if spec.lora
        else blueprint.build()
    )
    reference = Reference(encoder, tokenizer)
    if spec.lora and format != "peft":
        encoder = blueprint.build()

    target = importlib.import_module(f"trainer.export.to_{format}")
    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.absolute().parent) as scratch,
        torch.no_grad(),
    ):
        folder = Path(scratch) / "export"
        folder.mkdir()
        target.write(encoder, folder)
        media = reference.input if format == "peft" else reference.native_input
        difference = reference.compare(target.reload(folder, encoder.spec, media, reference.captions))
        for path in folder.iterdir():  # safetensors ignores the umask
            path.chmod(folder.stat().st_mode & 0o666)
        folder.replace(output)
    return difference
