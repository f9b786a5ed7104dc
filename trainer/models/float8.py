"""Float8 products for a linear layer. Weights stay float32, under their own names.

A tensor is scaled by what earlier steps saw of it, so that rounding it need not wait for a pass that finds its peak.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.models.token_linear import TokenLinear, summed_over_tokens

ALIGNMENT = 16  # of the sides of a matrix, for the float8 kernels
FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)  # of input, weight and the output's gradient


def check_float8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise InputError(f"--float8 needs an Ada, Hopper or later GPU, not {torch.cuda.get_device_name(device)}")


def _rounded(x: Tensor, scales: Tensor, role: int) -> Tensor:
    """What is out of range saturates."""
    limit = torch.finfo(FORMATS[role]).max
    return (x.float() * scales[role]).clamp(-limit, limit).to(FORMATS[role])


def _row_peaks(x: Tensor) -> Tensor:
    """The kernel that makes the rows finds these as it goes."""
    return x.abs().amax(-1).flatten().float()


def _peaks(*of_rows: Tensor) -> Tensor:
    """Four partial ones for each tensor, and four zeros, in a form that compiles to a single kernel."""
    length = 4 * ((of_rows[0].shape[0] + of_rows[1].shape[0]) // 4 + 1)
    roles = torch.arange(4, device=of_rows[0].device)[:, None]
    first, second, third = (
        torch.where(roles == at, F.pad(peaks, (0, length - peaks.shape[0])), 0) for at, peaks in enumerate(of_rows)
    )
    return (first + second + third).view(16, -1).amax(1)


def peaks_in(gradients: Tensor) -> Tensor:
    """[..., 3], from the gradients of layers' `scales`."""
    return gradients.unflatten(-1, (4, 4)).amax(-1)[..., :3]


def _as_rows(x: Tensor) -> Tensor:
    """Their count is the inner side of the weight's gradient, so it must be aligned too."""
    rows = x.flatten(0, -2)
    return F.pad(rows, (0, 0, 0, -rows.shape[0] % ALIGNMENT)) if rows.shape[0] % ALIGNMENT else rows


def _product(a: Tensor, b: Tensor, unscale_a: Tensor, unscale_b: Tensor, dtype: torch.dtype, **options: Any) -> Tensor:
    """a @ b.T"""
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, unscale_a, unscale_b, out_dtype=dtype, **options)


def _shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    return rows[: x.numel() // x.shape[-1]].unflatten(0, x.shape[:-1])


class _Linear(torch.autograd.Function):
    """The three tensors' peaks leave as the gradient of `scales`, so the compiler sees no change of state."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        x8, weight8 = _as_rows(_rounded(x, scales, 0)), _rounded(weight, scales, 1)
        ctx.save_for_backward(x8, weight8, scales, _row_peaks(x), _row_peaks(weight))
        ctx.weight_dtype = weight.dtype
        is_fused = bias is not None and x.dtype != torch.float32  # the kernel adds no bias in float32
        fused = bias.to(x.dtype) if is_fused and bias is not None else None
        output = _shaped_like(_product(x8, weight8, scales[4], scales[8], x.dtype, bias=fused, use_fast_accum=True), x)
        return output if is_fused or bias is None else output + bias

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x8, weight8, scales, *peaks = ctx.saved_tensors
        rounded = _rounded(upstream, scales, 2).contiguous()
        # This makes the compiler read it back for the bias. Computing it again would read four times the bytes.
        rounded = rounded.as_strided(rounded.shape, rounded.stride())
        upstream8 = _as_rows(rounded)
        return (
            _shaped_like(_product(upstream8, weight8.T, scales[12], scales[8], upstream.dtype), upstream),
            _product(upstream8.T, x8.T, scales[12], scales[4], ctx.weight_dtype),
            summed_over_tokens(rounded.float()) * scales[12] if ctx.needs_input_grad[2] else None,
            _peaks(*peaks, _row_peaks(upstream)),
        )


def scale_table(scales: Tensor) -> Tensor:
    """A row for each layer: its three scales, and then their inverses, each on 16 bytes of its own for cuBLAS."""
    return F.pad(torch.cat([scales[:, None], F.pad(1 / scales[..., None], (0, 2))], 1), (0, 1)).flatten(1)


class Float8Linear(TokenLinear):
    """Rounds only while it trains, so validation scores the weights that an export has."""

    scales: Tensor  # its row of `scale_table`

    def multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (self.training and self.weight.requires_grad):
            return F.linear(x, weight, bias)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        with torch.autocast(device, enabled=False):
            return _Linear.apply(x.to(dtype), weight, bias, self.scales)
