"""--fsdp: each rank keeps only some rows of each weight."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.engine.parallel import OneRank
from trainer.optim.norm import gradient_norm
from trainer.optim.sharding import Sharding
from trainer.runtime.shard_group import whole_job
from trainer.tasks.task import Task


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "to_local")


class Sharded(OneRank):
    """FSDP2. The optimizer works on plain local shards, so it is the same code as without."""

    def __init__(self, task: Task, bf16_gradients: bool, bf16_products: bool) -> None:
        _fully_shard(task, bf16_gradients, gathers_bf16=bf16_products and task.always_autocasts)
        super().__init__(task)
        self.group = whole_job(self.ranks)
        for name, weight in self.trained.items():
            if _is_sharded(weight):
                self.trained[name] = self._own_part(name)
                values = self._rows_each(name) * weight.shape[1:].numel()
                bounds = tuple(min(rank * values, weight.numel()) for rank in range(self.ranks.size + 1))
                self.shardings[name] = Sharding(tuple(weight.shape), weight.stride(), bounds)

    def _own_part(self, name: str) -> Tensor:
        weight: Any = self.weights[name].detach()
        return weight.to_local() if _is_sharded(weight) else weight

    def _rows_each(self, name: str) -> int:
        return -(-len(self.weights[name]) // self.ranks.size)

    def finish_backward(self) -> None:
        """Each backward pass has exchanged its own: held back, gradients would stay whole, and fill the memory."""
        whole = []
        for name, shard in self.trained.items():
            gradient: Any = self.weights[name].grad
            if gradient is None:
                continue
            if name in self.shardings:
                shard.grad, self.weights[name].grad = gradient.to_local(), None
            else:
                whole.append(gradient)
        if whole:
            dist.all_reduce(joined := nn.utils.parameters_to_vector(whole).div_(self.ranks.size))
            parts = joined.split([gradient.numel() for gradient in whole])
            torch._foreach_copy_(whole, [part.view_as(gradient) for part, gradient in zip(parts, whole, strict=True)])

    def gradient_norm(self) -> Tensor:
        counted = (shard for name, shard in self.trained.items() if self.ranks.is_first or name in self.shardings)
        dist.all_reduce(squared := gradient_norm(counted, self.ranks.device).square())
        return squared.sqrt()

    def whole_weight(self, name: str) -> Tensor:
        return self.whole(self._own_part(name), name)

    def whole(self, shard: Tensor, name: str) -> Tensor:
        if not _is_sharded(self.weights[name]) or shard.ndim == 0:
            return shard
        padded = shard.new_zeros(self.ranks.size, self._rows_each(name), *shard.shape[1:])
        padded[self.ranks.rank, : len(shard)] = shard
        dist.all_gather(list(padded), padded[self.ranks.rank].clone())
        return padded.flatten(0, 1)[: len(self.weights[name])]

    def load(self, shard: Tensor, whole: Tensor, name: str) -> None:
        if name in self.shardings and shard.ndim:
            whole = whole[self.ranks.rank * self._rows_each(name) :][: len(shard)]
        shard.copy_(whole)


def _fully_shard(task: Task, bf16_gradients: bool, gathers_bf16: bool) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for tensor in task.state_dict().values():
        dist.broadcast(tensor, 0)
    mesh = dist.device_mesh.init_device_mesh(task.ranks.device.type, (task.ranks.size,))
    whole = {parameter for parameter in task.parameters() if parameter.ndim == 0}  # FSDP cannot cut them
    if gathers_bf16:
        # Autocast rounds a block's matrices anyway. Its norms and biases would lose by it, and are small.
        named = (pair for block in task.layers() for pair in block.named_parameters())
        whole |= {parameter for name, parameter in named if parameter.ndim < 2 or not name.endswith("weight")}
    for module in (*task.layers(), task):
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if gathers_bf16 and module is not task else None,
            reduce_dtype=torch.bfloat16 if bf16_gradients else torch.float32,
            cast_forward_inputs=False,
        )
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=whole, reshard_after_forward=True)
