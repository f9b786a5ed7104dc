"""Trial passes on made-up samples before training: what gets a gradient, what it costs, and how much fits."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from dali_pipe.batch import Batch
from dali_pipe.errors import InputError
from dali_pipe.feed import describe_sample
from dali_pipe.memory import device_bytes
from dali_pipe.tokens import TokenCodec
from trainer.data.synthetic import synthetic_batch
from trainer.data.training import TrainData, prefetch_for
from trainer.engine.buffers import Buffers
from trainer.models.trial_input import synthetic_media
from trainer.runtime.precision import Precision
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")
_LARGEST_BATCH = {"cpu": 256, "cuda": 4096}
_USABLE_MEMORY = 0.75


def _trial_batch(task: Task, data: TrainData, size: int) -> Batch:
    codec, device = TokenCodec(data.tokenizer), task.ranks.device
    media = synthetic_media(data.spec, size, device)
    batch = synthetic_batch(media, codec, np.arange(size), np.full(size, codec.context_length), device)
    if task.needs_labels and data.dataset:
        ((part, (entry,)),) = data.dataset.entries(0, 1)
        batch.info = [describe_sample(data.dataset, 0, part, entry)] * size
    batch.arrays = {name: torch.ones(size, array.width, device=device) for name, array in task.arrays.items()}
    return batch


@contextlib.contextmanager
def _leaving_no_trace(task: Task) -> Iterator[None]:
    buffers = Buffers(task)
    before = buffers.snapshot()
    yield
    task.zero_grad()
    buffers.restore(before)


def measure_flops(task: Task, data: TrainData, precision: Precision) -> float | None:
    """Freeze what the task never uses, which DDP would wait for forever. Returns the arithmetic for one sample."""
    weights = {name: tensor for name, tensor in task.weights().items() if tensor.requires_grad}
    if not weights:
        raise InputError("every parameter is frozen, so there is nothing to train")
    batch = _trial_batch(task, data, 2)
    if not task.is_own and task.flops(batch) is not None:  # a model that counts its own work uses all its parameters
        return None
    from torch.utils.flop_counter import FlopCounterMode

    with _leaving_no_trace(task), FlopCounterMode(display=False) as counter:
        with precision.autocast():
            outputs = task(batch)
        if not isinstance(outputs, dict) or not all(isinstance(output, Tensor) for output in outputs.values()):
            raise InputError(f"--task {task.config.task}: its forward must give a dict of tensors")
        if not (live := [output.sum() for output in outputs.values() if output.requires_grad]):
            raise InputError("nothing that the model gives depends on a parameter that trains")
        torch.autograd.backward(live)
        unused = [name for name, tensor in weights.items() if tensor.grad is None]
    if adapters := [name for name in unused if task.encoder.is_new(name)]:
        raise InputError(f"{adapters[0]} and {len(adapters) - 1} more get no gradient. Choose other --lora-targets.")
    if task.has_own_forward:
        unused = _surely_unused(task, weights.keys(), unused)
    if unused:
        log.info(f"{len(unused)} tensors take no part in this task and stay as they are, such as {unused[0]}")
    for name in unused:
        weights[name].requires_grad_(False)
    return counter.get_total_flops() / len(batch)


def measure_early_flops(task: Task, data: TrainData, precision: Precision) -> float:
    """Also finds out whether the tower takes --early-image-size at all."""
    from torch.utils.flop_counter import FlopCounterMode

    size = task.config.early_image_size
    if data.spec.modality != "image":
        raise InputError("--early-image-size has no effect on an audio model")
    task.encoder.allow_other_image_sizes()
    try:
        with _leaving_no_trace(task), FlopCounterMode(display=False) as counter, precision.autocast():
            outputs = task(_trial_batch(task, data.early(), 2))
            torch.autograd.backward([output.sum() for output in outputs.values() if output.requires_grad])
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"--early-image-size {size}: this model's tower cannot take that size ({cause})") from error
    return counter.get_total_flops() / 2


def _surely_unused(task: Task, trained: Collection[str], unused: list[str]) -> list[str]:
    """A user's code may take another path on other samples, so only our own weights and whole towers are frozen."""
    encoder = task.encoder
    idle_towers = set(encoder.towers) - {encoder.tower_of(name) for name in {*trained} - {*unused}}
    ours = () if encoder.spec.own else encoder.weights()
    sure = [name for name in unused if name in ours or encoder.tower_of(name) in idle_towers]
    if doubtful := sorted({*unused} - {*sure}):
        log.warning(
            f"{len(doubtful)} tensors got no gradient in a trial, such as {doubtful[0]}. They train only in steps "
            "whose forward pass uses them."
        )
    return sure


def _activation_bytes(task: Task, data: TrainData, precision: Precision, size: int) -> int:
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with _leaving_no_trace(task), precision.autocast(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        task(_trial_batch(task, data, size))
    return sum(kept.values())


def _data_bytes(data: TrainData, size: int, global_batch: int | None) -> int:
    """What the loader holds on the device at this batch size, and the step's own batches."""
    config, transform = data.plan.config, data.transform()
    held = max(size, (global_batch or 0) // data.ranks.size)
    prefetch, threads = prefetch_for(config.prefetch, held // size), config.decode_threads or data.ranks.cores
    return held * transform.sample_bytes(False) + device_bytes(transform, size, prefetch, False, threads)


def largest_batch(task: Task, data: TrainData, precision: Precision, global_batch: int | None) -> int:
    """The greatest power of two that fits beside the loader, with captions at full length, on every rank."""
    device = task.ranks.device
    small, large = (_activation_bytes(task, data, precision, size) for size in (2, 4))
    per_sample = (large - small) / 2
    if task.config.activation_checkpointing:  # the one block that is being recomputed holds about 20 of its inputs
        per_sample *= 1 + 20 / max(1, len(task.encoder.layers("media")))
    # Gradients, two moments and perhaps an average are still to come.
    state = (3 + bool(task.config.ema_decay)) * sum(p.nbytes for p in task.parameters() if p.requires_grad)
    room = _USABLE_MEMORY * _free_bytes(device) - small - state / (task.ranks.size if task.config.fsdp else 1)
    size = _LARGEST_BATCH[device.type]
    while size > 1 and size * per_sample + _data_bytes(data, size, global_batch) > room:
        size //= 2
    return min(task.ranks.gather(size))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
