"""A folder that open_clip loads as local-dir:FOLDER, or from the hub."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dali_pipe.errors import InputError
from trainer.export import clip_layouts
from trainer.export.check import CAPTIONS, Reloaded, probe_image
from trainer.models.encoder import Encoder
from trainer.models.open_clip_family import write_config
from trainer.models.spec import ModelSpec


def write(encoder: Encoder, folder: Path) -> None:
    spec, weights = encoder.spec, encoder.weights()
    if spec.family == "transformers":
        spec = ModelSpec("open_clip", clip_layouts.config_to_open_clip(spec.config), spec.preprocess)
        weights = clip_layouts.weights_to_open_clip(spec.config, weights)
    elif spec.family != "open_clip":
        raise InputError(f"open_clip has no towers like this model's. Export it with --format {spec.family}.")
    spec.write_files(folder)
    write_config(spec, folder)
    save_file(
        {name: tensor.detach().contiguous() for name, tensor in weights.items()}, folder / "open_clip_model.safetensors"
    )


def reload(folder: Path, spec: ModelSpec, media: Any) -> Reloaded:
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", require_pretrained=True)
    text = model.eval().encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(CAPTIONS))
    if spec.modality == "audio":
        return Reloaded(None, model.encode_audio(media), text)
    return Reloaded(transform(probe_image()), model.encode_image(media), text)
