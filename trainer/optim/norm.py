"""The norm of many gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor


def gradient_norm(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    gradients = [gradient for tensor in parameters if (gradient := tensor.grad) is not None and gradient.numel()]
    if not gradients:
        return torch.zeros((), device=device)
    if device.type == "cpu":  # a dot product is faster, and rounds less, than torch's norm kernel here
        return torch.stack([torch.dot(flat := gradient.reshape(-1), flat) for gradient in gradients]).sum().sqrt()
    # Each norm costs the host a tensor, and most parameters are short vectors.
    vectors, others = ([gradient for gradient in gradients if (gradient.ndim == 1) == kind] for kind in (True, False))
    return torch.stack(torch._foreach_norm([*others, torch.cat(vectors)] if vectors else others)).norm()
