"""Models by their open_clip names. Plain ones get our towers, and the rest open_clip's own."""

import difflib
import json
import math
import os
from pathlib import Path
from typing import Any

from dali_pipe.errors import InputError
from dali_pipe.tokens import Tokenizer
from trainer.models import open_clip_files
from trainer.models.encoder import Encoder
from trainer.models.fast_clip import FastClip, is_plain
from trainer.models.spec import ModelSpec, saved_files
from trainer.models.weights import read_weights

CONFIG_FILE = "open_clip_config.json"
_PREPROCESS = ("mean", "std", "interpolation", "resize_mode", "fill_color")
_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.*", "*.safetensors", "*.bin", "*.pt", "*.pth")
_TOKENIZER_KEYS = {"hf_tokenizer_name", "tokenizer_type", "tokenizer_kwargs"}


def resolve(name: str, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    """The model's description, and the file of its weights if it has any."""
    is_file = bool(pretrained and os.path.isfile(pretrained))
    if name.startswith(("local-dir:", "hf-hub:")):
        if pretrained and not is_file:
            raise InputError(f"--pretrained {pretrained}: no such file")
        config, preprocess, weights = _from_folder(name[10:]) if name.startswith("local") else _from_hub(name[7:])
    else:
        name = name.replace("/", "-")
        if name not in (known := open_clip_files.builtin_names()):
            close = difflib.get_close_matches(name, [*known, "RWKV-CLIP-B-32", "RWKV-CLIP-B-16"], 3, 0.5)
            hint = f"Did you mean {' or '.join(close)}?" if close else "open_clip.list_models() has the names."
            raise InputError(f"--model {name}: no such model or run folder. {hint}")
        config, preprocess, weights = open_clip_files.builtin_config(name), {}, None
        if pretrained and not is_file:
            preprocess, weights = _from_tag(name, pretrained)
            if preprocess.get("quick_gelu"):  # these weights give other embeddings under plain GELU
                config["quick_gelu"] = True
    spec = ModelSpec(
        "open_clip", config, {key: preprocess[key] for key in _PREPROCESS if preprocess.get(key) is not None}
    )
    if "audio_cfg" in config:
        spec.modality, spec.preprocess = "audio", {}
    elif "vision_cfg" not in config or not ({"text_cfg", "multimodal_cfg"} & set(config)) or "genlip" in name:
        raise InputError(f"--model {name}: has no pair of towers to contrast")
    else:
        spec.preprocess["size"] = config["vision_cfg"].get("image_size", 224)
    if _text_config(spec).get("hf_tokenizer_name"):
        spec.files = saved_files(_download(name, "its tokenizer", lambda library: library.get_tokenizer(name)))
    return spec, pretrained if is_file else weights


def _text_config(spec: ModelSpec) -> dict[str, Any]:
    return spec.config.get("text_cfg") or spec.config["multimodal_cfg"]


def _from_folder(folder: str) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    found = (path for pattern in _WEIGHT_FILES for path in sorted(Path(folder).glob(pattern)))
    return *_read_config(Path(folder) / CONFIG_FILE), next(map(str, found), None)


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        return stored["model_cfg"], stored.get("preprocess_cfg", {})
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: must be JSON with a 'model_cfg' object ({error})") from error


def _download(name: str, what: str, fetch: Any) -> Any:
    import open_clip

    try:
        return fetch(open_clip)
    except Exception as error:  # the hub's client has many exceptions
        raise InputError(f"{name}: could not get {what}: {str(error).splitlines()[0]}") from error


def _from_hub(repository: str) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    def fetch(**which: str) -> str:
        return _download(
            repository, "it", lambda library: library.pretrained.download_pretrained_from_hf(repository, **which)
        )

    return *_read_config(Path(fetch(filename=CONFIG_FILE))), fetch()


def _from_tag(name: str, tag: str) -> tuple[dict[str, Any], str]:
    import open_clip

    if not (entry := open_clip.get_pretrained_cfg(name, tag)):
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
        raise InputError(f"--pretrained {tag}: neither a file nor a tag of {name}. Its tags: {tags}.")
    return entry, _download(f"{name} {tag}", "the weights", lambda library: library.download_pretrained(entry))


def resize(spec: ModelSpec, image_size: int | None, context_length: int | None) -> None:
    if image_size:
        spec.config["vision_cfg"]["image_size"] = image_size
    for section in ("text_cfg", "multimodal_cfg"):
        if context_length and section in spec.config:
            spec.config[section]["context_length"] = context_length


def add_logit_bias(spec: ModelSpec) -> None:
    if spec.config.get("init_logit_bias") is None:
        spec.config |= {"init_logit_scale": math.log(10), "init_logit_bias": -10.0}
        spec.new.append("logit_bias")


def write_config(spec: ModelSpec, folder: Path) -> None:
    preprocess = {key: value for key, value in spec.preprocess.items() if key in _PREPROCESS}
    (folder / CONFIG_FILE).write_text(json.dumps({"model_cfg": spec.config, "preprocess_cfg": preprocess}, indent=2))


def tokenizer(spec: ModelSpec) -> Tokenizer:
    text = _text_config(spec)
    if not _TOKENIZER_KEYS & set(text):
        return open_clip_files.clip_tokenizer(text.get("context_length", 77))
    with spec.as_folder() as folder:
        write_config(spec, folder)
        return _download("--model", "its tokenizer", lambda library: library.get_tokenizer(f"local-dir:{folder}"))


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    if is_plain(spec.config):
        return FastClip(spec)
    from trainer.models.open_clip_adapter import OpenClipAdapter

    with spec.as_folder() as folder:
        write_config(spec, folder)
        return OpenClipAdapter(spec, folder, from_scratch)


def load_file(encoder: Encoder, path: str) -> None:
    encoder.load_weights(read_weights(path), path)
