"""CLIP and SigLIP models from Hugging Face Transformers, run by that library's own code."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_pipe.errors import InputError
from dali_pipe.hashing import digest
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec, saved_files
from trainer.models.tower import Tower
from trainer.models.weights import read_weights
from trainer.runtime.extras import import_extra, needing_extra

PROCESSOR_FILE = "preprocessor_config.json"
_FILTERS = {2: "bilinear", 3: "bicubic"}


def library() -> Any:
    transformers = import_extra("transformers", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def resolve(name: str, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    transformers, source = library(), name.removeprefix("transformers:")
    try:
        config = transformers.AutoConfig.from_pretrained(source)
        if config.model_type not in ("clip", "siglip"):
            raise InputError(f"{source}: is a {config.model_type} model; from Transformers, CLIP and SigLIP work")
        with needing_extra("transformers"):  # for SigLIP's tokenizer
            processor = transformers.AutoProcessor.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise InputError(f"--model {name}: cannot be loaded: {str(error).splitlines()[0]}") from error
    if pretrained and not os.path.isfile(pretrained):
        raise InputError(f"--pretrained {pretrained}: no such file")
    files = saved_files(processor.tokenizer, processor.image_processor)
    preprocess = _preprocess(source, json.loads(files[PROCESSOR_FILE]), config.vision_config.image_size)
    stored = json.loads(config.to_json_string(use_diff=False)) | {"dtype": "float32", "_name_or_path": ""}
    return ModelSpec("transformers", stored, preprocess, files=files), pretrained or name


def owner_of(file: Path) -> str | None:
    is_own = file.name in ("model.safetensors", "pytorch_model.bin") and file.with_name("config.json").is_file()
    return f"transformers:{file.parent}" if is_own else None


def full_config(spec: ModelSpec) -> dict[str, Any]:
    return spec.config


def _preprocess(source: str, processor: dict[str, Any], size: int) -> dict[str, Any]:
    sides = {value for value in processor["size"].values() if value}
    if sides != {size} or processor["resample"] not in _FILTERS:
        raise InputError(
            f"{source}: cannot resize to {processor['size']} with filter {processor['resample']} as its processor does"
        )
    normalises = processor.get("do_normalize", True)
    return {
        "size": size,
        "mean": processor["image_mean"] if normalises else [0, 0, 0],
        "std": processor["image_std"] if normalises else [1, 1, 1],
        "interpolation": _FILTERS[processor["resample"]],
        "resize_mode": "shortest" if processor["size"].get("shortest_edge") else "squash",
    }


def resize(spec: ModelSpec, image_size: int | None, context_length: int | None) -> None:
    if image_size:
        spec.config["vision_config"]["image_size"] = image_size
        processor = json.loads(spec.files[PROCESSOR_FILE])
        for name in {"size", "crop_size"} & set(processor):
            processor[name] = {side: image_size for side, value in (processor[name] or {}).items() if value} or None
        spec.files[PROCESSOR_FILE] = json.dumps(processor, indent=2).encode()
    if context_length:
        spec.config["text_config"]["max_position_embeddings"] = context_length
        settings = json.loads(spec.files["tokenizer_config.json"]) | {"model_max_length": context_length}
        spec.files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()


def has_logit_bias(spec: ModelSpec) -> bool:
    return spec.config["model_type"] == "siglip"


def add_logit_bias(spec: ModelSpec) -> None:
    if not has_logit_bias(spec):
        raise InputError("--loss siglip needs a logit bias, and Transformers' CLIP has no place for one")


def model_config(spec: ModelSpec) -> Any:
    return library().CONFIG_MAPPING[spec.config["model_type"]].from_dict(json.loads(json.dumps(spec.config)))


class PaddingTokenizer:
    """Always pads to the full context: SigLIP attends to its padding, and pools the last position."""

    def __init__(self, inner: Any, context_length: int) -> None:
        self.tokenizer, self._context_length = inner, context_length
        self.vocab_size = len(inner)
        self.vocabulary_digest = digest(sorted(inner.get_vocab().items()))

    def __call__(self, texts: list[str], context_length: int | None = None) -> np.ndarray:
        length = context_length or self._context_length
        return np.array(self.tokenizer(texts, padding="max_length", truncation=True, max_length=length)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def tokenizer(spec: ModelSpec) -> PaddingTokenizer:
    with spec.as_folder() as folder:
        inner = library().AutoTokenizer.from_pretrained(folder, config=model_config(spec), padding_side="right")
    return PaddingTokenizer(inner, spec.config["text_config"]["max_position_embeddings"])


def recompute_blocks(net: Any) -> None:
    net.gradient_checkpointing_enable({"use_reentrant": False})
    # That call makes inputs ask for a gradient, which only the reentrant kind needs, and frozen blocks would pay.
    with contextlib.suppress(AttributeError):
        net.disable_input_require_grads()


class TransformersAdapter(Encoder):
    def encode_media(self, media: Tensor) -> Tensor:
        resample = media.shape[-1] != self.spec.preprocess["size"]
        output = self.net.vision_model(pixel_values=media, interpolate_pos_encoding=resample)
        return self._project("visual_projection", output)

    def encode_text(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        return self._project("text_projection", self.net.text_model(input_ids=tokens))

    def _project(self, name: str, output: Any) -> Tensor:
        return getattr(self.net, name)(output.pooler_output) if hasattr(self.net, name) else output.pooler_output

    def use_activation_checkpointing(self) -> None:
        recompute_blocks(self.net)

    def undecayed(self) -> set[str]:
        return {f"{tower}_model.embeddings.position_embedding.weight" for tower in ("vision", "text")}


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    net = library().AutoModel.from_config(model_config(spec), dtype=torch.float32)
    image = Tower.of(net, ["vision_model", "visual_projection"], ["vision_model.encoder.layers"])
    text = Tower.of(net, ["text_model", "text_projection"], ["text_model.encoder.layers"])
    return TransformersAdapter(spec, net, image, text)


def read_file(encoder: Encoder, path: str) -> dict[str, Tensor]:
    if not path.startswith("transformers:"):
        return read_weights(path)
    source = path.removeprefix("transformers:")
    try:
        net, found = library().AutoModel.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{source}: its weights cannot be loaded: {str(error).splitlines()[0]}") from error
    # Transformers fills in what is missing at random, and only warns.
    return {name: tensor for name, tensor in net.state_dict().items() if name not in found["missing_keys"]}
