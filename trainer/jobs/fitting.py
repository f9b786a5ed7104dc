"""Fitting a step into the device's memory: how many samples at a time, and how much to recompute."""

import logging
import math
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dali_pipe.loading.memory import device_bytes
from trainer.data.training import TrainData, prefetch_for
from trainer.engine.compiling import compiles
from trainer.jobs.measuring import leaving_no_trace, trial_batch
from trainer.models.encoder import Encoder
from trainer.models.recomputing import recompute_blocks
from trainer.runtime.precision import Precision
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")
_LARGEST_BATCH = {"cpu": 256, "cuda": 4096}
# Of the free memory. A batch size that is chosen stays with the run, so it leaves more to spare than one that is given.
_USABLE_FOR_BATCH, _USABLE_FOR_BUDGET = 0.75, 0.92
# Budgets are shares of the activations. Down to the first a transformer repeats no product. Down to the second that
# costs less than accumulation's second pass. Below the third, whole blocks are recomputed.
_CHEAP_BUDGET, _ONE_PASS_BUDGET, LEAST_BUDGET = 0.65, 0.4, 0.3
_BUDGET_STEPS = 20  # few, so that a restart finds its compiled code in the cache
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_dot_product")


def takes_budget(config: TrainConfig, encoder: Encoder, device: torch.device) -> bool:
    """Whether the compiler can be told how much to keep. What users' code keeps is beyond it."""
    is_ours = not (encoder.spec.own or isinstance(config.task, OwnCode))
    is_compiled = device.type == "cuda" and compiles(config, device) and encoder.media.compiles_whole
    return is_ours and is_compiled and config.activation_checkpointing is not False


class _Storages(dict[int, Tensor]):
    def note(self, tensor: Tensor) -> Tensor:
        self[tensor.untyped_storage()._cdata] = held = tensor.detach()  # so that no other gets its address
        return held

    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.values())


class _AroundProducts(TorchDispatchMode):
    """What goes into and comes out of products. A compiled transformer keeps these, and fuses the rest away."""

    def __init__(self, kept: _Storages) -> None:
        super().__init__()
        self._kept = kept

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.__name__.startswith(_PRODUCTS):
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            for tensor in tensors if any(tensor.requires_grad for tensor in tensors) else ():
                self._kept.note(tensor)
        return result


class Room(NamedTuple):
    """Where a step is to run."""

    free: float  # bytes on a device, beside the weights
    ranks: int
    ranks_on_node: int
    takes_budget: bool

    @classmethod
    def here(cls, task: Task) -> "Room":
        ranks = task.ranks
        on_node = sum(device.host == ranks.devices[ranks.rank].host for device in ranks.devices)
        free = min(ranks.gather(free_bytes(ranks.device)))
        return cls(free, ranks.size, on_node, takes_budget(task.config, task.encoder, ranks.device))


