"""Recomputing whole blocks in the backward pass, for any tower."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        norms = [module for module in block.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        block.forward = functools.partial(_recomputed, block.forward, norms)


def _recomputed(forward: Callable, norms: list[Any], *inputs: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **named)
    if norms and not torch.compiler.is_compiling():  # the compiler repeats no change to a buffer
        named["context_fn"] = lambda: (contextlib.nullcontext(), _keeping_statistics(norms))
    return checkpoint(forward, *inputs, use_reentrant=False, **named)


@contextlib.contextmanager
def _keeping_statistics(norms: list[Any]) -> Iterator[None]:
    """The second pass updates copies."""
    kept = [dict(norm._buffers) for norm in norms]
    for norm in norms:
        norm._buffers.update({name: buffer.clone() for name, buffer in norm.named_buffers(recurse=False)})
    try:
        yield
    finally:
        for norm, buffers in zip(norms, kept, strict=True):
            norm._buffers.update(buffers)
