"""A folder that open_clip loads as local-dir:FOLDER, or from the hub."""

import dataclasses
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from dali_pipe.base.errors import InputError
from trainer.export import clip_layouts, siglip_layouts
from trainer.export.check import Reloaded, probe_image
from trainer.export.model_card import is_on_hub, published_base
from trainer.export.neighbours import complete_tokenizer
from trainer.export.tokenizers import tokenizer_difference
from trainer.models.encoder import Encoder
from trainer.models.open_clip.family import CONFIG_FILE, write_config
from trainer.models.registry import Blueprint
from trainer.models.spec import ModelSpec
from trainer.models.transformers.family import PROCESSOR_FILE, library
from trainer.models.transformers.towers import POOLS_GREATEST_ID

log = logging.getLogger("daliclip")


def write(encoder: Encoder, folder: Path) -> None:
    spec, weights = encoder.spec, encoder.weights()
    if spec.family == "transformers":
        source, spec = spec, _in_open_clips_terms(spec)
        if source.config["model_type"] == "clip":
            weights = clip_layouts.weights_to_open_clip(spec.config, weights)
        else:
            weights = siglip_layouts.weights_to_open_clip(source.config, weights)
    elif spec.family == "composed":
        spec = _composed_in_open_clips_terms(encoder)
        weights = encoder.net.state_dict()
    spec.write_files(folder)
    write_config(spec, folder)
    complete_tokenizer(folder)
    header = dataclasses.replace(
        spec, config=_with_names(spec.config, lambda name: name if is_on_hub(name) else ".")
    ).header()
    save_file(
        {name: tensor.detach().contiguous().clone() for name, tensor in weights.items()},
        folder / "open_clip_model.safetensors",
        header,
    )


def _in_open_clips_terms(source: ModelSpec) -> ModelSpec:
    """A Transformers model. It takes its tokenizer along, unless open_clip's own gives the same ids."""
    is_clip = source.config["model_type"] == "clip"
    config = (clip_layouts if is_clip else siglip_layouts).config_to_open_clip(source.config)
    spec = ModelSpec("open_clip", config, source.preprocess)
    if not is_clip or tokenizer_difference(Blueprint(source).tokenizer(), Blueprint(spec).tokenizer()):
        spec.files = {name: content for name, content in source.files.items() if name != PROCESSOR_FILE}
        # For a local folder open_clip ignores this name, and reads the files beside the configuration.
        spec.config["text_cfg"]["hf_tokenizer_name"] = "."
        # Added tokens have ids above the end token's, which open_clip would find by its being the greatest.
        if is_clip and (end := source.config["text_config"]["eos_token_id"]) != POOLS_GREATEST_ID:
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


def _with_names(config: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    text = config.get("text_cfg", {})
    names = {key: rename(text[key]) for key in ("hf_tokenizer_name", "hf_model_name") if text.get(key)}
    return config | {"text_cfg": text | names} if names else config


def name_for_the_hub(folder: Path, source: ModelSpec, repository: str | None) -> None:
    """From the hub, open_clip fetches a tokenizer and a text model's configuration by name, and not from the folder."""
    stored = json.loads((folder / CONFIG_FILE).read_bytes())
    text = stored["model_cfg"].get("text_cfg", {})
    if text.get("hf_model_name") and not is_on_hub(text["hf_model_name"]) and repository:
        config = library().AutoConfig.from_pretrained(text["hf_model_name"])
        config.name_or_path, text["hf_model_name"] = "", repository
        config.save_pretrained(folder)
    if text.get("hf_tokenizer_name") and not is_on_hub(text["hf_tokenizer_name"]):
        origin = text.get("hf_model_name") or ("" if source.family == "open_clip" else published_base(source))
        is_cleaned_here = "PreTrainedTokenizerFast" in (folder / "tokenizer_config.json").read_text("utf-8")
        text["hf_tokenizer_name"] = repository or (origin if is_on_hub(origin) and not is_cleaned_here else ".")
    if local := [
        name for key in ("hf_tokenizer_name", "hf_model_name") if (name := text.get(key)) and not is_on_hub(name)
    ]:
        log.warning(f"this folder loads as local-dir:, but names {local[-1]!r}. For hf-hub:, export with --repository.")
    (folder / CONFIG_FILE).write_text(json.dumps(stored, indent=2))


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    import open_clip

    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", require_pretrained=True)
    tokenizer = open_clip.get_tokenizer(f"local-dir:{folder}")
    text = model.eval().encode_text(tokenizer(captions))
    if spec.modality == "audio":
        return Reloaded(None, model.encode_audio(media), text, tokenizer, model)
    if most := spec.preprocess.get("max_patches"):
        from open_clip.transform import PreprocessCfg, naflex_eval_transform_v2

        transform = naflex_eval_transform_v2(PreprocessCfg(**model.visual.preprocess_cfg))
        patches = transform(most, spec.preprocess["patch_size"])(probe_image())["patches"]
        return Reloaded(patches, model.encode_image(media), text, tokenizer, model)
    return Reloaded(transform(probe_image()), model.encode_image(media), text, tokenizer, model)
