"""RWKV-CLIP's bidirectional WKV operator."""

import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from trainer.models.rwkv.wkv.chunked import chunked_wkv

Wkv = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
log = logging.getLogger("daliclip")
_TOLERANCE = 1e-2  # the chunked form may be running in TF32
_TIMED_SHAPE = (128, 64, 8)  # batch, tokens and heads: enough to fill a card, in under a GB
_CLEAR_LEAD = 1.25  # so that noise does not give ranks, or a resumed run, another form


@functools.cache
def choose_wkv(device: torch.device, head_size: int) -> Wkv:
    if device.type != "cuda":
        return chunked_wkv
    # The caller's thread may be counting FLOPs or saved tensors, and must not count the trials'.
    with ThreadPoolExecutor(1) as apart:
        return apart.submit(_try_the_kernel, device, head_size).result()


def _try_the_kernel(device: torch.device, head_size: int) -> Wkv:
    with torch.cuda.device(device):
        operator = checked(_load_kernel, device, head_size)
        return operator if operator is chunked_wkv else faster(operator, device, (*_TIMED_SHAPE, head_size))


def _load_kernel() -> Wkv:
    from trainer.models.rwkv.wkv.kernel import triton_wkv

    return triton_wkv


def checked(load: Callable[[], Wkv], device: torch.device, head_size: int) -> Wkv:
    """The loaded operator if its output and gradients agree with the chunked form's, and otherwise that form."""
    chance = torch.Generator().manual_seed(0)
    r, k, v, w, dy = torch.randn(5, 2, 50, 2, head_size, generator=chance).to(device)
    inputs = [tensor.clone().requires_grad_() for tensor in (r, k, v, 2 * w - 2, r[0, 0])]
    try:
        candidate = load()
        outputs = [operator(*inputs) for operator in (candidate, chunked_wkv)]
        computed, expected = ([y, *torch.autograd.grad(y, inputs, dy)] for y in outputs)
        if all((a - b).norm() <= _TOLERANCE * b.norm() for a, b in zip(computed, expected, strict=True)):
            return candidate
        problem = "disagrees with the chunked form"
    except Exception as error:  # Triton may be absent, or unable to compile for this card
        problem = f"cannot run here ({str(error).strip()[:200]})"
    log.warning(f"the Triton WKV kernel {problem}; using the chunked form")
    return chunked_wkv


def faster(kernel: Wkv, device: torch.device, shape: tuple[int, int, int, int]) -> Wkv:
    """The kernel, unless the chunked form is clearly faster, as it may be where the kernel spills its registers."""
    kernel_seconds, chunked_seconds = (_seconds(operator, device, shape) for operator in (kernel, chunked_wkv))
    is_beaten = kernel_seconds > _CLEAR_LEAD * chunked_seconds
    log.info(
        f"WKV at head size {shape[-1]}: the Triton kernel takes {1000 * kernel_seconds:.1f} ms and the chunked form "
        f"{1000 * chunked_seconds:.1f} ms; using the {'chunked form' if is_beaten else 'kernel'}"
    )
    return chunked_wkv if is_beaten else kernel


def _seconds(operator: Wkv, device: torch.device, shape: tuple[int, int, int, int]) -> float:
    """Of a forward and a backward pass. It is the least of several, since the first may compile."""
    values = torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)
    inputs = [tensor.clone().requires_grad_() for tensor in (values, values, values, values - 2, values[0, 0])]
    times = []
    for _ in range(4):
        torch.get_device_module(device).synchronize(device)
        started = time.perf_counter()
        torch.autograd.grad(operator(*inputs), inputs, values)
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)
