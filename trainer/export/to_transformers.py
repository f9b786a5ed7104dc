"""A folder that Transformers' AutoModel and AutoProcessor load."""

from pathlib import Path
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.media.image_transform import ImageTransform
from trainer.export import clip_layouts, siglip_layouts
from trainer.export.check import Reloaded, probe_image
from trainer.export.neighbours import complete_tokenizer, write_sentence_transformers
from trainer.export.tokenizers import CLIP_NAMES
from trainer.models.encoder import Encoder
from trainer.models.open_clip.files import clip_tokenizer
from trainer.models.open_clip.plain import is_plain
from trainer.models.spec import ModelSpec
from trainer.models.transformers.family import PaddingTokenizer, library


def write(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    if spec.family == "transformers":
        encoder.net.save_pretrained(folder)
        spec.write_files(folder)
    else:
        (_write_siglip if siglip_layouts.is_siglip(spec) else _write_clip)(encoder, folder)
    config = library().AutoConfig.from_pretrained(folder)
    images = _patch_settings(library().AutoImageProcessor.from_pretrained(folder))
    write_sentence_transformers(folder, config.text_config.max_position_embeddings, config.model_type != "clip", images)
    complete_tokenizer(folder)


def _patch_settings(images: Any) -> dict[str, int]:
    """SigLIP 2's processor has defaults of its own, which outrank what its image processor has stored."""
    names = ("max_num_patches", "patch_size") if hasattr(images, "max_num_patches") else ()
    return {name: getattr(images, name) for name in names}


def _pixel_settings(transform: ImageTransform) -> dict[str, Any]:
    resample = 3 if transform.interpolation == "bicubic" else 2
    return {"resample": resample, "image_mean": list(transform.mean), "image_std": list(transform.std)}


def _cropping_processor(transform: ImageTransform) -> Any:
    square, crops = dict(zip(("height", "width"), transform.shape, strict=True)), transform.resize_mode == "shortest"
    size = {"shortest_edge": transform.shape[0]} if crops else square
    return library().CLIPImageProcessor(size=size, do_center_crop=crops, crop_size=square, **_pixel_settings(transform))


def _write_siglip(encoder: Encoder, folder: Path) -> None:
    spec, transformers, config = encoder.spec, library(), siglip_layouts.config_to_transformers(encoder)
    if (transform := ImageTransform(**spec.preprocess)).resize_mode == "longest":
        raise InputError("Transformers' SigLIP has no padding resize. Export this model with --format open_clip.")
    model = transformers.SiglipModel(transformers.SiglipConfig(**config))
    model.load_state_dict(siglip_layouts.weights_to_transformers(config, encoder.weights()))
    clean = spec.config["text_cfg"].get("tokenizer_kwargs", {}).get("clean", "whitespace")
    square = dict(zip(("height", "width"), transform.shape, strict=True))
    squashing = transformers.SiglipImageProcessor(size=square, **_pixel_settings(transform))
    images = squashing if transform.resize_mode == "squash" else _cropping_processor(transform)
    for part in (model, images, siglip_layouts.converted_tokenizer(spec.library.tokenizer(spec), clean)):
        part.save_pretrained(folder)


def _write_clip(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    transform = ImageTransform(**spec.preprocess) if is_plain(spec.config) else None
    if transform is None or encoder.logit_bias is not None or transform.resize_mode == "longest":
        lack = (
            "towers like these"
            if transform is None
            else "padding resize"
            if encoder.logit_bias is None
            else "logit bias"
        )
        raise InputError(
            f"Transformers' CLIP has no {lack}, so it cannot hold this model. Export it with --format open_clip."
        )
    model = library().CLIPModel(library().CLIPConfig(**clip_layouts.config_to_transformers(spec.config)))
    model.load_state_dict(clip_layouts.weights_to_transformers(spec.config, encoder.weights()))
    context = model.config.text_config.max_position_embeddings
    for part in (model, _cropping_processor(transform), converted_clip_tokenizer(context)):
        part.save_pretrained(folder)


def converted_clip_tokenizer(context: int) -> Any:
    bpe = clip_tokenizer()
    vocabulary = {CLIP_NAMES.get(token, token): number for token, number in bpe.encoder.items()}
    return library().CLIPTokenizer(vocab=vocabulary, merges=list(bpe.bpe_ranks), model_max_length=context)


def embed_with(model: Any, processor: Any, media: Any, captions: list[str]) -> Reloaded:
    length = model.config.text_config.max_position_embeddings
    inputs = processor(
        text=captions,
        images=probe_image(),
        padding="max_length",
        truncation=True,
        max_length=length,
        return_tensors="pt",
        **_patch_settings(processor.image_processor),
    )
    output = model.eval()(
        input_ids=inputs["input_ids"], **media if isinstance(media, dict) else {"pixel_values": media}
    )
    pixels = inputs["pixel_values"][0][: inputs["spatial_shapes"].prod() if "spatial_shapes" in inputs else None]
    tokenizer = PaddingTokenizer(processor.tokenizer, length)
    return Reloaded(pixels, output.image_embeds, output.text_embeds, tokenizer, model)


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    transformers = library()
    return embed_with(
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
        media,
        captions,
    )
