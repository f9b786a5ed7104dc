"""Spreading a task over the ranks. Both ways average the gradients and show the same whole tensors to a checkpoint."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer.engine.compiling import chunk_bytes
from trainer.runtime.garbage import collect_everything
from trainer.runtime.ranks import Ranks
from trainer.tasks.task import Task


class Replicated:
    """DDP, or nothing at all on one rank."""

    def __init__(self, task: Task, ranks: Ranks, bf16_gradients: bool) -> None:
        self.task, self.ranks, self.bf16_gradients = task, ranks, bf16_gradients
        self.module: nn.Module = task
        self.wrap()

    def wrap(self) -> None:
        """Call again whenever other parameters have become trainable."""
        if self.ranks.size == 1:
            return
        if self.module is not self.task:
            self.module = self.task
            collect_everything()  # the earlier wrapper's hooks go with it
        # Batch norm's statistics are exchanged only for evaluation. The argument was renamed within torch 2.11 to 2.14.
        is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        options: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
        options["find_unused_parameters"] = self.task.has_own_forward  # as with experts, or dropped layers
        self.module = DistributedDataParallel(self.task, gradient_as_bucket_view=True, **options)
        # DDP times every hundredth step for its own statistics, and waits for the device to do so.
        self.module._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        # Only the compiler reads this from here on, so the exchange keeps its small buckets.
        self.module.bucket_bytes_cap = chunk_bytes(self.task)
        if self.bf16_gradients:
            self.module.register_comm_hook(self.ranks, _exchange_in_bf16)
        elif self.ranks.device.type == "cpu" and self.ranks.size > 2:
            self.module.register_comm_hook(self.ranks, _exchange_in_rank_order)

    def exchanging(self, enabled: bool) -> contextlib.AbstractContextManager:
        if enabled or not isinstance(self.module, DistributedDataParallel):
            return contextlib.nullcontext()
        return self.module.no_sync()

    def own_part(self, parameter: Tensor) -> Tensor:
        return parameter

    def gradient_norm(self, parameters: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The global norm. Each pair is a parameter and this rank's part of it."""
        return _norm([grad for _, own in parameters if (grad := own.grad) is not None], self.ranks.device)

    def finish_backward(self, parameters: list[tuple[Tensor, Tensor]]) -> None:
        """Leave the averaged gradients on this rank's parts."""

    def whole(self, own: Tensor, parameter: Tensor) -> Tensor:
        """Put together a tensor that is divided as `parameter` is. All ranks must call."""
        return own

    def divide(self, whole: Tensor, parameter: Tensor) -> Tensor:
        return whole


def _exchange_in_bf16(ranks: Ranks, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # torch's own hook refuses gloo.
    gradients = bucket.buffer()
    exchange: Any = dist.all_reduce((gradients / ranks.size).bfloat16(), async_op=True)
    return exchange.get_future().then(lambda done: gradients.copy_(done.value()[0]))


def _exchange_in_rank_order(ranks: Ranks, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # A ring adds in an order that depends on an element's place in its bucket, and DDP rearranges the buckets after
    # its first step. So the first step after a resume would differ in its last bits.
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(ranks.size)]
    exchange: Any = dist.all_gather(parts, gradients, async_op=True)
    return exchange.get_future().then(lambda _: gradients.copy_(functools.reduce(torch.add, parts)).div_(ranks.size))


def _norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    if not gradients:
        return torch.zeros((), device=device)
    if device.type == "cpu":  # a dot product is faster, and rounds less, than torch's norm kernel here
        # Its last bit depends on the memory's alignment, which differs in DDP's first step, and so after a resume.
        aligned = (gradient.clone() if gradient.data_ptr() % 64 else gradient for gradient in gradients)
        return torch.stack([torch.dot(flat := gradient.reshape(-1), flat) for gradient in aligned]).sum().sqrt()
    # Each norm costs the host a tensor, and most parameters are short vectors.
    vectors, others = ([gradient for gradient in gradients if (gradient.ndim == 1) == kind] for kind in (True, False))
    return torch.stack(torch._foreach_norm([*others, torch.cat(vectors)] if vectors else others)).norm()


def _is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "to_local")


class Sharded(Replicated):
    """FSDP2. The optimizer works on plain local shards, so it is the same code as under DDP."""

    def __init__(self, task: Task, ranks: Ranks, bf16_gradients: bool, bf16_products: bool) -> None:
        self._gathers_bf16 = bf16_products and task.always_autocasts
        super().__init__(task, ranks, bf16_gradients)

    def wrap(self) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for tensor in self.task.state_dict().values():
            dist.broadcast(tensor, 0)
        mesh = dist.device_mesh.init_device_mesh(self.ranks.device.type, (self.ranks.size,))
        whole = {parameter for parameter in self.task.parameters() if parameter.ndim == 0}  # FSDP cannot cut them
        if self._gathers_bf16:
            # Autocast rounds a block's matrices anyway. Its norms and biases would lose by it, and are small.
            named = (pair for block in self.task.layers() for pair in block.named_parameters())
            whole |= {parameter for name, parameter in named if parameter.ndim < 2 or not name.endswith("weight")}
        for module in (*self.task.layers(), self.task):
            policy = MixedPrecisionPolicy(
                param_dtype=torch.bfloat16 if self._gathers_bf16 and module is not self.task else None,
                reduce_dtype=torch.bfloat16 if self.bf16_gradients else torch.float32,
                cast_forward_inputs=False,
            )
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=whole, reshard_after_forward=True)

    @contextlib.contextmanager
    def exchanging(self, enabled: bool) -> Iterator[None]:
        yield  # holding gradients back would keep them whole, which is the memory that sharding saves

    def own_part(self, parameter: Any) -> Tensor:
        return parameter.detach().to_local() if _is_sharded(parameter) else parameter

    def finish_backward(self, parameters: list[tuple[Any, Tensor]]) -> None:
        whole = []
        for parameter, own in parameters:
            if parameter.grad is None:
                continue
            if _is_sharded(parameter):
                own.grad, parameter.grad = parameter.grad.to_local() if own.numel() else None, None
            else:
                whole.append(parameter.grad)
        if whole:
            dist.all_reduce(joined := nn.utils.parameters_to_vector(whole).div_(self.ranks.size))
            parts = joined.split([gradient.numel() for gradient in whole])
            torch._foreach_copy_(whole, [part.view_as(gradient) for part, gradient in zip(parts, whole, strict=True)])

    def gradient_norm(self, parameters: list[tuple[Tensor, Tensor]]) -> Tensor:
        counted = [pair for pair in parameters if self.ranks.is_first or _is_sharded(pair[0])]
        squared = super().gradient_norm(counted).square()
        dist.all_reduce(squared)
        return squared.sqrt()

    def whole(self, own: Tensor, parameter: Any) -> Tensor:
        if not _is_sharded(parameter) or own.ndim == 0:
            return own
        rows = -(-len(parameter) // self.ranks.size)
        padded = own.new_zeros(self.ranks.size, rows, *own.shape[1:])
        padded[self.ranks.rank, : len(own)] = own
        dist.all_gather(list(padded), padded[self.ranks.rank].clone())
        return padded.flatten(0, 1)[: len(parameter)]

    def divide(self, whole: Tensor, parameter: Tensor) -> Tensor:
        if not _is_sharded(parameter) or whole.ndim == 0:
            return whole
        rows = -(-len(whole) // self.ranks.size)
        return whole[self.ranks.rank * rows : (self.ranks.rank + 1) * rows]
