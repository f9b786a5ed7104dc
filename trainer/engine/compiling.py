"""How towers are compiled: whole where they can be, since each compiled call costs the host its guards and wrappers."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch._functorch.config
from torch.utils._pytree import tree_leaves

from trainer.settings.config import SpeedSettings
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")

_CHUNKS = 3  # of the larger tower under DDP; a chunk's gradients are exchanged while the next is computed
_OPTIONS = {
    # Dropout draws as it does without the compiler, so a replayed micro-batch is sure to get the same masks.
    "fallback_random": True,
    # It compiles anew as packed rows grow, and can give wrong gradients (pytorch#193061).
    "triton.mix_order_reduction": False,
}
# These check the compiler's own work on every call, for a fifth of the host's time. Users' code keeps them.
_UNCHECKED = {"size_asserts": False, "alignment_asserts": False}


def compiles(settings: SpeedSettings, device: torch.device) -> bool:
    return device.type == "cuda" if settings.compile is None else settings.compile


def compiler(cuda_graphs: bool = False, checked: bool = False) -> Callable[[Callable], Callable]:
    options = _OPTIONS | ({} if checked else _UNCHECKED) | {"triton.cudagraphs": cuda_graphs}
    return functools.partial(torch.compile, dynamic=False, options=options)


def compile_task(task: Task, cuda_graphs: bool, sharded: bool, activation_budget: float = 1.0) -> None:
    """The compiler keeps `activation_budget` of the activations, and recomputes those that cost least."""
    if cuda_graphs and sharded:
        log.warning("--cuda-graphs is left off: under --fsdp the weights move, and each step would record anew")

    def compile(function: Callable) -> Callable:
        compiled = compiler(cuda_graphs and not sharded, checked=task.has_own_forward)(function)
        return compiled if activation_budget == 1 else functools.partial(_within_budget, activation_budget, compiled)

    # Each function compiles with gradient and without, and blocks share their code between the towers.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    # FSDP gathers weights between blocks, where no compiled graph can span.
    encoder = task.encoder
    whole = encoder.media.compiles_whole and not sharded
    torch._dynamo.config.optimize_ddp = whole
    for tower in encoder.towers.values():
        tower.expect_compilation()
    task.objective.compile(compiler())
    if whole:
        task.compile_towers(compile)
        return
    packed = encoder.layers("text").values() if encoder.text.row_packer(task.ranks.device) else ()
    for block in task.layers():
        forward = compile(block.forward)
        block.forward = functools.partial(_with_any_rows, forward) if block in packed else forward


def _within_budget(budget: float, compiled: Callable, *inputs: Any, **named: Any) -> Any:
    with torch._functorch.config.patch(activation_memory_budget=budget):
        return compiled(*inputs, **named)


def _with_any_rows(compiled: Callable, *inputs: Any, **named: Any) -> Any:
    for leaf in tree_leaves((inputs, named)):
        if isinstance(leaf, torch.Tensor) and leaf.ndim > 2:
            torch._dynamo.maybe_mark_dynamic(leaf, 0)
    return compiled(*inputs, **named)


def chunk_bytes(task: Task) -> int:
    """Under DDP, the compiler cuts a tower wherever it has passed so many bytes of trained weights."""
    sizes = {"media": 0, "text": 0, None: 0}
    for name, tensor in task.encoder.weights().items():
        sizes[task.encoder.tower_of(name)] += tensor.nbytes * tensor.requires_grad
    return max(25 << 20, max(sizes.values()) // _CHUNKS)
