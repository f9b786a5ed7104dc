"""CLIP and SigLIP models from Hugging Face Transformers."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from trainer.models.encoder import Encoder
from trainer.models.foreign_code import without_foreign_code
from trainer.models.spec import ModelSpec, saved_files
from trainer.models.transformers.folders import has_processor, model_folder, processor_folder
from trainer.models.transformers.towers import image_tower, text_tower
from trainer.models.weights import read_weights
from trainer.runtime.extras import needing_extra

FORMATS = ("transformers", "open_clip", "onnx", "peft")
PROCESSOR_FILE = "preprocessor_config.json"
_FILTERS = {2: "bilinear", 3: "bicubic"}


def library() -> Any:
    transformers = without_foreign_code()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_failure(what: str, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0]
    if "trust_remote_code" in str(error) or "custom code" in str(error):
        cause = "it needs code of its own, which is never run. To use it, wrap it as a py: model."
    return InputError(f"{what}: cannot be loaded: {cause}")


def resolve(name: str, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    transformers, source = library(), name.removeprefix("transformers:")
    try:
        config = transformers.AutoConfig.from_pretrained(source := model_folder(source))
        if config.model_type not in ("clip", "siglip", "siglip2"):
            raise InputError(f"{source}: is a {config.model_type} model; from Transformers, CLIP and SigLIP work")
        with needing_extra("transformers"):  # for SigLIP's tokenizer
            processor = transformers.AutoProcessor.from_pretrained(of_processor := processor_folder(source))
        # SigLIP 2 was trained on lower case, and its published files name a tokenizer that keeps capitals.
        if config.model_type != "clip" and type(processor.tokenizer).__name__.startswith("Gemma"):
            processor.tokenizer = transformers.Siglip2Tokenizer.from_pretrained(of_processor)
    except (OSError, ValueError) as error:
        raise load_failure(f"--model {name}", error) from error
    if pretrained and not os.path.isfile(pretrained):
        raise InputError(f"--pretrained {pretrained}: no such file")
    files = saved_files(processor.tokenizer, processor.image_processor)
    preprocess = _preprocess(source, json.loads(files[PROCESSOR_FILE]), config.vision_config)
    stored = json.loads(config.to_json_string(use_diff=False)) | {"dtype": "float32", "_name_or_path": ""}
    return ModelSpec("transformers", stored, preprocess, files=files), pretrained or f"transformers:{source}"


def owner_of(file: Path) -> str | None:
    is_own = file.name in ("model.safetensors", "pytorch_model.bin") and file.with_name("config.json").is_file()
    return f"transformers:{file.parent}" if is_own and has_processor(file.parent) else None


def full_config(spec: ModelSpec) -> dict[str, Any]:
    return spec.config


def _preprocess(source: str, processor: dict[str, Any], vision: Any) -> dict[str, Any]:
    if most := processor.get("max_num_patches"):
        size, sides = math.isqrt(most) * vision.patch_size, {}
        patches = {"max_patches": most, "patch_size": vision.patch_size}
    else:
        size, sides, patches = vision.image_size, processor["size"], {}
    if not (most or {value for value in sides.values() if value} == {size}) or processor["resample"] not in _FILTERS:
        raise InputError(
            f"{source}: cannot resize to {sides} with filter {processor['resample']} as its processor does"
        )
    normalises = processor.get("do_normalize", True)
    return {
        "size": size,
        "mean": processor["image_mean"] if normalises else [0, 0, 0],
        "std": processor["image_std"] if normalises else [1, 1, 1],
        "interpolation": _FILTERS[processor["resample"]],
        "resize_mode": "shortest" if sides.get("shortest_edge") else "squash",
    } | patches


def take_patches(spec: ModelSpec, most: int) -> None:
    if spec.config["model_type"] == "siglip2":
        spec.preprocess["max_patches"] = most
        processor = json.loads(spec.files[PROCESSOR_FILE]) | {"max_num_patches": most}
        spec.files[PROCESSOR_FILE] = json.dumps(processor, indent=2).encode()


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


def patch_size(spec: ModelSpec) -> Any:
    return spec.config["vision_config"]["patch_size"]


def has_logit_bias(spec: ModelSpec) -> bool:
    return spec.config["model_type"] != "clip"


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


class _TransformersEncoder(Encoder):
    def undecayed(self) -> set[str]:
        return {f"{tower}_model.embeddings.position_embedding.weight" for tower in ("vision", "text")}


def library_model(spec: ModelSpec) -> Any:
    return library().AutoModel.from_config(model_config(spec), dtype=torch.float32)


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    net = library_model(spec)
    return _TransformersEncoder(spec, net, image_tower(net), text_tower(net, lambda: tokenizer(spec)))


def read_file(encoder: Encoder, path: str) -> dict[str, Tensor]:
    if not path.startswith("transformers:"):
        return read_weights(path)
    source = path.removeprefix("transformers:")
    try:
        net, report = library().AutoModel.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"{source}: its weights cannot be loaded: {str(error).splitlines()[0]}") from error
    # Transformers fills in what is missing at random, and only warns.
    return {name: tensor for name, tensor in net.state_dict().items() if name not in report["missing_keys"]}
