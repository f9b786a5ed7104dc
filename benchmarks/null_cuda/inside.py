"""For a process that runs on the counting runtime: its counts, and stand-ins for what links a runtime of its own."""

import ctypes
import faulthandler
import functools
import os
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters


class _Counts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_long) for name in ("launches", "waits", "captures", "devices")]


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ["LD_PRELOAD"])


@functools.cache
def _counts() -> _Counts:
    return _Counts.in_dll(_runtime(), "null_counts")


def let_this_thread_wait() -> None:
    """Leave its waits out of the count: it holds up no step."""
    _runtime().null_let_thread_wait()


def counts() -> dict[str, int]:
    """Totals so far."""
    counted = {name: getattr(_counts(), name) for name in ("launches", "waits", "captures")}
    return counted | {"compiles": counters["stats"]["unique_graphs"]}


def used_devices() -> list[int]:
    return [device for device in range(torch.cuda.device_count()) if _counts().devices >> device & 1]


def _attention(query: Tensor, key: Tensor, *rest: Any, scale: float | None = None) -> tuple[Any, ...]:
    _counts().launches += 1
    log_sums = query.new_empty(*query.shape[:3], 1, dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.long) for _ in range(2))
    return torch.empty_like(query), log_sums, None, None, query.shape[2], key.shape[2], seed, offset, None


def _attention_backward(upstream: Tensor, *inputs: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    _counts().launches += 3
    return tuple(map(torch.empty_like, inputs[:3]))


_kernels = torch.library.Library("aten", "IMPL")


def take_over() -> None:
    """cuDNN cannot run here. Its attention gets a stand-in, and convolutions take torch's own kernels."""
    faulthandler.enable()
    torch.backends.cudnn.enabled = False
    with warnings.catch_warnings(action="ignore"):
        _kernels.impl("_scaled_dot_product_cudnn_attention", _attention, "CUDA")
        _kernels.impl("_scaled_dot_product_cudnn_attention_backward", _attention_backward, "CUDA")
