"""Whole training commands, timed by the wall clock between their log lines."""

import collections
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.harness.bench import Bench, Result, against_best_peer
from benchmarks.harness.sides import clock, in_fresh_process
from benchmarks.speed.step import BATCH
from dali_pipe import Dataset
from dali_pipe.base.processes import usable_cores
from trainer.models.open_clip.files import clip_tokenizer

MODEL = "ViT-B-32"
OUR_LINE, _PEER_LINE = r"^step \d+/", "Train Epoch"


def _log_lines(command: list[str], pattern: str) -> Iterator[str]:
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    latest: collections.deque[str] = collections.deque(maxlen=30)
    for line in process.stdout or ():
        latest.append(line)
        if re.search(pattern, line):
            yield line
    raise RuntimeError(f"{' '.join(command)} ended early:\n{''.join(latest)}")


def _job(command: list[str], pattern: str, samples_per_line: int) -> Callable[[int, int], tuple[float, list[int]]]:
    lines = _log_lines(command, pattern)

    def watch(skipped: int, timed: int) -> tuple[float, list[int]]:
        """Samples a second, and the data waits that the lines report."""
        for _ in range(skipped):
            next(lines)
        began, text = clock(), "".join(next(lines) for _ in range(timed))
        return timed * samples_per_line / (clock() - began), list(map(int, re.findall(r"data wait (\d+)%", text)))

    return watch


def rates_and_waits(bench: Bench, jobs: dict[str, tuple[Any, ...]]) -> tuple[dict[str, list[float]], list[int]]:
    # A GPU works through its queue during a pause, so the stretch after one does not count there.
    steps = (2, 4) if bench.on_gpu else (0, 1)
    turns = bench.compare({name: (_job, *job) for name, job in jobs.items()}, (2, 1), *steps)
    rates = {name: [rate for rate, _ in rounds] for name, rounds in turns.items()}
    return rates, [wait for _, waits in turns["ours"] for wait in waits]


def our_command(bench: Bench, data: object, *options: object) -> list[str]:
    run = tempfile.mkdtemp(dir=bench.scratch)
    fixed = ["--model", MODEL, "--train-data", data, "--output", run, "--steps", 10**6, "--device", bench.device]
    return [sys.executable, "-m", "launch", "train", *map(str, [*fixed, "--index-dir", bench.scratch, *options])]


def _peer_command(bench: Bench, dataset: Dataset, size: int, every: int, compiled: bool) -> list[str]:
    # Beside a CPU step one worker keeps up with ease; beside a GPU, every spare core helps.
    options = (
        f"--model {MODEL} --dataset-type webdataset --dataset-resampled --train-num-samples 100000000 --epochs 1 "
        f"--batch-size {size} --workers {max(1, usable_cores() - 1)} --log-every-n-steps {every} "
        f"--device {bench.device} --precision {'amp_bf16' if bench.on_gpu else 'fp32'} "
        "--opt-kwargs fused=True --local-loss --gather-with-grad"
    ).split()
    shards = "::".join(part.file.path for part in dataset.parts)
    places = ["--train-data", shards, "--logs", tempfile.mkdtemp(dir=bench.scratch)]
    return [sys.executable, "-m", "open_clip_train.main", *options, *places, *["--torchcompile"] * compiled]


def measure_end_to_end(bench: Bench) -> Iterator[Result]:
    dataset = Dataset(bench.data or bench.shards(256), clip_tokenizer(), index_dir=bench.scratch)
    size, every = BATCH[bench.device][MODEL], 10 if bench.on_gpu else 1
    options = ["--batch-size", size, "--log-every", every, "--compile" if bench.we_compile else "--no-compile"]
    jobs = {"ours": (our_command(bench, dataset.sources[0], *options), OUR_LINE, size * every)}
    for name, compiled in bench.peer_modes(room_for_both=not bench.on_gpu).items():
        jobs[name] = _peer_command(bench, dataset, size, every, compiled), _PEER_LINE, size * every
    rates, waits = rates_and_waits(bench, jobs)
    # On a CPU the peer's turns fall inside our steps, where the job would count them as waiting for data.
    waiting = {"data_wait_percent": statistics.fmean(waits)} if bench.on_gpu else {}
    yield against_best_peer(f"{MODEL} end to end from shards", rates, batch=size, **waiting)


def _seconds_to_first_step(command: list[str]) -> float:
    began = clock()
    next(_log_lines(command, OUR_LINE))
    return clock() - began


def measure_start_up(bench: Bench) -> Iterator[Result]:
    dataset = Dataset(bench.data or bench.shards(256), clip_tokenizer(), index_dir=bench.scratch)
    options = ["--batch-size", 64 if bench.on_gpu else 2, "--no-compile"]
    commands = (our_command(bench, dataset.sources[0], *options) for _ in range(bench.rounds))
    times = [round(in_fresh_process(_seconds_to_first_step, command), 2) for command in commands]
    details = {"batch": options[1], "rounds": times}
    yield Result(f"indexed data to the end of the first {MODEL} step", "s", statistics.median(times), details=details)


def measure_scaling(bench: Bench) -> Iterator[Result]:
    """Two ranks against one, each rank with the same batch and the same hardware."""
    if bench.on_gpu and torch.cuda.device_count() < 2:
        return
    size, every = (BATCH["cuda"][MODEL], 10) if bench.on_gpu else (16, 1)
    share = ["env", f"DALICLIP_CORES={max(1, usable_cores() // 2)}"]
    options = ["--batch-size", size, "--log-every", every]
    jobs = {
        name: ([*share, *our_command(bench, "synthetic", *options, "--nproc", ranks)], OUR_LINE, ranks * size * every)
        for name, ranks in (("ours", 2), ("one rank", 1))
    }
    yield against_best_peer(f"{MODEL} on 2 ranks, against 1", rates_and_waits(bench, jobs)[0], batch=size)
