"""A linear layer for [rows, tokens, width], in a form that compiles to fewer passes over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def summed_over_tokens(x: Tensor) -> Tensor:
    """Within each row first, which the compiler does in the kernel that makes `x`. One sum would read it all again."""
    return x.sum(-2, dtype=torch.float32).reshape(-1, x.shape[-1]).sum(0)


class _BiasGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, bias: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return upstream, summed_over_tokens(upstream)


class TokenLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight, self.bias)

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None or x.ndim != 3 or not (torch.compiler.is_compiling() and torch.is_grad_enabled()):
            return F.linear(x, weight, bias)
        return _BiasGradient.apply(F.linear(x, weight, bias.detach()), bias)
