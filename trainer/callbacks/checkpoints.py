"""When to save, and which checkpoints to keep."""

import collections
import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from dali_pipe import order
from trainer.checkpoint import remove_checkpoint
from trainer.checkpoint_writer import CheckpointWriter
from trainer.outcome import NEEDS_ATTENTION, CannotContinue
from trainer.resume import settings_of
from trainer.run import Callback, Run
from trainer.run_folder import checkpoint_folders
from trainer.validation_sets import steps_by_merit

log = logging.getLogger("daliclip")


class Checkpoints(Callback):
    def on_start(self, run: Run) -> None:
        self._writer = CheckpointWriter(run.folder, run.stepper.task.encoder.spec)
        # A fork's first step is not in its own folder yet.
        is_on_disk = run.ranks.on_first(lambda: run.step == 0 or run.step in checkpoint_folders(run.folder))
        self._saved_step, self._saved_at = run.step if is_on_disk else -1, time.monotonic()

    def on_step(self, run: Run) -> None:
        config = run.config
        due = run.save_agreed or any(
            every and run.step % every == 0 for every in (config.checkpoint_every, config.keep_every)
        )
        if config.val_data and run.step % config.val_every == 0:
            due |= run.ranks.on_first(lambda: run.step in steps_by_merit(config, run.folder)[: config.keep_best])
        if due:
            self._save(run)
        elif run.ranks.is_first and not self._writer.is_busy:
            self._collect(run)
            run.save_request = time.monotonic() - self._saved_at > 60 * config.checkpoint_minutes

    def on_end(self, run: Run) -> None:
        if run.step != self._saved_step:
            self._save(run)
        self._collect(run)
        if run.ranks.is_first:
            _prune(run)

    def _collect(self, run: Run) -> None:
        try:
            self._writer.wait()
        except CannotContinue as error:
            run.stop_request = None  # whatever else was asked, a run that cannot save must not look resumable
            run.request_stop(NEEDS_ATTENTION, str(error))

    def _save(self, run: Run) -> None:
        for callback in run.callbacks:
            callback.on_checkpoint(run)
        self._saved_step, self._saved_at, run.save_request = run.step, time.monotonic(), False
        if not run.ranks.is_first:
            collections.deque(run.stepper.whole_state(), maxlen=0)  # sharded tensors need every rank's part
            return
        self._collect(run)

        def finish(folder: Path) -> None:
            log.info(f"saved {folder}")
            _prune(run)

        self._writer.save(describe_state(run), run.stepper.whole_state(), finish)


def describe_state(run: Run) -> dict[str, Any]:
    """Everything but the tensors. Random state and the schedule follow from the seed and the step."""
    task = run.stepper.task
    return {
        "step": run.step,
        "skipped_batches": run.skipped_batches,
        "schedule_start": run.stepper.schedule.start,
        "order_version": order.VERSION,
        "data_fingerprint": run.data.fingerprint,
        "scaler": run.stepper.scaler.state_dict(),
        "counts": dict(run.counts),
        "facts": task.facts,
        "task_weights": sorted(set(run.stepper.weights) - set(task.encoder.weights())),
        "config": settings_of(run.config),
    }


def _prune(run: Run) -> None:
    config, folders = run.config, checkpoint_folders(run.folder)
    best = [step for step in steps_by_merit(config, run.folder) if step in folders][: config.keep_best]
    milestones = [step for step in folders if config.keep_every and step % config.keep_every == 0]
    if best:
        with contextlib.suppress(OSError):  # some file systems have no links
            link = run.folder / ".best"
            link.unlink(missing_ok=True)
            link.symlink_to(folders[best[0]].relative_to(run.folder))
            link.replace(run.folder / "best")
    for step in set(folders) - {*sorted(folders)[-config.keep_last :], *best, *milestones}:
        try:
            remove_checkpoint(folders[step])
        except OSError as error:
            log.warning(f"{folders[step]} could not be removed: {error}")
