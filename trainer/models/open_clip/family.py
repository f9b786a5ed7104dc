"""Models by their open_clip names."""

import copy
import dataclasses
import difflib
import functools
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.media.audio_transform import AudioTransform
from trainer.models.encoder import Encoder
from trainer.models.foreign_code import check_config
from trainer.models.open_clip import files
from trainer.models.open_clip.adapter import OpenClipEncoder, library_model
from trainer.models.open_clip.plain import PlainClip, is_plain
from trainer.models.open_clip.towers import decoder, image_tower, text_tower
from trainer.models.spec import ModelSpec, saved_files
from trainer.models.tower import MediaTower
from trainer.models.weights import read_weights
from trainer.runtime.extras import needing_extra

FORMATS = ("open_clip", "transformers", "onnx", "peft")
CONFIG_FILE = "open_clip_config.json"
_PREPROCESS = ("mean", "std", "interpolation", "resize_mode", "fill_color")
_WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.*", "*.safetensors", "*.bin", "*.pt", "*.pth")
_TOKENIZER_KEYS = {"hf_tokenizer_name", "tokenizer_type", "tokenizer_kwargs"}
_RESNET_STRIDE = 32
_OWN_SIZES = {
    "ViT-mini": {  # for two cores too
        "embed_dim": 128,
        "vision_cfg": {"image_size": 64, "patch_size": 8, "width": 128, "head_width": 32, "layers": 4},
        "text_cfg": {"width": 128, "heads": 4, "layers": 3},
    },
    # A CLAP for two cores: one second of speech-band sound, in open_clip's NaFlex architecture.
    "CLAP-mini": {
        "embed_dim": 128,
        "audio_cfg": {
            "model_type": "naflexvit",
            "sample_rate": 8000,
            "clip_samples": 8000,
            "window_size": 256,
            "hop_size": 80,
            "mel_bins": 40,
            "fmin": 50,
            "fmax": 4000,
            "patch_freq": 40,
            "patch_time": 4,
            "naflexvit_cfg": {"embed_dim": 128, "depth": 4, "num_heads": 4, "embed_norm_layer": "layernorm"},
        },
        "text_cfg": {"context_length": 16, "width": 64, "heads": 4, "layers": 2},
    },
}


def resolve(name: str, pretrained: str | None) -> tuple[ModelSpec, str | None]:
    """The model's description, and the file of its weights if it has any."""
    is_file = bool(pretrained and os.path.isfile(pretrained))
    if name.startswith(("local-dir:", "hf-hub:")):
        if pretrained and not is_file:
            raise InputError(f"--pretrained {pretrained}: no such file")
        config, preprocess, weights = _from_folder(name[10:]) if name.startswith("local") else _from_hub(name[7:])
    else:
        name = _builtin_name(name)
        config = copy.deepcopy(_OWN_SIZES[name]) if name in _OWN_SIZES else files.builtin_config(name)
        preprocess, weights = {}, None
        if pretrained and not is_file:
            preprocess, weights = _from_tag(name, pretrained)
            if preprocess.get("quick_gelu"):  # these weights give other embeddings under plain GELU
                config["quick_gelu"] = True
    spec = ModelSpec(
        "open_clip", config, {key: preprocess[key] for key in _PREPROCESS if preprocess.get(key) is not None}
    )
    if "genlip" in name or "genlap" in name:
        raise InputError(f"--model {name}: is generative, and has no pair of towers to contrast")
    if "audio_cfg" in config:
        spec.modality, spec.preprocess = (
            "audio",
            _audio_preprocess(config["audio_cfg"])
            | {key: preprocess[key] for key in ("audio_fill",) if key in preprocess},
        )
    elif "vision_cfg" not in config or not ({"text_cfg", "multimodal_cfg"} & set(config)):
        raise InputError(f"--model {name}: has no pair of towers to contrast")
    else:
        spec.preprocess["size"] = config["vision_cfg"].get("image_size", 224)
        if preprocess.get("max_patches"):  # our export's note
            take_patches(spec, preprocess["max_patches"])
    check_config(config, name)
    if _text_config(spec).get("hf_tokenizer_name"):
        spec.files = saved_files(_load_tokenizer(name, name))
    return spec, pretrained if is_file else weights


