"""SigLIP in open_clip's terms, with timm's ViT, and in Transformers': the same model under other names."""

import re
import string
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec
from trainer.models.transformers.family import library

_RESHAPED = {
    "logit_scale": "logit_scale",
    "logit_bias": "logit_bias",
    "visual.trunk.pos_embed": "vision_model.embeddings.position_embedding.weight",
    "visual.trunk.attn_pool.latent": "vision_model.head.probe",
    "text.token_embedding.weight": "text_model.embeddings.token_embedding.weight",
    "text.positional_embedding": "text_model.embeddings.position_embedding.weight",
}
_LAYERS = {
    "visual.trunk.patch_embed.proj": "vision_model.embeddings.patch_embedding",
    "visual.trunk.norm": "vision_model.post_layernorm",
    "visual.trunk.attn_pool.proj": "vision_model.head.attention.out_proj",
    "visual.trunk.attn_pool.norm": "vision_model.head.layernorm",
    "visual.trunk.attn_pool.mlp.fc1": "vision_model.head.mlp.fc1",
    "visual.trunk.attn_pool.mlp.fc2": "vision_model.head.mlp.fc2",
    "text.ln_final": "text_model.final_layer_norm",
    "text.text_projection": "text_model.head",
}
_IN_BLOCK = ("layer_norm1", "layer_norm2", "self_attn.out_proj", "mlp.fc1", "mlp.fc2")
_BLOCKS = {
    "vision": ("visual.trunk.blocks", "attn.qkv.", ("norm1", "norm2", "attn.proj", "mlp.fc1", "mlp.fc2")),
    "text": (
        "text.transformer.resblocks",
        "attn.in_proj_",
        ("ln_1", "ln_2", "attn.out_proj", "mlp.c_fc", "mlp.c_proj"),
    ),
}
_TANH = "gelu_pytorch_tanh"


def _names(config: dict[str, Any]) -> Iterator[tuple[list[str], list[str]]]:
    """open_clip's tensors and Transformers', which stack up to the same values. `config` is Transformers'."""
    yield from (([ours], [theirs]) for ours, theirs in _RESHAPED.items())
    for kind in ("weight", "bias"):
        yield from (([f"{ours}.{kind}"], [f"{theirs}.{kind}"]) for ours, theirs in _LAYERS.items())
        pool = [f"visual.trunk.attn_pool.{part}.{kind}" for part in ("q", "kv")]
        yield pool, [f"vision_model.head.attention.in_proj_{kind}"]
        for tower, (stack, fused, parts) in _BLOCKS.items():
            for number in range(config[f"{tower}_config"]["num_hidden_layers"]):
                block, layer = f"{stack}.{number}", f"{tower}_model.encoder.layers.{number}"
                yield [f"{block}.{fused}{kind}"], [f"{layer}.self_attn.{part}_proj.{kind}" for part in "qkv"]
                for ours, theirs in zip(parts, _IN_BLOCK, strict=True):
                    yield [f"{block}.{ours}.{kind}"], [f"{layer}.{theirs}.{kind}"]


