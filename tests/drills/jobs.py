"""Small real training jobs in processes of their own, for the recovery drills."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness.photos import write_shards
from benchmarks.harness.sides import to_tree
from trainer.store.checkpoint import find_checkpoint
from trainer.store.lines import read_lines
from trainer.store.run_folder import RunFolder

MODEL = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2},
    "text_cfg": {"width": 16, "heads": 2, "layers": 2},
}


@dataclass(frozen=True)
class Job:
    folder: Path
    steps: int
    options: Sequence[str] = ()

    def arguments(self, run: str) -> list[str]:
        model = self.folder / "model"
        if not model.exists():
            write_shards(self.folder / "data", 100, side=64)
            model.mkdir()
            (model / "open_clip_config.json").write_text(json.dumps({"model_cfg": MODEL}))
        return [
            *("--model", f"local-dir:{model}"),
            *(() if "--train-data" in self.options else ("--train-data", str(self.folder / "data"), "--flip", "0.5")),
            *("--output", str(self.folder / run), "--index-dir", str(self.folder / "index")),
            *f"--steps {self.steps} --global-batch-size 16 --log-every 1 --device cpu".split(),
            *self.options,
        ]

    def command(self, run: str, launcher: Sequence[str] = (sys.executable,)) -> list[str]:
        return [*launcher, "-m", "launch", "train", *self.arguments(run)]

    @contextlib.contextmanager
    def started(
        self, run: str, *options: str, launcher: Sequence[str] = (sys.executable,)
    ) -> Iterator[subprocess.Popen]:
        """Its output goes to `log(run)`. Whatever is left of it is killed on the way out."""
        command = [*self.command(run, launcher), *options]
        with open(self.folder / f"{run}.log", "ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield process
        finally:
            kill_tree(process)

    def finish(self, run: str, *options: str, expect: int = 0) -> None:
        with self.started(run, *options) as process:
            status = process.wait(3600)
        if status != expect:
            raise RuntimeError(f"the job exited {status}:\n{self.log(run)}")

    def log(self, run: str) -> str:
        return (self.folder / f"{run}.log").read_text()

    def metrics(self, run: str, name: str = "loss") -> list[float]:
        return [line[name] for line in read_lines(RunFolder(self.folder / run).metrics)]

    def wait_for_step(self, run: str, step: int, process: subprocess.Popen) -> None:
        wait_until(lambda: len(self.metrics(run)) >= step, process, lambda: self.log(run))

    def has_each_step_once(self, run: str) -> bool:
        return self.metrics(run, "step") == list(range(1, self.steps + 1))

    def same_weights(self, first: str, second: str) -> bool:
        a, b = (find_checkpoint(self.folder / run).weights(averaged=False) for run in (first, second))
        return a.keys() == b.keys() and all(a[name].equal(b[name]) for name in a)

    def loss_gap(self, first: str, second: str) -> float:
        return max(abs(a - b) for a, b in zip(self.metrics(first), self.metrics(second), strict=True))


def run_drills(drills: dict[str, Callable[[Path], dict[str, Any]]]) -> None:
    """Those that the command line names, or all."""
    for name in sys.argv[1:] or drills:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, json.dumps(drills[name](Path(scratch))), flush=True)


def wait_until(
    condition: Callable[[], object], process: subprocess.Popen, log: Callable[[], str], seconds: float = 300
) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the job ended or stalled too early:\n{log()}")
        time.sleep(0.005)


def kill_tree(process: subprocess.Popen) -> None:
    if process.poll() is None:
        to_tree(process.pid, psutil.Process.kill)
    process.wait()


def rank_process(process: subprocess.Popen, rank: int) -> psutil.Process:
    return next(child for child in psutil.Process(process.pid).children() if child.environ().get("RANK") == str(rank))
