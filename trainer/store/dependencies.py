"""A run's own copies of the checkpoints that it needs, as a LoRA base or a teacher, since their runs prune them."""

import os
import shutil
from pathlib import Path

from dali_pipe.base.errors import CannotContinue
from dali_pipe.base.hashing import digest
from dali_pipe.storage import fs, transfer
from trainer.store.checkpoint import Checkpoint
from trainer.store.run_folder import STATE, RunFolder


def _copy_of(name: str) -> Path:
    return RunFolder("").dependencies / digest(name)


def kept_copy(run: str | None, name: str) -> str | None:
    """The path or URL of the checkpoint that `name` stood for when the run began."""
    copy = f"{run}/{_copy_of(name)}"
    return copy if run and fs.stat(f"{copy}/{STATE}") else None


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)  # takes no room until the other run prunes
    except OSError:
        shutil.copyfile(source, target)


def keep_copy(run: RunFolder, name: str, checkpoint: Checkpoint) -> None:
    """Without the optimizer's state. As in any checkpoint, state.json comes last."""
    source, copy = checkpoint.folder, run.path / _copy_of(name)
    state = run.url_of(copy / STATE) if run.url else str(copy / STATE)
    if fs.stat(state):
        if fs.retry_or_refuse(state, lambda: fs.read_whole(state)) == (source / STATE).read_bytes():
            return
        transfer.remove(state)
    try:
        shutil.rmtree(copy, ignore_errors=True)
        for file in (
            *(stored for stored in checkpoint.state["checksums"] if not stored.startswith("optimizer")),
            STATE,
        ):
            if run.url:
                transfer.upload(source / file, run.url_of(copy / file))
            else:
                _link_or_copy(source / file, copy / file)
    except OSError as error:
        raise CannotContinue(f"{copy}: the run's copy of {name} could not be made: {error}") from error
