"""LoRA, through PEFT. `ModelSpec.lora` records the choice, so that a checkpoint needs only the adapters."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.errors import InputError
from trainer.config import TuningSettings
from trainer.extras import import_extra
from trainer.models.encoder import Encoder
from trainer.models.freezing import frozen_names

# Attention's projections, as our towers, timm, Transformers, BERT and RWKV name them.
_ATTENTION = (
    *("attn.qkv", "attn.proj"),
    *("q_proj", "k_proj", "v_proj", "out_proj"),
    *("query", "key", "value", "attention.output.dense"),
    *("att.receptance", "att.output"),
)


def _matches(layer: str, target: str) -> bool:
    return layer == target or layer.endswith(f".{target}")


def choose_adapters(encoder: Encoder, settings: TuningSettings, frozen_from_start: bool) -> None:
    """Record in the spec which layers get adapters: the targets, inside the blocks that are not frozen."""
    if not encoder.spec.base:
        raise InputError("--lora-rank adapts pretrained weights, and this model has none. Give --pretrained.")
    encoder.prepare_for_lora()
    frozen = set(frozen_names(encoder, settings)) if frozen_from_start else set()
    weights = encoder.weights()
    frozen_tensors = {id(weights[name]) for name in frozen}
    blocks = encoder.named_blocks("media") | encoder.named_blocks("text")
    layers = [
        name
        for prefix, block in blocks.items()
        for name, module in block.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear) and id(module.weight) not in frozen_tensors
    ]
    targets = settings.lora_targets or _ATTENTION
    chosen = [layer for layer in layers if any(_matches(layer, target) for target in targets)]
    if not settings.lora_targets:
        chosen = [layer for layer in chosen if ".ffn." not in layer]
    unmatched = [target for target in settings.lora_targets if not any(_matches(layer, target) for layer in layers)]
    if unmatched or not chosen:
        names = ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers)) or "none"
        raise InputError(
            f"--lora-targets: {', '.join(unmatched) or 'the default'} matches no linear layer in a block that trains. "
            f"There are: {names}."
        )
    encoder.spec.lora = {
        "r": settings.lora_rank,
        "lora_alpha": settings.lora_alpha or 2 * settings.lora_rank,
        "lora_dropout": settings.lora_dropout,
        "target_modules": chosen,
    }
    encoder.spec.base["checksum"] = _checksum(encoder)


def _checksum(encoder: Encoder) -> int:
    """Of the matrices that get adapters. Position tables stay out, since resizing them rounds by the machine."""
    assert encoder.spec.lora
    checksum = 0
    for name in encoder.spec.lora["target_modules"]:
        checksum = zlib.crc32(encoder.net.get_submodule(name).weight.detach().cpu().contiguous().numpy().data, checksum)
    return checksum


def attach_adapters(encoder: Encoder) -> None:
    peft = import_extra("peft", "lora")
    spec = encoder.spec
    assert spec.lora and spec.base
    encoder.prepare_for_lora()
    if _checksum(encoder) != spec.base["checksum"]:
        base = spec.base["pretrained"] or spec.base["model"]
        raise InputError(f"{base}: these are not the weights that the LoRA adapters were trained on")
    peft.inject_adapter_in_model(peft.LoraConfig(**spec.lora), encoder.net)
    for name, tensor in encoder.weights().items():
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(encoder.is_new(name))


def merged_weights(encoder: Encoder) -> dict[str, Tensor]:
    """The base's weights with the adapters added in. This changes the encoder."""
    module: Any
    with torch.no_grad():
        for module in encoder.modules():
            if hasattr(module, "lora_A"):
                module.merge()
    return {name: tensor.detach() for name, tensor in encoder.weights().items() if ".lora_" not in name}
