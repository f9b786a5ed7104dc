"""RWKV-CLIP's bidirectional WKV operator."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.models.rwkv.wkv.chunked import chunked_wkv

Wkv = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
log = logging.getLogger("daliclip")
_TOLERANCE = 1e-2  # the chunked form may be running in TF32


@functools.cache
def choose_wkv(device: torch.device, head_size: int) -> Wkv:
    if device.type != "cuda":
        return chunked_wkv
    return checked(_load_kernel, device, head_size)


def _load_kernel() -> Wkv:
    from trainer.models.rwkv.wkv.kernel import triton_wkv

    return triton_wkv


def checked(load: Callable[[], Wkv], device: torch.device, head_size: int) -> Wkv:
    """The loaded operator if its output and gradients agree with the chunked form's, and otherwise that form."""
    chance = torch.Generator().manual_seed(0)
    r, k, v, w, dy = torch.randn(5, 2, 50, 2, head_size, generator=chance).to(device)
    inputs = [tensor.clone().requires_grad_() for tensor in (r, k, v, 2 * w - 2, r[0, 0])]
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            candidate = load()
            outputs = [operator(*inputs) for operator in (candidate, chunked_wkv)]
            found, expected = ([y, *torch.autograd.grad(y, inputs, dy)] for y in outputs)
        if all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True)):
            return candidate
        problem = "disagrees with the chunked form"
    except Exception as error:  # Triton may be absent, or unable to compile for this card
        problem = f"cannot run here ({str(error).strip()[:200]})"
    log.warning(f"the Triton WKV kernel {problem}; using the chunked form")
    return chunked_wkv
