"""How towers are compiled: whole where they can be, since each compiled call costs the host its guards and wrappers."""

import functools
import logging
from collections.abc import Callable

import torch

from trainer.losses.contrastive import ClipLoss
from trainer.losses.distillation import DistillationLoss
from trainer.settings.config import SpeedSettings
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")

_CHUNKS = 3  # of the larger tower under DDP; a chunk's gradients are exchanged while the next is computed
_OPTIONS = {
    # Dropout draws as it does without the compiler, so a replayed micro-batch is sure to get the same masks.
    "fallback_random": True,
    # These check the compiler's own work on every call, for a fifth of the host's time.
    "size_asserts": False,
    "alignment_asserts": False,
}


def compiles(settings: SpeedSettings, device: torch.device) -> bool:
    return device.type == "cuda" if settings.compile is None else settings.compile


def compiler(cuda_graphs: bool = False) -> Callable[[Callable], Callable]:
    return functools.partial(torch.compile, dynamic=False, options=_OPTIONS | {"triton.cudagraphs": cuda_graphs})


def compile_task(task: Task, cuda_graphs: bool, sharded: bool) -> None:
    if cuda_graphs and sharded:
        log.warning("--cuda-graphs is left off: under --fsdp the weights move, and each step would record anew")
    compile = compiler(cuda_graphs and not sharded)
    # Each function compiles with gradient and without, and blocks share their code between the towers.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    # FSDP gathers weights between blocks, where no compiled graph can span.
    whole = task.encoder.compiles_whole and not sharded
    torch._dynamo.config.optimize_ddp = whole
    task.encoder.expect_compilation()
    if isinstance(task.loss, ClipLoss | DistillationLoss):  # the others have too little arithmetic to gain from it
        task.loss.compile(compiler())
    if whole:
        task.compile_towers(compile)
        return
    for block in task.layers():
        block.forward = compile(block.forward)


def chunk_bytes(task: Task) -> int:
    """Under DDP, the compiler cuts a tower wherever it has passed so many bytes of trained weights."""
    sizes = {"media": 0, "text": 0, None: 0}
    for name, tensor in task.encoder.weights().items():
        sizes[task.encoder.tower_of(name)] += tensor.nbytes * tensor.requires_grad
    return max(25 << 20, max(sizes.values()) // _CHUNKS)
