"""Where each of a run's files is. Imports no torch."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from dali_pipe.storage import fs
from dali_pipe.storage.cache import local_home
from trainer.store.lines import forget_after, read_lines

STATE = "state.json"


class RunFolder:
    """For a run in a bucket, `path` is the folder on this machine that `Mirror` keeps in step with it."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.url = fs.absolute(path) if isinstance(path, str) and fs.is_remote(path) else None
        path = self.path = local_home("runs", self.url) / Path(self.url).name if self.url else Path(path)
        self.checkpoint_root = path / "checkpoints"
        self.dependencies = path / "dependencies"
        self.best = path / "best"
        self.retention = path / "kept_checkpoints.json"
        self.metrics = path / "metrics.jsonl"
        self.validation = path / "validation.jsonl"
        self.bad_samples = path / "bad_samples.jsonl"
        self.examples = path / "examples"
        self.tensorboard = path / "tensorboard"
        self.profile = path / "profile"
        self.log = path / "train.log"
        self.starts = path / "starts.jsonl"
        self.resolved = path / "resolved.yaml"
        self.status = path / "status.json"
        self.lock = path / "lock"
        self.stalls = path / "stalls"
        self.submitted = path / "submitted"
        self.requeues = path / "requeues.json"
        lines = self.metrics, self.validation, self.bad_samples, self.starts, self.log
        self.records = (*lines, self.retention, self.resolved, self.status)
        self.record_folders = self.examples, self.tensorboard, self.profile

    @classmethod
    def is_one(cls, names: list[str]) -> bool:
        """From the names in a folder."""
        return not {cls("").status.name, cls("").checkpoint_root.name}.isdisjoint(names)

    def url_of(self, path: Path) -> str:
        return f"{self.url}/{path.relative_to(self.path)}"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoint_root / f"step-{step:09d}"

    def checkpoints(self) -> dict[int, Path]:
        return {step: path for path in self.checkpoint_root.glob("*") if (step := step_of(path)) is not None}

    def best_checkpoint(self) -> Path | None:
        """`best` is a link, or in a copy from a bucket a file that names it."""
        if self.best.is_symlink():
            return self.path / self.best.readlink()
        return self.path / self.best.read_text(errors="replace").strip() if self.best.is_file() else None

    def read_status(self) -> dict[str, Any]:
        return next(read_lines(self.status), {})

    def rewind(self, step: int) -> None:
        """Take back whatever was written after the checkpoint that a run starts from."""
        if not step:  # its checkpoint is there to be the best, and no run resumes from it
            shutil.rmtree(self.checkpoint(0), ignore_errors=True)
        # Without a checkpoint of its own, the run may start from other weights than those scored at this step.
        forget_after(self.validation, step if step in self.checkpoints() else step - 1)
        for path in (self.metrics, self.bad_samples):
            forget_after(path, step or -1)
        for leftover in self.checkpoint_root.glob("partial-step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with contextlib.suppress(OSError):
            for report in self.stalls.glob("rank-*.json"):
                report.unlink()
            self.stalls.rmdir()

    def link_best(self, checkpoint: Path | None) -> None:
        if checkpoint:
            temporary = self.best.with_name(f".{self.best.name}")
            temporary.unlink(missing_ok=True)
            temporary.symlink_to(checkpoint.relative_to(self.path))
            temporary.replace(self.best)
        elif self.best.is_symlink():
            self.best.unlink()


def names_best(path: Path) -> bool:
    """Whether this is `best` as a bucket has it: a file, where a local run has a link."""
    return path.name == "best" and path.is_file()


def step_of(path: Path) -> int | None:
    """If the path is named like a checkpoint."""
    named = re.fullmatch(r"step-(\d+)", path.name)
    return int(named[1]) if named else None


def place_in_its_run(path: Path) -> tuple[str, ...]:
    """The end of a run's or a checkpoint's path that stays the same when the run is moved."""
    return path.parts[-1 if step_of(path) is None else -3 :]
