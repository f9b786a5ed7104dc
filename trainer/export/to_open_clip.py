"""A folder that open_clip loads as local-dir:FOLDER, or from the hub."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dali_pipe.base.errors import InputError
from trainer.export import clip_layouts
from trainer.export.check import Reloaded, probe_image
from trainer.export.tokenizers import tokenizer_difference
from trainer.models.encoder import Encoder
from trainer.models.open_clip.family import write_config
from trainer.models.registry import Blueprint
from trainer.models.spec import ModelSpec
from trainer.models.transformers.family import PROCESSOR_FILE
from trainer.models.transformers.towers import POOLS_GREATEST_ID


def write(encoder: Encoder, folder: Path) -> None:
    spec, weights = encoder.spec, encoder.weights()
    if spec.family == "transformers":
        spec = _in_open_clips_terms(spec)
        weights = clip_layouts.weights_to_open_clip(spec.config, weights)
    elif spec.family == "composed":
        spec = _composed_in_open_clips_terms(encoder)
        weights = encoder.net.state_dict()
    spec.write_files(folder)
    write_config(spec, folder)
    save_file(
        {name: tensor.detach().contiguous().clone() for name, tensor in weights.items()},
        folder / "open_clip_model.safetensors",
        spec.header(),
    )


def _in_open_clips_terms(source: ModelSpec) -> ModelSpec:
    """A Transformers CLIP. It takes its tokenizer along, unless open_clip's own gives the same ids."""
    spec = ModelSpec("open_clip", clip_layouts.config_to_open_clip(source.config), source.preprocess)
    if tokenizer_difference(Blueprint(source).tokenizer(), Blueprint(spec).tokenizer()):
        spec.files = {name: content for name, content in source.files.items() if name != PROCESSOR_FILE}
        # For a local folder open_clip ignores this name, and reads the files beside the configuration.
        spec.config["text_cfg"]["hf_tokenizer_name"] = "."
        # Added tokens have ids above the end token's, which open_clip would find by its being the greatest.
        if (end := source.config["text_config"]["eos_token_id"]) != POOLS_GREATEST_ID:
            spec.config["text_cfg"] |= {"pool_type": "eos", "eos_id": end}
    return spec


def _composed_in_open_clips_terms(encoder: Encoder) -> ModelSpec:
    from open_clip.hf_configs import arch_dict

    source, config = encoder.spec, encoder.spec.config
    kind, width = config["text_config"]["model_type"], encoder.net.visual.head.proj.in_features
    if kind not in arch_dict or width != encoder.net.visual.trunk.num_features:
        tower = f"a {kind} text tower" if kind not in arch_dict else f"{config['image_model']} with its hidden layer"
        raise InputError(f"open_clip cannot build {tower}. Export this model with --format onnx.")
    vision = {"timm_model_name": config["image_model"], "timm_model_kwargs": config["image_arguments"]}
    vision |= {"timm_pool": "", "timm_proj": "linear", "image_size": source.preprocess["size"]}
    text = {
        "hf_model_name": config["text_model"],
        "hf_model_pretrained": False,
        "hf_tokenizer_name": ".",
        "hf_pooler_type": "mean_pooler" if config["pooling"] == "mean" else "cls_last_hidden_state_pooler",
        "hf_proj_type": "linear",
        "context_length": config["context_length"],
    }
    model = {"embed_dim": config["embed_dim"], "custom_text": True, "vision_cfg": vision, "text_cfg": text}
    bias = {"init_logit_bias": -10.0} if config["logit_bias"] else {}
    return ModelSpec("open_clip", model | bias, source.preprocess, files=source.files)


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", require_pretrained=True)
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    text = model.eval().encode_text(tokenizer(captions))
    if spec.modality == "audio":
        return Reloaded(None, model.encode_audio(media), text, tokenizer, model)
    return Reloaded(transform(probe_image()), model.encode_image(media), text, tokenizer, model)
