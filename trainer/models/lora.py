"""LoRA, through PEFT. `ModelSpec.lora` records the choice, so that a checkpoint needs only the adapters."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.freezing import frozen_names
from trainer.models.weights import checksum_of, is_position_table
from trainer.runtime.extras import import_extra
from trainer.settings.config import TuningSettings

log = logging.getLogger("daliclip")

# Attention's projections, as our towers, timm, Transformers, BERT's relatives, T5 and RWKV name them.
_ATTENTION = (
    *("attn.qkv", "attn.proj"),
    *("q_proj", "k_proj", "v_proj", "out_proj"),
    *("query", "key", "value", "attention.output.dense"),
    *("q_lin", "k_lin", "v_lin", "out_lin", "attn.q", "attn.k", "attn.v", "attn.o", "Wqkv", "attn.Wo"),
    *("SelfAttention.q", "SelfAttention.k", "SelfAttention.v", "SelfAttention.o"),
    *("att.receptance", "att.output"),
)


def _matches(layer: str, target: str) -> bool:
    return layer == target or layer.endswith(f".{target}")


def choose_adapters(encoder: Encoder, settings: TuningSettings, frozen_from_start: bool) -> None:
    """Record in the spec which layers get adapters: the targets, inside the blocks that are not frozen."""
    assert encoder.spec.base
    frozen = set(frozen_names(encoder, settings)) if frozen_from_start else set()
    weights = encoder.weights()
    frozen_tensors = {id(weights[name]) for name in frozen}
    layers = [
        name
        for prefix, block in encoder.layers().items()
        for name, module in block.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear)
        and id(module.weight) not in frozen_tensors
        and not isinstance(
            module, nn.modules.linear.NonDynamicallyQuantizableLinear
        )  # MultiheadAttention never calls it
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
    # PEFT matches names by their ends, and an image block's name ends with that of a text block.
    others = {name for name, _ in encoder.net.named_modules()} - set(chosen)
    if lookalikes := sorted(name for name in others if any(_matches(name, layer) for layer in chosen)):
        encoder.spec.lora["exclude_modules"] = lookalikes
    encoder.spec.base |= _checksums(encoder)
    for tower in ("media", "text"):
        in_blocks = [tensor for block in encoder.layers(tower).values() for tensor in block.parameters()]
        is_frozen = tower in settings.freeze or (in_blocks and frozen_tensors.issuperset(map(id, in_blocks)))
        if not is_frozen and not any(encoder.tower_of(layer) == tower for layer in chosen):
            raise InputError(
                f"LoRA adapts nothing in the {tower} tower, so it would never train: no linear layer in its blocks "
                f"matches --lora-targets. If that is intended, add --freeze {tower}."
            )


def _checksums(encoder: Encoder) -> dict[str, int]:
    """Of the whole base, and of the matrices that get adapters, which is all that the first release recorded."""
    spec, weights = encoder.spec, encoder.weights()
    assert spec.lora
    # Position tables count as they were stored, since resizing them rounds by the machine.
    exact = [weights[name] for name in sorted(weights) if not encoder.is_new(name) and not is_position_table(name)]
    positions = torch.tensor(list(repr(spec.stored_positions).encode()))
    return {
        "checksum": checksum_of(encoder.net.get_submodule(name).weight for name in spec.lora["target_modules"]),
        "whole_checksum": checksum_of([*exact, positions]),
    }


def attach_adapters(encoder: Encoder) -> None:
    peft = import_extra("peft", "lora")
    spec = encoder.spec
    assert spec.lora and spec.base
    # In evaluation, nn.TransformerEncoder's fast path reads the matrices and passes their adapters by.
    torch.backends.mha.set_fastpath_enabled(False)
    base, checksums = spec.base["pretrained"] or spec.base["model"], _checksums(encoder)
    if any(spec.base.get(name, value) != value for name, value in checksums.items()):
        raise InputError(f"{base}: these are not the weights that the LoRA adapters were trained on")
    if "whole_checksum" not in spec.base:
        log.warning(f"{base}: only its adapted matrices could be checked, since this LoRA run recorded no more")
    spec.base |= checksums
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
