"""Making the local folder of a run in a bucket the same as the bucket, without losing what only it has."""

import contextlib
import logging
import shutil
import time
from pathlib import Path

from dali_pipe.storage import transfer
from dali_pipe.storage.cache import local_copy
from trainer.store.bucket import fetch_checkpoint, whole_steps
from trainer.store.checkpoint import Damaged, open_checkpoint
from trainer.store.run_folder import STATE, RunFolder

log = logging.getLogger("daliclip")


def note_sent(run: RunFolder, step: int) -> None:
    """If the bucket lacks this step or an earlier one later on, somebody has deleted it there."""
    (run.path / ".sent").write_text(str(step))


def _stored_state(run: RunFolder, step: int) -> bytes:
    return Path(local_copy(run.url_of(run.checkpoint(step) / STATE))).read_bytes()


def _unsent(run: RunFolder, stored: set[int]) -> set[int]:
    sent, unsent = -1, set()
    with contextlib.suppress(OSError, ValueError):
        sent = int((run.path / ".sent").read_text())
    for step, folder in run.checkpoints().items():
        with contextlib.suppress(Damaged, FileNotFoundError):
            if step > sent and (step not in stored or (folder / STATE).read_bytes() != _stored_state(run, step)):
                unsent.add(open_checkpoint(folder, for_training=True).step)
    return unsent


def _set_aside(run: RunFolder, steps: set[int]) -> None:
    aside = RunFolder(run.path.with_name(f"{run.path.name}-set-aside-{time.strftime('%Y%m%d-%H%M%S')}"))
    aside.checkpoint_root.mkdir(parents=True)
    for file in filter(Path.exists, run.records):
        shutil.copy(file, aside.path)
    for step in steps:
        run.checkpoint(step).rename(aside.checkpoint(step))
    log.warning(
        f"step {max(steps)} was saved here and never uploaded, and {run.url} has had another job since, or was "
        f"emptied. It is set aside as the run {aside.path}, which --resume-from takes."
    )


def pull(run: RunFolder, names: list[str], is_unbroken: bool) -> set[int]:
    """Returns the steps still to be uploaded. `names` are the bucket's files; if `is_unbroken`, it had no other job."""
    stored = set(whole_steps(names))
    if (unsent := _unsent(run, stored)) and not is_unbroken:
        _set_aside(run, unsent)
        unsent = set()
    for folder in set(run.checkpoint_root.glob("*")) - {*map(run.checkpoint, stored | unsent)}:
        shutil.rmtree(folder, ignore_errors=True)
    for folder in () if unsent else run.record_folders:
        shutil.rmtree(folder, ignore_errors=True)
    for file in () if unsent else (*run.records, run.best):
        file.unlink(missing_ok=True)
        if file.name in names and file != run.best:
            transfer.download(run.url_of(file), file)
    for step in stored - unsent:
        folder, state = run.checkpoint(step), _stored_state(run, step)
        if not (folder / STATE).exists() or (folder / STATE).read_bytes() != state:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            (folder / STATE).write_bytes(state)
    for step in sorted(stored | unsent, reverse=True):
        fetch_checkpoint(run.url_of(run.checkpoint(step)), run.checkpoint(step), for_training=True)
        with contextlib.suppress(Damaged):
            open_checkpoint(run.checkpoint(step), for_training=True)
            break
    if not unsent:
        note_sent(run, max(stored, default=-1))
    return unsent
