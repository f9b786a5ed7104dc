"""Plain CLIP in open_clip's terms and in Transformers': the same model under other names."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.models.open_clip.plain import with_defaults

_SAME = {
    "logit_scale": "logit_scale",
    "token_embedding.weight": "text_model.embeddings.token_embedding.weight",
    "positional_embedding": "text_model.embeddings.position_embedding.weight",
    "visual.conv1.weight": "vision_model.embeddings.patch_embedding.weight",
    "visual.class_embedding": "vision_model.embeddings.class_embedding",
    "visual.positional_embedding": "vision_model.embeddings.position_embedding.weight",
}
_TRANSPOSED = {"text_projection": "text_projection.weight", "visual.proj": "visual_projection.weight"}
_NORMS = {
    "ln_final": "text_model.final_layer_norm",
    "visual.ln_pre": "vision_model.pre_layrnorm",
    "visual.ln_post": "vision_model.post_layernorm",
}
_IN_BLOCK = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def _names(config: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each open_clip name, with the Transformers tensors that stack up to it."""
    for ours, theirs in (_SAME | _TRANSPOSED).items():
        yield ours, [theirs]
    for kind in ("weight", "bias"):
        for ours, theirs in _NORMS.items():
            yield f"{ours}.{kind}", [f"{theirs}.{kind}"]
        for prefix, tower, section in (("visual.", "vision", "vision_cfg"), ("", "text", "text_cfg")):
            for number in range(with_defaults(config)[section]["layers"]):
                block, layer = f"{prefix}transformer.resblocks.{number}", f"{tower}_model.encoder.layers.{number}"
                yield f"{block}.attn.in_proj_{kind}", [f"{layer}.self_attn.{part}_proj.{kind}" for part in "qkv"]
                for ours, theirs in _IN_BLOCK.items():
                    yield f"{block}.{ours}.{kind}", [f"{layer}.{theirs}.{kind}"]


def weights_to_transformers(config: dict[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for ours, theirs in _names(config):
        tensor = weights[ours].T if ours in _TRANSPOSED else weights[ours]
        converted |= dict(zip(theirs, tensor.chunk(3) if len(theirs) == 3 else [tensor], strict=True))
    return converted


def weights_to_open_clip(config: dict[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for ours, theirs in _names(config):
        tensor = torch.cat([weights[name] for name in theirs]) if len(theirs) == 3 else weights[theirs[0]]
        converted[ours] = tensor.T if ours in _TRANSPOSED else tensor
    return converted


def config_to_transformers(config: dict[str, Any]) -> dict[str, Any]:
    config = with_defaults(config)
    vision, text = config["vision_cfg"], config["text_cfg"]

    def tower(section: dict[str, Any], heads: int) -> dict[str, Any]:
        return {
            "hidden_size": section["width"],
            "intermediate_size": int(section["width"] * section["mlp_ratio"]),
            "num_hidden_layers": section["layers"],
            "num_attention_heads": heads,
            "hidden_act": "quick_gelu" if config["quick_gelu"] else "gelu",
            "projection_dim": config["embed_dim"],
        }

    sizes = {"vocab_size": text["vocab_size"], "max_position_embeddings": text["context_length"]}
    return {
        "projection_dim": config["embed_dim"],
        "vision_config": tower(vision, vision["width"] // vision["head_width"])
        | {name: vision[name] for name in ("image_size", "patch_size")},
        "text_config": tower(text, text["heads"])
        | sizes
        | {"bos_token_id": 49406, "eos_token_id": 49407, "pad_token_id": 49407},
    }


def config_to_open_clip(config: dict[str, Any]) -> dict[str, Any]:
    vision, text = config["vision_config"], config["text_config"]
    if vision["hidden_act"] != text["hidden_act"] or text["hidden_act"] not in ("gelu", "quick_gelu"):
        raise InputError(
            "open_clip's CLIP needs GELU or QuickGELU in both towers. Export it with --format transformers."
        )

    def tower(section: dict[str, Any]) -> dict[str, Any]:
        width = section["hidden_size"]
        return {
            "width": width,
            "layers": section["num_hidden_layers"],
            "mlp_ratio": section["intermediate_size"] / width,
        }

    head_width = vision["hidden_size"] // vision["num_attention_heads"]
    sizes = {"vocab_size": text["vocab_size"], "context_length": text["max_position_embeddings"]}
    return {
        "embed_dim": config["projection_dim"],
        "quick_gelu": text["hidden_act"] == "quick_gelu",
        "vision_cfg": tower(vision)
        | {"head_width": head_width}
        | {name: vision[name] for name in ("image_size", "patch_size")},
        "text_cfg": tower(text) | {"heads": text["num_attention_heads"]} | sizes,
    }
