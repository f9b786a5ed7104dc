"""Building the optimizer, with its state allocated, and sorting parameters into its groups."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from trainer.adam8bit import AdamW8bit
from trainer.config import TrainConfig
from trainer.tasks.task import Task


def build_optimizer(config: TrainConfig, task: Task, tensors: Mapping[str, Tensor]) -> torch.optim.Optimizer:
    """`tensors` are the trainable parameters, or this rank's shards of them."""
    shapes = {name: tensor.shape for name, tensor in task.weights().items()}
    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, tensor in tensors.items():
        roles = task.roles(name)
        lr, decay = (_most_specific(config, roles, setting) for setting in ("lr", "weight_decay"))
        is_vector = sum(size > 1 for size in shapes[name]) < 2 and len(shapes[name]) != 2
        if not config.decay_all and (is_vector or task.is_undecayed(name)):
            decay = 0.0
        groups.setdefault((lr, decay), {"params": [], "peak_lr": lr, "weight_decay": decay})["params"].append(tensor)

    betas = (config.betas[0], config.betas[1])
    if config.optimizer == "adamw8bit":
        return AdamW8bit(list(groups.values()), betas, config.eps)
    # Allocated now, so that a checkpoint can be copied in, and a skipped first step leaves zeros and not garbage.
    moments = ("momentum_buffer",) if config.optimizer == "sgd" else ("exp_avg", "exp_avg_sq")
    state = {tensor: {name: torch.empty_like(tensor) for name in moments} for tensor in tensors.values()}
    optimizer: torch.optim.Optimizer
    # The first optimizer takes seconds to import torch's compiler, and filling fresh memory needs no interpreter.
    with ThreadPoolExecutor(1) as background:
        zeroed = background.submit(torch._foreach_zero_, [moment for own in state.values() for moment in own.values()])
        if config.optimizer == "sgd":
            optimizer = torch.optim.SGD(list(groups.values()), momentum=config.momentum, fused=True)
        else:
            kind = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
            optimizer = kind(list(groups.values()), betas=betas, eps=config.eps, fused=True)
            for tensor, own in state.items():
                own["step"] = torch.zeros((), device=tensor.device)
    zeroed.result()
    optimizer.state.update(state)
    return optimizer


def _most_specific(config: TrainConfig, roles: list[str], setting: str) -> float:
    values = (getattr(config, f"{role}_{setting}") for role in roles)
    return next((value for value in values if value is not None), getattr(config, setting))