def weights_to_transformers(config: dict[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for ours, theirs in _names(config):
        whole = torch.cat([torch.atleast_1d(weights[name]) for name in ours])
        converted |= dict(
            zip(theirs, [whole[0]] if ours[0].endswith("pos_embed") else whole.chunk(len(theirs)), strict=True)
        )
    return converted


def weights_to_open_clip(config: dict[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for ours, theirs in _names(config):
        whole = torch.cat([weights[name] for name in theirs])
        whole = whole[0] if ours[0].startswith("logit_") else whole[None] if ours[0].endswith("pos_embed") else whole
        converted |= dict(zip(ours, whole.tensor_split([len(whole) // 3]) if len(ours) > 1 else [whole], strict=True))
    return converted


def _ratio(section: dict[str, Any]) -> float:
    """Both libraries round the product down."""
    ratio = section["intermediate_size"] / section["hidden_size"]
    return ratio if ratio.is_integer() else ratio + 1e-9


def config_to_open_clip(config: dict[str, Any]) -> dict[str, Any]:
    vision, text = config["vision_config"], config["text_config"]
    trunk = {
        "img_size": vision["image_size"],
        "patch_size": vision["patch_size"],
        "embed_dim": vision["hidden_size"],
        "depth": vision["num_hidden_layers"],
        "num_heads": vision["num_attention_heads"],
        "mlp_ratio": _ratio(vision),
        "act_layer": "gelu_tanh" if vision["hidden_act"] == _TANH else "gelu",
    }
    return {
        "embed_dim": vision["hidden_size"],
        "init_logit_bias": -10,
        "custom_text": True,
        "vision_cfg": {
            "image_size": vision["image_size"],
            "timm_model_name": "vit_base_patch16_siglip_224",
            "timm_model_kwargs": trunk,
            "timm_model_pretrained": False,
            "timm_pool": "map",
            "timm_proj": "none",
        },
        "text_cfg": {
            "context_length": text["max_position_embeddings"],
            "vocab_size": text["vocab_size"],
            "width": text["hidden_size"],
            "heads": text["num_attention_heads"],
            "layers": text["num_hidden_layers"],
            "mlp_ratio": _ratio(text),
            "no_causal_mask": True,
            "proj_bias": True,
            "pool_type": "last",
            "norm_kwargs": {"eps": text["layer_norm_eps"]},
            **({"act_kwargs": {"approximate": "tanh"}} if text["hidden_act"] == _TANH else {}),
        },
    }


def is_siglip(spec: ModelSpec) -> bool:
    """Of an open_clip model."""
    vision, text = spec.config.get("vision_cfg", {}), spec.config.get("text_cfg", {})
    is_named = re.fullmatch(r"vit_\w+_siglip_\d+", vision.get("timm_model_name") or "")
    is_shaped = text.get("no_causal_mask") and text.get("pool_type") == "last" and text.get("proj_bias")
    return bool(is_named and is_shaped and text.get("hf_tokenizer_name") and vision.get("timm_proj") == "none")


def config_to_transformers(encoder: Encoder) -> dict[str, Any]:
    trunk, text = encoder.net.visual.trunk, encoder.net.text

    def tower(blocks: Any, norm: Any) -> dict[str, Any]:
        first, activation, *_ = blocks[0].mlp.children()
        is_tanh = "tanh" in f"{type(activation).__name__}{getattr(activation, 'approximate', '')}".lower()
        return {
            "hidden_size": first.in_features,
            "intermediate_size": first.out_features,
            "num_hidden_layers": len(blocks),
            "num_attention_heads": blocks[0].heads,
            "hidden_act": _TANH if is_tanh else "gelu",
            "layer_norm_eps": norm.eps,
        }

    sizes = {"image_size": encoder.spec.preprocess["size"], "patch_size": trunk.patch_embed.patch_size[0]}
    ids = {"vocab_size": text.vocab_size, "max_position_embeddings": text.context_length}
    ids |= {"projection_size": trunk.embed_dim, "bos_token_id": None, "eos_token_id": None}
    return {
        "vision_config": tower(trunk.blocks, trunk.norm) | sizes,
        "text_config": tower(text.transformer.resblocks, text.ln_final) | ids,
    }


def converted_tokenizer(theirs: Any, clean: str) -> Any:
    """open_clip cleans a text in Python before its tokenizer sees it. Here those steps go into the tokenizer."""
    from tokenizers import Regex, Tokenizer, normalizers

    inner = theirs.tokenizer
    if not hasattr(inner, "backend_tokenizer"):  # Transformers' own SigLIP tokenizer, which cleans for itself
        return inner
    backend, steps = Tokenizer.from_str(inner.backend_tokenizer.to_str()), list[Any]()
    if clean == "canonicalize":
        steps += [normalizers.Replace("_", " "), normalizers.Replace(Regex(f"[{re.escape(string.punctuation)}]"), "")]
    steps += [normalizers.Lowercase()] if clean in ("canonicalize", "lower") else []
    steps += [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
    marks = {name: getattr(inner, name) for name in ("pad_token", "eos_token", "bos_token", "unk_token")}
    return library().PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=theirs.context_length,
        model_input_names=["input_ids"],
        **{name: token for name, token in marks.items() if token},
    )
