"""Trial passes on made-up samples before training: what gets a gradient, and what it costs."""

import contextlib
import logging
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.feed.feed import describe_sample
from dali_pipe.feed.packing import Packing, RowPacker
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import Batch, packing_to_device
from trainer.data.synthetic import synthetic_batch
from trainer.data.training import TrainData
from trainer.engine.buffers import Buffers
from trainer.models.tower import Flops
from trainer.models.trial_input import synthetic_media
from trainer.runtime.precision import Precision
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")
_SAMPLES = 2


def trial_batch(task: Task, data: TrainData, size: int, length: int | None = None) -> Batch:
    """Its captions have `length` tokens, or fill the context."""
    codec, device = TokenCodec(data.tokenizer), task.ranks.device
    layout, texts = data.layout, size * data.layout.texts
    media = synthetic_media(data.spec, size * layout.media, device)
    lengths = np.full(texts, length or codec.context_length)
    batch = synthetic_batch(media, codec, np.arange(texts), lengths, device, layout.texts)
    if packer := task.encoder.text.row_packer(device):  # a GPU's would add spare rows
        packing = packing_to_device(RowPacker(int(lengths[0]) + packer.extra, extra=packer.extra)(lengths), device)
        batch.packing = Packing(*(part[:texts] for part in packing))
    if task.needs_labels and data.dataset:
        ((part, (entry,)),) = data.dataset.entries(0, 1)
        batch.info = [describe_sample(data.dataset, 0, part, entry)] * size
    rows = {"media": size * layout.media, "text": texts}
    batch.arrays |= {
        name: torch.ones(rows.get(name, size), of.width, device=device) for name, of in task.arrays.items()
    }
    for name, width in (("has_title", layout.documents), ("query_parts", 2)) if data.relations else ():
        batch.arrays[name] = torch.ones(size, width, dtype=torch.bool, device=device)
    return batch


@contextlib.contextmanager
def leaving_no_trace(task: Task) -> Iterator[None]:
    buffers = Buffers(task)
    before = buffers.snapshot()
    yield
    task.zero_grad()
    buffers.restore(before)


def measure_flops(task: Task, data: TrainData, precision: Precision) -> Flops:
    """Also freezes what the task never uses, whose gradient the ranks would wait for forever."""
    weights = {name: tensor for name, tensor in task.weights().items() if tensor.requires_grad}
    if not weights:
        raise InputError("every parameter is frozen, so there is nothing to train")
    if not task.is_own and (counted := task.flops(data.spec)):  # a model that counts its work uses all its parameters
        return counted
    with leaving_no_trace(task):
        flops = _tried_flops(task, data, precision)
        unused = [name for name, tensor in weights.items() if tensor.grad is None]
    if adapters := [name for name in unused if task.encoder.is_new(name)]:
        raise InputError(f"{adapters[0]} and {len(adapters) - 1} more get no gradient. Choose other --lora-targets.")
    if task.has_own_forward:
        unused = _surely_unused(task, weights.keys(), unused)
    if unused:
        log.info(f"{len(unused)} tensors take no part in this task and stay as they are, such as {unused[0]}")
    for name in unused:
        weights[name].requires_grad_(False)
    return flops


def measure_early_flops(task: Task, data: TrainData, precision: Precision, size: int) -> Flops:
    """Also finds out whether the tower takes this --early-image-size at all."""
    if data.spec.modality != "image":
        raise InputError("--early-image-size has no effect on an audio model")
    task.encoder.media.allow_other_sizes()
    try:
        with leaving_no_trace(task):
            tried = _tried_flops(task, data.at_size(size), precision)
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"--early-image-size {size}: this model's tower cannot take that size ({cause})") from error
    return (not task.is_own and task.flops(data.at_size(size).spec)) or tried


def _tried_flops(task: Task, data: TrainData, precision: Precision) -> Flops:
    """Leaves gradients on the weights."""
    context = TokenCodec(data.tokenizer).context_length
    full = _count(task, trial_batch(task, data, _SAMPLES), precision)
    if not (task.needs_captions and task.encoder.text.row_packer(task.ranks.device)) or "text" in task.arrays:
        return Flops(full)
    short = min(3, context - 1)
    per_token = (full - _count(task, trial_batch(task, data, _SAMPLES, short), precision)) / (context - short)
    return Flops(full - per_token * context, per_token / data.layout.texts)


def _count(task: Task, batch: Batch, precision: Precision) -> float:
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        with precision.autocast():
            outputs = task(batch)
        if not isinstance(outputs, dict) or not all(isinstance(output, Tensor) for output in outputs.values()):
            raise InputError(f"--task {task.config.task}: its forward must give a dict of tensors")
        if not (live := [output.sum() for output in outputs.values() if output.requires_grad]):
            raise InputError("nothing that the model gives depends on a parameter that trains")
        torch.autograd.backward(live)
    return counter.get_total_flops() / len(batch)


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
