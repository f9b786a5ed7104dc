"""The one training loop. Nothing else calls the callbacks' hooks."""

import contextlib
import logging
from collections.abc import Sequence
from numbers import Real
from typing import Any

from trainer.data.validation import ValidationSet
from trainer.engine.checkpointing import Checkpointing
from trainer.engine.fetching import Fetcher, micro_batches
from trainer.engine.retention import Retention
from trainer.engine.run import Run, severity
from trainer.engine.speed import SpeedCallBack
from trainer.engine.validation import score, sets_due
from trainer.evaluation.report import Report
from trainer.runtime.outcome import DONE, RUN_AGAIN, Outcome

log = logging.getLogger("daliclip")


def run_loop(run: Run) -> Outcome:
    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(contextlib.closing(micro_batches(run)))
        for callback in run.callbacks:
            stack.callback(callback.close)
            callback.on_start(run)

        retention, fetcher = Retention(run), Fetcher(run, batches)
        checkpointing, speed = Checkpointing(run, retention), SpeedCallBack()
        run.speed = speed
        speed.on_start(run)
        # Step 0 is validated too, and a stop may have cut a later step's validation short.
        validated = _validate(run, retention.unscored(sets_due(run)), retention, speed)
        if checkpointing.is_unsaved_best():
            _save(run, checkpointing)

        stop = None
        while run.step < run.steps:
            run.watchdog.progress(run.step + 1, "waiting for data")
            fetcher.fetch()
            run.watchdog.progress(run.step + 1, "waiting for the other ranks")
            if stop := _vote(run):
                break

            run.watchdog.progress(run.step + 1, "computing")
            run.result = run.stepper.step(run.batches, run.step + 1, fetcher.replace)
            run.step = run.status["step"] = run.step + 1
            speed.on_step(run)
            if run.is_logging:
                run.log(**run.stepper.metrics)

            run.watchdog.progress(run.step, "logging, validating or saving")
            for callback in run.callbacks:
                callback.on_step(run)
            if run.is_logging:
                _log(run, speed)
            validated = _validate(run, sets_due(run), retention, speed)
            if checkpointing.is_due():
                _save(run, checkpointing)

        if checkpointing.is_unsaved:
            _save(run, checkpointing)
        checkpointing.finish()
        for callback in (speed, *run.callbacks):
            callback.on_end(run)
        if not stop and (unwritten := run.metrics.take()):
            log.warning(f"run.log: {', '.join(unwritten)} came after the last record, and reached no logger")
        late = _vote(run)
    # A problem found at the very end still counts. A signal does so only if it left work undone.
    if late and (stop or late.status != RUN_AGAIN or not validated):
        return late
    return stop or Outcome(DONE, ", but ".join([f"finished at step {run.steps}", *run.caveats]))


def _vote(run: Run) -> Outcome | None:
    """Agree on stopping and saving. It runs between the hosts, so the devices keep working through their queues."""
    stops, saves = run.ranks.sum([run.stop_request is not None, run.save_request])
    run.save_agreed = saves > 0
    if not stops:
        return None
    return max((request for request in run.ranks.gather(run.stop_request) if request), key=severity)


def _log(run: Run, speed: SpeedCallBack) -> None:
    samples = run.plan.samples_seen(run.step)
    record: dict[str, Any] = {
        "step": run.step,
        "samples": samples,
        "epoch": samples / run.data.size if run.data.size else None,
        "loss": sum(run.ranks.gather(run.result.loss.item())) / run.ranks.size,
        "lr": run.result.lr,
        "grad_norm": run.result.grad_norm.item(),
        **run.task.observations(),
        "loss_scale": run.state.scaler.get_scale(),
        **{name: count for name, count in run.counts.items() if not name.startswith("_")},
    }
    speed.on_log(run, record)
    run.status |= {name: record[name] for name in ("loss", "samples_per_s_total", "seconds_left")}
    for callback in run.callbacks:
        copy = record | run.metrics.beside(record)  # a copy, so that no callback can spoil the loggers' record
        given = set(copy)
        callback.on_log(run, copy)
        run.log(**{name: copy[name] for name in copy if name not in given and isinstance(copy[name], Real)})
    run.metrics.take()


def _validate(run: Run, sets: Sequence[ValidationSet], retention: Retention, speed: SpeedCallBack) -> bool:
    """Returns False, on all ranks, if a stop cut it short."""
    for held_out in sets:
        with speed.paused(), run.metrics.set_aside():
            if (report := score(run, held_out)) is None:
                return False
            _note_score(run, held_out, report, retention)
    if sets and retention.mean_of_sets:
        with run.metrics.set_aside():
            _note_score(run, retention.mean_of_sets, retention.mean_score(), retention)
    return True


def _note_score(run: Run, held_out: ValidationSet, report: Report, retention: Retention) -> None:
    measured = set(report.metrics)
    for callback in run.callbacks:
        callback.on_validation(run, held_out.name, report)
        report.metrics |= run.metrics.beside(measured)
    retention.add_score(held_out, report)


def _save(run: Run, checkpointing: Checkpointing) -> None:
    for callback in run.callbacks:
        callback.on_checkpoint(run)
    checkpointing.save()
