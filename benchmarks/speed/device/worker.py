"""python -m benchmarks.speed.device.worker count|time CASE FILE: one case in a process of its own."""

import collections
import gc
import json
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness.models import model_config, save_model
from benchmarks.speed.device import counting
from benchmarks.speed.device.case import Case
from benchmarks.speed.device.estimate import Counts, Kernel
from benchmarks.speed.device.steps import Step, our_step, peer_step, shallow_models
from trainer.runtime.ranks import Ranks

NODE = 8  # ranks, which share our update. open_clip's each do all of theirs
_WARM_UP, _TIMED = 3, 10


def _step(case: Case, model: str, folder: Path) -> Step:
    alone = Ranks(device=torch.device("cuda", 0))
    return peer_step(case, model) if case.side == "open_clip" else our_step(case, model, folder, alone)


def _counted(build: Callable[[], Step]) -> tuple[collections.Counter[Kernel], int]:
    torch.compiler.reset()
    gc.collect()
    before = torch.cuda.memory_allocated()
    counts, peak = counting.count_step(build())
    return counts, peak - before


def _shared_update(case: Case, model: str, folder: Path) -> dict[Kernel, int]:
    """The first rank's. Neither side's exchange is counted."""
    import torch.testing._internal.distributed.fake_pg  # registers the backend

    dist.init_process_group("fake", rank=0, world_size=NODE, store=dist.HashStore())
    ranks = Ranks(0, NODE, torch.device("cuda", 0))
    counts, _ = _counted(lambda: our_step(case._replace(batch=2, side="bf16"), model, folder, ranks, compiled=False))
    dist.destroy_process_group()
    return {kernel: times for kernel, times in counts.items() if kernel.kind == "update"}


def _count_model(case: Case, config: dict[str, Any]) -> tuple[Counts, int]:
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(config, folder := Path(scratch), case.through_transformers)
        counts, peak = _counted(lambda: _step(case, model, folder))
        assert any(kernel.name.startswith("triton") for kernel in counts), "the step did not run compiled"
        if case.side == "open_clip":
            return counts, peak
        passes = {kernel: times for kernel, times in counts.items() if kernel.kind != "update"}
        return passes | _shared_update(case, model, folder), peak


def count(case: Case) -> tuple[Counts, int]:
    counting.take_over()
    gc.disable()  # the compiler makes many objects, and little garbage
    config, total, peak = model_config(case.model, reads_ids=False), collections.Counter[Kernel](), 0
    # What we recompute depends on the whole model's size.
    for cut, weight in [(config, 1)] if case.recomputes and case.side != "open_clip" else shallow_models(config):
        counts, most = _count_model(case, cut)
        total.update({kernel: weight * times for kernel, times in counts.items()})
        peak += weight * most
    return dict(total), peak


def milliseconds(case: Case) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(model_config(case.model), folder := Path(scratch), case.through_transformers)
        step = _step(case, model, folder)
        for repeats in (_WARM_UP, _TIMED):
            began = time.perf_counter()
            for _ in range(repeats):
                step()
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - began) / _TIMED


if __name__ == "__main__":
    work, described, output = sys.argv[1:]
    Path(output).write_bytes(pickle.dumps((count if work == "count" else milliseconds)(Case(*json.loads(described)))))
