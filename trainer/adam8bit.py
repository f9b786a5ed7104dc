"""AdamW with its moments in 8 bits.

The step is skipped and clipped on the device, through `found_inf` and `grad_scale`, which only torch's fused update
takes. So this unpacks a tensor's moments, runs that update, and packs them again into plain tensors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

_BLOCK = 256
_SMALLEST_PACKED = 4096
# A code is a root of the value over its block's greatest, which spends the levels on small values.
_FORMATS = {"exp_avg": (torch.int8, 127, 2), "exp_avg_sq": (torch.uint8, 255, 4)}


class AdamW8bit(torch.optim.Optimizer):
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps})
        for group in self.param_groups:
            for tensor in group["params"]:
                state = self.state[tensor] = {"step": torch.zeros((), device=tensor.device)}
                blocks = -(-tensor.numel() // _BLOCK)
                for name, (dtype, _, _) in _FORMATS.items():
                    if tensor.numel() < _SMALLEST_PACKED:
                        state[name] = torch.zeros_like(tensor)
                    else:
                        state[name] = tensor.new_zeros(blocks, _BLOCK, dtype=dtype)
                        state[f"{name}_scale"] = tensor.new_zeros(blocks, 1)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for tensor in group["params"]:
                if tensor.grad is None:
                    continue
                state = self.state[tensor]
                first, second = (_unpack(state, name, tensor) for name in _FORMATS)
                adamw(
                    [tensor], [tensor.grad], [first], [second], [], [state["step"]],
                    fused=True, grad_scale=self.grad_scale, found_inf=self.found_inf, amsgrad=False, maximize=False,
                    beta1=group["betas"][0], beta2=group["betas"][1],
                    lr=group["lr"], weight_decay=group["weight_decay"], eps=group["eps"],
                )  # fmt: skip
                for name, values in zip(_FORMATS, (first, second), strict=True):
                    _pack(state, name, values)


def _unpack(state: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    if f"{name}_scale" not in state:
        return state[name]
    _, levels, power = _FORMATS[name]
    codes = state[name].float() / levels
    return (codes.abs().pow(power).copysign(codes) * state[f"{name}_scale"]).flatten()[: like.numel()].view_as(like)


def _pack(state: dict[str, Tensor], name: str, values: Tensor) -> None:
    if f"{name}_scale" not in state:
        return
    dtype, levels, power = _FORMATS[name]
    blocks = F.pad(values.flatten(), (0, -values.numel() % _BLOCK)).view(-1, _BLOCK)
    scale = state[f"{name}_scale"].copy_(blocks.abs().amax(1, keepdim=True))
    codes = ((blocks.abs() / scale.clamp_min(1e-38)).pow(1 / power) * levels).round()
    if dtype == torch.uint8:  # a second moment that fell to zero would blow the next update up
        codes = torch.where(blocks > 0, codes.clamp_min(1), codes)
    state[name].copy_(codes.copysign(blocks))
