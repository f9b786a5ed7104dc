"""Float8 products in the blocks' linear layers, through torchao. Weights stay float32, under their own names."""

from typing import Any

import torch
from torch import nn

from dali_pipe.errors import InputError
from trainer.models.encoder import Encoder
from trainer.runtime.extras import import_extra

_ALIGNMENT = 16  # of both sides of a matrix, for the float8 kernels


def check_float8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(f"--float8 needs an Ada, Hopper or later GPU, not {torch.cuda.get_device_name(device)}")


def use_float8(encoder: Encoder, device: torch.device) -> None:
    float8 = import_extra("torchao.float8", "float8")
    # Token counts are not aligned, so they get padded. A CPU only imitates the rounding.
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=device.type != "cuda")
    converted = []

    def convert(layer: Any, name: str) -> bool:
        if suits := type(layer) is nn.Linear and not any(side % _ALIGNMENT for side in layer.weight.shape):
            converted.append(name)
        return suits

    for block in encoder.layers().values():
        float8.convert_to_float8_training(block, module_filter_fn=convert, config=config)
    if not converted:
        raise InputError(f"--float8 has no effect: no block has a linear layer whose sides divide by {_ALIGNMENT}")
