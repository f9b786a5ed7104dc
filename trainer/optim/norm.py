"""The norm of many gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SHORT = 1 << 14  # values


def squared_norm(gradient: Tensor) -> Tensor:
    """On a CPU a dot product is faster, and rounds less, than torch's norm kernel."""
    # Its last bit depends on the memory's alignment.
    flat = (gradient.clone() if gradient.data_ptr() % 64 else gradient).reshape(-1)
    return torch.dot(flat, flat)


def total_norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    if not gradients:
        return torch.zeros((), device=device)
    if device.type == "cpu":
        return torch.stack([squared_norm(gradient) for gradient in gradients]).sum().sqrt()
    # Each norm costs the host a tensor, and most parameters are short vectors.
    vectors: list[Tensor] = []
    others: list[Tensor] = []
    for gradient in gradients:
        (vectors if gradient.ndim == 1 and gradient.numel() < _SHORT else others).append(gradient)
    return torch.stack(torch._foreach_norm([*others, torch.cat(vectors)] if vectors else others)).norm()