class Footprint:
    """What a step needs beside the weights, from two small trials. All ranks call."""

    def __init__(
        self, task: Task, data: TrainData, precision: Precision, room: Room | None = None, tokens: int | None = None
    ) -> None:
        """Captions have so many `tokens`, or else fill the context."""
        self._task, self._data, config, room = task, data, task.config, room or Room.here(task)
        self._takes_budget, self._ranks, self._free = room.takes_budget, room.ranks, room.free
        small, large = (self._activation_bytes(precision, size, tokens) for size in (2, 4))
        self._per_sample = (large - small) / 2
        blocks = max(1, len(task.encoder.layers("media")))
        if config.activation_checkpointing and not self._takes_budget:
            self._per_sample *= 1 + 20 / blocks  # the one block that is being recomputed holds about 20 of its inputs
        self._in_flight = 1 / blocks  # the share of the activations that the backward pass works on at a time
        # Gradients, two moments and perhaps an average are still to come.
        copies = 3.0 + bool(config.ema_decay)
        if room.ranks > 1:  # gradients lie in their buckets too, and a node's ranks divide the rest
            copies = copies / room.ranks if config.fsdp else 2 + (copies - 1) / room.ranks_on_node
        self._trained = sum(p.nbytes for p in task.parameters() if p.requires_grad)
        self._fixed, self._blocks = small + copies * self._trained, blocks

    def _activation_bytes(self, precision: Precision, size: int, tokens: int | None) -> int:
        task, kept = self._task, _Storages()
        watcher: Any = torch.autograd.graph.saved_tensors_hooks(kept.note, lambda tensor: tensor)
        if self._takes_budget and task.encoder.media.savings:
            watcher = _AroundProducts(kept)
        batch = trial_batch(task, self._data, size, tokens)
        with leaving_no_trace(task), precision.autocast(), watcher:
            task(batch)
        return kept.nbytes()

    def loader_bytes(self, size: int, global_batch: int | None) -> int:
        """At most what the loader holds on the device, with the step's own batches."""
        data, config = self._data, self._task.config
        held, transform = max(size, (global_batch or 0) // self._ranks), data.transform()
        prefetch, threads = prefetch_for(config.prefetch, held // size), config.decode_threads or data.ranks.cores
        held, size = held * data.layout.media, size * data.layout.media
        return held * transform.sample_bytes(False) + device_bytes(transform, size, prefetch, False, threads)

    def peak_bytes(self, size: int, budget: float) -> float:
        """Without the loader's. A rank's own gradients come as the activations go."""
        kept = budget + self._in_flight * (budget < 1) if budget >= LEAST_BUDGET else (1 + 20 / self._blocks) / 16
        return self._fixed + max(size * self._per_sample * kept - self._trained, 0)

    def _affordable(self, size: int, global_batch: int | None, usable: float) -> float:
        """The share of the activations that fits."""
        room = usable * self._free - self._fixed - self.loader_bytes(size, global_batch)
        wanted = size * self._per_sample
        return room / wanted if wanted else math.copysign(math.inf, room)

    def largest_batch(self, global_batch: int | None) -> int:
        """A rank's whole share, if a little recomputing lets it fit, and else the greatest power of two that does."""
        config, ranks = self._task.config, self._task.ranks
        share = (global_batch or 0) // self._ranks
        in_one_pass = self._takes_budget and share and self._budget(share, global_batch) >= _ONE_PASS_BUDGET
        size = share if in_one_pass else _LARGEST_BATCH["cuda" if self._takes_budget else ranks.device.type]
        kept = _ONE_PASS_BUDGET if self._takes_budget and config.activation_checkpointing else 1
        while not in_one_pass and size > 1 and self._affordable(size, global_batch, _USABLE_FOR_BATCH) < kept:
            size //= 2
        return min(ranks.gather(size))

    def _budget(self, size: int, global_batch: int | None) -> float:
        return self._affordable(size, global_batch, _USABLE_FOR_BUDGET) - self._in_flight

    def activation_budget(self, size: int, global_batch: int) -> float:
        most = _CHEAP_BUDGET if self._task.config.activation_checkpointing else 1
        budget = min(most, *self._task.ranks.gather(self._budget(size, global_batch)))
        return math.floor(max(0, budget) * _BUDGET_STEPS) / _BUDGET_STEPS


def plan_recomputing(task: Task, data: TrainData, precision: Precision) -> float:
    """The share of the activations that the compiler is to keep."""
    if not takes_budget(task.config, task.encoder, task.ranks.device):
        return 1.0
    budget = Footprint(task, data, precision).activation_budget(data.plan.micro_batch, data.plan.global_batch)
    if budget < LEAST_BUDGET:
        log.info("memory: each block is recomputed in the backward pass. A smaller --batch-size may be faster")
        recompute_blocks(task.encoder.layers().values())
        return 1.0
    if budget < 1:
        log.info(f"memory: {budget:.0%} of the activations are kept, and the rest recomputed")
    return budget


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
