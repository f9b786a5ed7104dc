"""Steps with several captions, a caption loss and native aspect ratios, beside open_clip's tasks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.harness.bench import Bench, Result, against_best_peer, resident_mb, seconds
from benchmarks.harness.sides import all_at_once, in_fresh_process, started
from dali_pipe.index.tokens import TokenCodec
from trainer.data.synthetic import caption_lengths, synthetic_batch
from trainer.jobs.assembly import assemble
from trainer.models.fast.naflex import coordinates
from trainer.models.registry import resolve_model
from trainer.models.trial_input import synthetic_media
from trainer.runtime.ranks import join_ranks
from trainer.settings.config import ModelSettings, TrainConfig

# The model, our further settings, and the batch on a CPU and on a GPU.
CASES: dict[str, tuple[str, dict[str, Any], int, int]] = {
    "captions": ("ViT-B-16", {"captions_per_image": 4}, 8, 256),
    "coca": ("coca_ViT-B-32", {}, 16, 256),
    "naflex": ("naflex_ViT-B-16", {"max_patches": 196}, 8, 256),
}
_MEMORY_BATCH = 64
Steps = Callable[[int], float]  # samples per second, over so many steps


def _timed(bench: Bench, size: int, step: Callable[[], object]) -> Steps:
    def work(count: int) -> None:
        for _ in range(count):
            step()
        bench.wait()

    return lambda count: size * count / seconds(lambda: work(count))


def ours(bench: Bench, case: str, size: int, compiled: bool) -> Steps:
    model, settings = CASES[case][:2]
    job: dict[str, Any] = {
        "train_data": ("synthetic",),
        "output": str(bench.scratch / "none"),
        "steps": 10**6,
        "batch_size": size,
    }
    run = assemble(TrainConfig(model=model, compile=compiled, **job | settings), join_ranks(bench.device))
    with contextlib.closing(run.task.batches(run.data, 0)) as source:
        batch = next(source)
    return _timed(bench, size, lambda: run.stepper.step([batch], 1))


def peer(bench: Bench, case: str, size: int, compiled: bool) -> Steps:
    """With one caption for each image, fused AdamW and its fused caption loss, and without clipping."""
    import open_clip
    from open_clip.task import CLIPTask, CoCaTask

    torch.backends.cuda.matmul.allow_tf32 = True
    (model, settings), device = CASES[case][:2], torch.device(bench.device)
    net = open_clip.create_model(model, load_weights=False, device=device, output_dict=True)
    task = CoCaTask(net, fused_caption_loss=True, verbose=False) if case == "coca" else CLIPTask(net, verbose=False)
    task = task.train().compile(target="task") if compiled else task.train()
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5, fused=True)
    blueprint = resolve_model(ModelSettings(model=model, max_patches=settings.get("max_patches")))
    images, codec = synthetic_media(blueprint.spec, size, device), TokenCodec(blueprint.tokenizer())
    if isinstance(images, dict):
        images = dict(
            zip(("patches", "patch_coord", "patch_valid"), (images["patches"], *coordinates(images)), strict=True)
        )
    tokens = synthetic_batch(
        None, codec, np.arange(size), caption_lengths(np.arange(size), codec.context_length), device
    ).tokens

    def step() -> None:
        with torch.autocast(bench.device, torch.bfloat16, enabled=bench.on_gpu):
            losses, _ = task({"image": images, "text": tokens})
        losses["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()

    return _timed(bench, size, step)


def measure_step(bench: Bench, case: str) -> Iterator[Result]:
    model, settings, size = *CASES[case][:2], CASES[case][2 + bench.on_gpu]
    recipes: dict[str, Any] = {name: (peer, bench, case, size, on) for name, on in bench.peer_modes(False).items()}
    with started(recipes | {"ours": (ours, bench, case, size, bench.we_compile)}) as sides:
        all_at_once(sides, 3 if bench.on_gpu else 1)
        turns = [bench.in_turns(sides, 10 if bench.on_gpu else 1) for _ in range(bench.rounds)]
        rates = {name: [each[name] for each in turns] for name in sides}
    yield against_best_peer(f"{model} step, {case}", rates, batch=size, **settings)


def _peak(side: Callable[..., Steps], bench: Bench, size: int) -> float:
    side(bench, "coca", size, bench.on_gpu)(2)  # the second step has the optimizer's state
    return torch.cuda.max_memory_allocated() / 2**20 if bench.on_gpu else resident_mb()


def measure_coca_memory(bench: Bench) -> Iterator[Result]:
    size = CASES["coca"][3] if bench.on_gpu else _MEMORY_BATCH
    peaks = [in_fresh_process(_peak, side, bench, size) for side in (ours, peer)]
    yield Result(f"coca_ViT-B-32 peak memory, batch {size}", "MB", peaks[0], peaks[1], lower_is_better=True)
