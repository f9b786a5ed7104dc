"""The optimizers: torch's fused kernels, which clip and skip on the device, without `torch.optim` around them.

That wrapper sorts and checks every tensor on every step, which costs the host as much as a tower's forward pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Group:
    lr: float  # at its peak
    weight_decay: float
    betas: tuple[float, ...]
    eps: float
    momentum: float
    parameters: dict[str, Tensor] = field(default_factory=dict)  # or this rank's shards of them

    def with_gradients(self) -> tuple[list[str], list[Tensor], list[Tensor]]:
        """Names, parameters and gradients. What was frozen on the way has none, and empty shards are left out."""
        held = (pair for pair in self.parameters.items() if pair[1].numel())
        with_gradient = [(name, tensor, grad) for name, tensor in held if (grad := tensor.grad) is not None]
        return tuple(map(list, zip(*with_gradient, strict=True))) if with_gradient else ([], [], [])  # type: ignore[return-value]


@dataclass(frozen=True)
class Update:
    lr_factor: float
    momentum: float | None  # in place of beta 1 or SGD's own, where the schedule moves it
    divisor: Tensor | None  # of the gradients, which is how they are clipped and unscaled
    skip: Tensor  # 1.0 leaves everything as it is


class Optimizer:
    """All state is allocated at once, so that a checkpoint can be copied in."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.parameters = {name: tensor for group in groups for name, tensor in group.parameters.items()}
        self.state: dict[str, dict[str, Tensor]] = {}  # by kind, and then by parameter

    def step(self, update: Update) -> None:
        raise NotImplementedError

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        """For arithmetic outside the fused kernels."""

    def zero_grad(self) -> None:
        for tensor in self.parameters.values():
            tensor.grad = None

    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each tensor of the state, after its parameter's name and its kind."""
        for kind, tensors in self.state.items():
            yield from ((name, kind, tensor) for name, tensor in tensors.items())

    def _zeros(self) -> dict[str, Tensor]:
        return {name: torch.zeros_like(tensor) for name, tensor in self.parameters.items()}


class Sgd(Optimizer):
    def __init__(self, groups: list[Group]) -> None:
        super().__init__(groups)
        self.state = {"momentum_buffer": self._zeros()}

    def step(self, update: Update) -> None:
        for group in self.groups:
            momentum = group.momentum if update.momentum is None else update.momentum
            names, parameters, gradients = group.with_gradients()
            if names:
                torch._fused_sgd_(
                    parameters, gradients, [self.state["momentum_buffer"][name] for name in names if momentum],
                    lr=group.lr * update.lr_factor, weight_decay=group.weight_decay, momentum=momentum,
                    dampening=0, nesterov=False, maximize=False, is_first_step=False,
                    grad_scale=update.divisor, found_inf=update.skip,
                )  # fmt: skip


class Adam(Optimizer):
    MOMENTS = ("exp_avg", "exp_avg_sq")

    def __init__(self, groups: list[Group], decoupled: bool = True) -> None:
        super().__init__(groups)
        self._kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
        self._steps = torch.zeros(len(self.parameters), device=next(iter(self.parameters.values())).device)
        self.state = {"step": dict(zip(self.parameters, self._steps, strict=True))}
        self._allocate()

    def _allocate(self) -> None:
        self.state |= {kind: self._zeros() for kind in self.MOMENTS}

    def step(self, update: Update) -> None:
        self._steps += 1 - update.skip
        self._move(update)

    def _move(self, update: Update) -> None:
        for group in self.groups:
            self._move_group(group, update, *(self.state[kind] for kind in self.MOMENTS))

    def _move_group(self, group: Group, update: Update, first: dict[str, Tensor], second: dict[str, Tensor]) -> None:
        names, parameters, gradients = group.with_gradients()
        if names:
            firsts, seconds, steps = (
                [moments[name] for name in names] for moments in (first, second, self.state["step"])
            )
            self._kernel(
                parameters, gradients, firsts, seconds, [], steps,
                lr=group.lr * update.lr_factor, weight_decay=group.weight_decay, eps=group.eps,
                beta1=group.betas[0] if update.momentum is None else update.momentum, beta2=group.betas[1],
                amsgrad=False, maximize=False, grad_scale=update.divisor, found_inf=update.skip,
            )  # fmt: skip