def owner_of(file: Path) -> str | None:
    """The model whose own file of weights this is, as --model would name it."""
    is_own = file.name.startswith("open_clip_") or _weights_in(file.parent) == str(file)
    return f"local-dir:{file.parent}" if is_own and (file.parent / CONFIG_FILE).is_file() else None


def full_config(spec: ModelSpec) -> dict[str, Any]:
    from open_clip.audio.config import CLIPAudioCfg
    from open_clip.model import CLIPTextCfg, CLIPVisionCfg

    kinds = {"vision_cfg": CLIPVisionCfg, "text_cfg": CLIPTextCfg, "audio_cfg": CLIPAudioCfg}
    sections = {name: vars(kind()) | spec.config[name] for name, kind in kinds.items() if name in spec.config}
    return spec.config | sections | {"quick_gelu": bool(spec.config.get("quick_gelu"))}


def _builtin_name(given: str) -> str:
    name, known = given.replace("/", "-"), [*files.builtin_names(), *_OWN_SIZES]
    if name in known:
        return name
    if os.path.isfile(given):
        hint = (
            "If this file is part of a checkpoint or of a model's folder, give that folder. "
            "Any other file of weights goes to --pretrained, with its architecture as --model."
        )
    elif close := difflib.get_close_matches(name, [*known, "RWKV-CLIP-B-32", "RWKV-CLIP-B-16"], 3, 0.6):
        hint = f"Did you mean {' or '.join(close)}?"
    elif given.count("/") == 1:
        hint = f"If it is on the Hugging Face hub, write transformers:{given}, or hf-hub:{given} for open_clip's."
    else:
        hint = "open_clip.list_models() has the names."
    raise InputError(f"--model {given}: no such model or run folder. {hint}")


def _audio_preprocess(audio: dict[str, Any]) -> dict[str, Any]:
    chosen = {field.name: audio[field.name] for field in dataclasses.fields(AudioTransform) if field.name in audio}
    # NaFlex models mask what a short clip leaves empty.
    fill = "pad" if audio.get("model_type") == "naflexvit" else "repeatpad"
    return chosen | {"fusion": audio.get("enable_fusion", False), "audio_fill": fill}


def _text_config(spec: ModelSpec) -> dict[str, Any]:
    return spec.config.get("text_cfg") or spec.config["multimodal_cfg"]


def _from_folder(folder: str) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    return *_read_config(Path(folder) / CONFIG_FILE), _weights_in(Path(folder))


def _weights_in(folder: Path) -> str | None:
    return next((str(path) for pattern in _WEIGHT_FILES for path in sorted(folder.glob(pattern))), None)


def _read_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        return stored["model_cfg"], stored.get("preprocess_cfg", {})
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: must be JSON with a 'model_cfg' object ({error})") from error


def _load_tokenizer(name: str, shown: str) -> Tokenizer:
    return _download(shown, "its tokenizer", lambda library: library.get_tokenizer(name))


def _download(name: str, what: str, fetch: Any) -> Any:
    import open_clip

    try:
        with needing_extra("transformers"):  # open_clip takes other tokenizers from there
            return fetch(open_clip)
    except InputError:
        raise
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
        hint = "A folder goes to --model." if os.path.isdir(tag) else f"Its tags: {tags}."
        raise InputError(f"--pretrained {tag}: neither a file nor a tag of {name}. {hint}")
    return entry, _download(f"{name} {tag}", "the weights", lambda library: library.download_pretrained(entry))


def resize(spec: ModelSpec, image_size: int | None, context_length: int | None) -> None:
    if image_size:
        vision = spec.config["vision_cfg"]
        # open_clip builds a timm tower at timm's size, whatever `image_size` says, so an export needs this too.
        if image_size != vision.get("image_size", 224) and _has_fixed_size(vision):
            vision["timm_model_kwargs"] = (vision.get("timm_model_kwargs") or {}) | {"img_size": image_size}
        vision["image_size"] = image_size
    for section in ("text_cfg", "multimodal_cfg"):
        if context_length and section in spec.config:
            spec.config[section]["context_length"] = context_length


