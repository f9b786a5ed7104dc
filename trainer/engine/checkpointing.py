"""When to save, and what a checkpoint says of its run."""

import collections
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dali_pipe.base.errors import CannotContinue
from dali_pipe.feed import order
from dali_pipe.sources import READING_VERSION
from trainer.engine.retention import Retention
from trainer.engine.run import Run
from trainer.engine.validation import sets_due
from trainer.runtime.outcome import NEEDS_ATTENTION
from trainer.settings.stored import settings_of
from trainer.store.checkpoint_writer import CheckpointWriter
from trainer.store.mirror import Mirror

log = logging.getLogger("daliclip")


class Checkpointing:
    """All ranks call each method, and get the same answer."""

    def __init__(self, run: Run, retention: Retention) -> None:
        self._run, self._retention = run, retention
        self._writer = CheckpointWriter(run.store, run.task.encoder.spec.stored())
        self._intervals = [every for every in (run.config.checkpoint_every, run.config.keep_every) if every]
        # A fork's first step is not in its own folder yet.
        is_on_disk = run.ranks.on_first(lambda: run.step in run.store.checkpoints())
        self._saved_step, self._saved_at = run.step if is_on_disk else -1, time.monotonic()

    @property
    def is_unsaved(self) -> bool:
        return self._run.step not in (0, self._saved_step)

    def is_unsaved_best(self) -> bool:
        run = self._run
        if run.step == self._saved_step or not sets_due(run):
            return False
        return run.ranks.on_first(lambda: self._retention.is_among_best(run.step, self._saved_step))

    def is_due(self) -> bool:
        """Called after every step. Clocks differ, so rank 0's only asks for a save, which the next vote carries."""
        run = self._run
        if run.ranks.is_first and not self._writer.is_busy:
            self._collect()
            run.save_request |= time.monotonic() - self._saved_at > 60 * run.config.checkpoint_minutes
        return run.save_agreed or any(run.step % every == 0 for every in self._intervals) or self.is_unsaved_best()

    def save(self) -> None:
        """Returns once the state is copied; it is written in the background."""
        run = self._run
        self._saved_step, self._saved_at, run.save_request = run.step, time.monotonic(), False
        if not run.ranks.is_first:
            collections.deque(run.state.whole_tensors(), maxlen=0)  # sharded tensors need every rank's part
            return
        self._collect(Mirror.wait_for_room)

        def prune(folder: Path) -> None:
            log.info(f"saved {folder}")
            self._prune()

        self._writer.save(describe_state(run), run.state.whole_tensors(), prune)

    def finish(self) -> None:
        """Returns once the last checkpoint is on disk and in its bucket, or has failed."""

        def wait_and_prune() -> None:
            self._collect()
            self._prune()
            self._collect(Mirror.finish)

        self._run.ranks.on_first(wait_and_prune)

    def _prune(self) -> None:
        lasting = self._retention.prune()
        if self._run.mirror:
            self._run.mirror.catch_up(lasting)

    def _collect(self, then: Callable[[Mirror], None] = Mirror.check) -> None:
        try:
            self._writer.wait()
            if self._run.mirror:
                then(self._run.mirror)
        except CannotContinue as error:
            self._run.stop_request = None  # whatever else was asked, a run that cannot save must not look resumable
            self._run.request_stop(NEEDS_ATTENTION, str(error))


def describe_state(run: Run) -> dict[str, Any]:
    """Everything but the tensors. Random state and the schedule follow from the seed and the step."""
    task = run.task
    return {
        "step": run.step,
        "skipped_batches": run.skipped_batches,
        "seconds_trained": run.seconds_trained,
        "schedule_start": run.plan.schedule_start,
        "sample_offset": run.plan.sample_offset,
        "order_version": order.VERSION,
        "reading_version": READING_VERSION,
        "rules_version": 1 if run.data.is_format_1 else 2,
        "pairs_only": bool(run.data.dataset and not run.data.dataset.options.finds_roles),
        "sources": list(map(str, run.data.dataset.sets)) if run.data.dataset else [],
        "data_fingerprint": run.data.fingerprint,
        "scaler": run.state.scaler.state_dict(),
        "counts": dict(run.counts),
        "facts": task.metadata,
        "task_weights": sorted(task.own_weights()),
        "config": settings_of(run.config),
    }
