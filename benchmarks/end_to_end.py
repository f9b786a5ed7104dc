"""Whole training commands, timed by the wall clock between their log lines."""

import functools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness import Bench, Result, alternate, best_of_each
from benchmarks.jobs import kill_tree
from benchmarks.step import BATCH
from dali_pipe import Dataset
from dali_pipe.processes import usable_cores
from trainer.models.open_clip_files import clip_tokenizer

MODEL = "ViT-B-32"


def _line_times(command: list[str], pattern: str, count: int) -> tuple[list[float], list[str]]:
    """Seconds from the start to each of the first lines that match."""
    started, times, lines, everything = time.perf_counter(), [], [], []
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        for line in process.stdout or ():
            everything.append(line)
            if re.search(pattern, line):
                times.append(time.perf_counter() - started)
                lines.append(line)
            if len(times) == count:
                return times, lines
    finally:
        kill_tree(process)
    raise RuntimeError(f"{' '.join(command)} ended early:\n{''.join(everything[-30:])}")


def _our_command(bench: Bench, data: object, *options: object) -> list[str]:
    run = tempfile.mkdtemp(dir=bench.scratch)
    fixed = ["--model", MODEL, "--train-data", data, "--output", run, "--steps", 10**6, "--device", bench.device]
    return [sys.executable, "-m", "launch", "train", *map(str, [*fixed, "--index-dir", bench.scratch, *options])]


def measure_end_to_end(bench: Bench) -> Iterator[Result]:
    dataset = Dataset(bench.data or bench.shards(256), clip_tokenizer(), index_dir=bench.scratch)
    size, every, warm, timed = BATCH[bench.device][MODEL], *((10, 3, 8) if bench.on_gpu else (1, 2, 3))
    waits: list[int] = []

    def rate(command: list[str], pattern: str) -> float:
        times, lines = _line_times(command, pattern, warm + timed)
        waits.extend(int(share) for line in lines[warm:] for share in re.findall(r"data wait (\d+)%", line))
        return timed * every * size / (times[-1] - times[warm - 1])

    def ours() -> float:
        compiling = "--compile" if bench.compile else "--no-compile"
        return rate(
            _our_command(bench, dataset.sources[0], "--batch-size", size, "--log-every", every, compiling),
            r"^step \d+/",
        )

    def peer(workers: int) -> float:
        options = (
            f"--model {MODEL} --dataset-type webdataset --dataset-resampled --train-num-samples 100000000 --epochs 1 "
            f"--batch-size {size} --workers {workers} --log-every-n-steps {every} --device {bench.device} "
            f"--precision {'amp_bf16' if bench.on_gpu else 'fp32'} "
            "--opt-kwargs fused=True --local-loss --gather-with-grad"
        ).split()
        places = [
            "--train-data",
            "::".join(part.found.path for part in dataset.parts),
            "--logs",
            tempfile.mkdtemp(dir=bench.scratch),
        ]
        command = [sys.executable, "-m", "open_clip_train.main", *options, *places, *["--torchcompile"] * bench.compile]
        return rate(command, r"Train Epoch")

    # Beside a CPU step one worker keeps up with ease; beside a GPU, every spare core helps.
    workers = max(1, usable_cores() - 1)
    rates = alternate(
        {"ours": ours, f"open_clip, {workers} workers": functools.partial(peer, workers)}, 1 if bench.on_gpu else 2
    )
    yield best_of_each(f"{MODEL} end to end from shards", rates, batch=size, data_wait_percent=statistics.fmean(waits))


def measure_start_up(bench: Bench) -> Iterator[Result]:
    dataset = Dataset(bench.data or bench.shards(256), clip_tokenizer(), index_dir=bench.scratch)
    options = ["--batch-size", 64 if bench.on_gpu else 2, "--no-compile"]
    times = [_line_times(_our_command(bench, dataset.sources[0], *options), r"^step 1/", 1)[0][0] for _ in range(3)]
    yield Result(
        f"indexed data to the end of the first {MODEL} step",
        "s",
        statistics.median(times),
        details={"batch": options[1]},
    )


def measure_scaling(bench: Bench) -> Iterator[Result]:
    """Two ranks against one, each rank with the same batch and the same hardware."""
    import torch

    if bench.on_gpu and torch.cuda.device_count() < 2:
        return
    size, every = (BATCH["cuda"][MODEL], 10) if bench.on_gpu else (8, 1)

    def rate(ranks: int) -> float:
        command = _our_command(bench, "synthetic", "--batch-size", size, "--log-every", every, "--nproc", ranks)
        times, _ = _line_times(["env", f"DALICLIP_CORES={max(1, usable_cores() // 2)}", *command], r"^step \d+/", 5)
        return 3 * every * size * ranks / (times[-1] - times[1])

    yield best_of_each(
        f"{MODEL} on 2 ranks, against 1",
        alternate({"ours": lambda: rate(2), "one rank": lambda: rate(1)}, 2),
        batch=size,
    )