def take_patches(spec: ModelSpec, most: int) -> None:
    vision = spec.config.get("vision_cfg", {})
    if (vision.get("timm_model_name") or "").startswith("naflexvit"):
        vision["image_seq_len"] = most
        spec.preprocess |= {"max_patches": most, "patch_size": patch_size(spec)}


def _has_fixed_size(vision: dict[str, Any]) -> bool:
    if not (name := vision.get("timm_model_name")):
        return False
    from timm.models import get_pretrained_cfg

    is_fixed = getattr(get_pretrained_cfg(name), "fixed_input_size", False)
    return is_fixed or "img_size" in (vision.get("timm_model_kwargs") or {})


def patch_size(spec: ModelSpec) -> Any:
    vision = spec.config["vision_cfg"]
    if timm_name := vision.get("timm_model_name"):
        named = re.search(r"patch(\d+)", timm_name)
        return (vision.get("timm_model_kwargs") or {}).get("patch_size", named and int(named[1]))
    return _RESNET_STRIDE if isinstance(vision.get("layers"), list | tuple) else vision.get("patch_size", 16)


def has_logit_bias(spec: ModelSpec) -> bool:
    return spec.config.get("init_logit_bias") is not None


def add_logit_bias(spec: ModelSpec) -> None:
    if not has_logit_bias(spec):
        spec.config |= {"init_logit_scale": math.log(10), "init_logit_bias": -10.0}
        spec.new.append("logit_bias")


def write_config(spec: ModelSpec, folder: Path) -> None:
    preprocess = {
        key: value for key, value in spec.preprocess.items() if key in (*_PREPROCESS, "audio_fill", "max_patches")
    }
    (folder / CONFIG_FILE).write_text(json.dumps({"model_cfg": spec.config, "preprocess_cfg": preprocess}, indent=2))


def tokenizer(spec: ModelSpec) -> Tokenizer:
    text = _text_config(spec)
    check_config(spec.config, "--model")
    if not _TOKENIZER_KEYS & set(text):
        return files.clip_tokenizer(text.get("context_length", 77))
    with spec.as_folder() as folder:
        write_config(spec, folder)
        return _load_tokenizer(f"local-dir:{folder}", "--model")


def build(spec: ModelSpec, from_scratch: bool) -> Encoder:
    check_config(spec.config, "--model")
    if is_plain(spec.config):
        net = PlainClip(spec.config)
    else:
        with spec.as_folder() as folder:
            write_config(spec, folder)
            net = library_model(folder, from_scratch)
    if spec.modality == "audio":
        from trainer.models.open_clip.clap import AudioTower

        media: MediaTower = AudioTower(net, AudioTransform(**spec.preprocess))
    elif spec.preprocess.get("max_patches"):
        from trainer.models.open_clip.naflex import NaFlexVit

        media = NaFlexVit(net)
    else:
        media = image_tower(net)
    load_tokenizer = functools.partial(tokenizer, spec) if _TOKENIZER_KEYS & set(_text_config(spec)) else None
    encoder = OpenClipEncoder(spec, net, media, text_tower(net, spec.config.get("text_cfg", {}), load_tokenizer))
    encoder.decoder = decoder(net, encoder.media, encoder.text)
    return encoder


def read_file(encoder: Encoder, path: str) -> dict[str, Tensor]:
    stored = read_weights(path)
    if any(name.startswith("audio_model.") for name in stored):  # open_clip's CLAP tags point at Transformers' files
        from open_clip.audio.convert import load_hf_clap_state_dict

        weights = encoder.weights()
        # Those files lack a classifier that is never used. Zeros in its place keep the model's checksum the same.
        unused = {
            name: torch.zeros_like(weights[name])
            for name in weights
            if re.search(r"encoder\.(tscam_conv|head)\.", name)
        }
        unused |= {name: tensor for name, tensor in weights.items() if "attn_mask" in name}
        stored = unused | {name: tensor for name, tensor in load_hf_clap_state_dict(path).items() if name in weights}
    return stored
