"""The memory and time of the loss, of ranking, and of saving."""

import contextlib
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import trainer
from benchmarks.harness.bench import Bench, Result, alternate, resident_mb, seconds
from benchmarks.harness.sides import in_fresh_process
from trainer.engine.checkpointing import describe_state
from trainer.evaluation.ranking import Items, rank_of_first_match
from trainer.jobs.assembly import assemble
from trainer.losses import tiles
from trainer.losses.contrastive import ClipLoss
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.settings.config import TrainConfig
from trainer.store.checkpoint import remove_checkpoint
from trainer.store.checkpoint_writer import CheckpointWriter
from trainer.store.run_folder import RunFolder

ROWS, COLUMNS, WIDTH = 4096, 65_536, 512


def time_and_peak(bench: Bench, work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the megabytes that the work adds at its peak. On a CPU, call it once in a fresh process."""
    if not bench.on_gpu:
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        before = resident_mb("VmRSS")
        return seconds(work), resident_mb() - before
    work()
    bench.wait()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    elapsed = bench.seconds(work, 10)
    return elapsed, (torch.cuda.max_memory_allocated() - before) / 2**20


def _loss(bench: Bench, side: str) -> tuple[float, float]:
    """One rank's part of the loss and its gradient. Copies stand in for the other 15 ranks' features on both sides."""
    import open_clip

    precision = Precision("auto", torch.device(bench.device)).set_up_process()
    images, texts = (
        F.normalize(torch.randn(ROWS, WIDTH, device=bench.device), dim=1).requires_grad_() for _ in range(2)
    )
    scale = torch.tensor(30.0, device=bench.device, requires_grad=True)
    copies = COLUMNS // ROWS

    def ours() -> None:
        with torch.no_grad():
            pairs = tiles.Pairs(images, texts.repeat(copies, 1), 0, None, scale, scale * 0)
            ClipLoss().rank_part(pairs, Ranks(), tiles.Gradients.zeros(pairs))

    def peer() -> None:
        open_clip.loss.gather_features = lambda image, text, **_: (image.repeat(copies, 1), text.repeat(copies, 1))
        with precision.autocast():
            value = open_clip.ClipLoss(local_loss=True, gather_with_grad=True, world_size=copies)(images, texts, scale)
        value.backward()

    return time_and_peak(bench, ours if side == "ours" else peer)


def measure_loss(bench: Bench) -> Iterator[Result]:
    ours, peer = (in_fresh_process(_loss, bench, side) for side in ("ours", "peer"))
    for at, (what, unit) in enumerate((("time", "s"), ("memory", "MB"))):
        yield Result(
            f"loss {what}, {ROWS:,} rows against {COLUMNS:,} columns", unit, ours[at], peer[at], lower_is_better=True
        )


def _peak_while_accumulating(bench: Bench, source: Path, samples: int) -> float:
    """Of the training process, with a model so small that its activations do not count."""
    folder, tower = Path(tempfile.mkdtemp(dir=bench.scratch)), {"width": 64, "layers": 1}
    model = {"embed_dim": 64, "vision_cfg": tower | {"patch_size": 32}, "text_cfg": tower}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": model}))
    sizes: dict[str, Any] = {"batch_size": 64, "global_batch_size": samples, "steps": 4, "compile": False}
    places = {"model": f"local-dir:{folder}", "output": str(folder / "run"), "index_dir": str(bench.scratch)}
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.train(TrainConfig(train_data=(str(source),), device="cpu", **sizes, **places))  # type: ignore[arg-type]
    return resident_mb()


def measure_accumulation(bench: Bench) -> Iterator[Result]:
    counts = 512, 2560
    few, many = (in_fresh_process(_peak_while_accumulating, bench, bench.shards(256, 4096), count) for count in counts)
    each = (many - few) / (counts[1] - counts[0])
    yield Result("memory for each accumulated sample, 224 px, on a CPU", "MB", each, details={"peaks_mb": [few, many]})


def _rank(count: int) -> tuple[float, float]:
    numbers = torch.arange(count)
    images, texts = (Items(F.normalize(torch.randn(count, WIDTH), dim=1), numbers, numbers) for _ in range(2))
    return seconds(lambda: rank_of_first_match(texts, images, Ranks())), resident_mb()


def measure_ranking(bench: Bench) -> Iterator[Result]:
    elapsed, peak = in_fresh_process(_rank, 100_000)
    yield Result(
        f"ranking 100,000 pairs of width {WIDTH}: the whole process", "MB", peak, details={"seconds": round(elapsed)}
    )


def measure_saving(bench: Bench) -> Iterator[Result]:
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    config = TrainConfig(
        model="ViT-B-32", train_data=("synthetic",), output=str(folder), steps=10, batch_size=2, compile=False
    )
    run = assemble(config, join_ranks(bench.device))
    run.stepper.step([next(run.data.batches(0))], 1)
    writer, longest_pause = CheckpointWriter(RunFolder(folder), run.data.spec.stored()), []

    def in_background() -> float:
        stall = seconds(lambda: writer.save(describe_state(run), run.state.whole_tensors(), remove_checkpoint))
        # The writer must not hold the interpreter lock either, so count the pauses of a thread that wants it.
        pauses = [0.0]
        while writer.is_busy:
            pauses.append(seconds(lambda: time.sleep(0.001)))
        writer.wait()
        longest_pause.append(max(pauses))
        return stall + sum(pause for pause in pauses if pause > 0.02)

    def blocking() -> float:
        def save() -> None:
            with open(folder / "blocking.pt", "wb") as file:
                torch.save({"model": run.task.state_dict(), "optimizer": run.state.optimizer.state}, file)
                file.flush()
                os.fsync(file.fileno())

        elapsed = seconds(save)
        (folder / "blocking.pt").unlink()
        return elapsed

    times = alternate({"ours": in_background, "blocking": blocking}, max(3, bench.rounds))
    medians = [statistics.median(values) for values in times.values()]
    details = {
        "rounds": {name: np.round(values, 3).tolist() for name, values in times.items()},
        "longest_pause": max(longest_pause),
    }
    yield Result(
        "stall for a ViT-B-32 checkpoint, against torch.save and fsync",
        "s",
        medians[0],
        medians[1],
        details,
        lower_is_better=True,
    )
