"""Scoring the validation sets: at step 0, at intervals, and at the end."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.loading.batch import Batch
from trainer.data.validation import ValidationSet
from trainer.engine.run import Run
from trainer.evaluation.report import Evaluation, Report, TooManyBad, checked_report
from trainer.evaluation.standard_errors import without_errors
from trainer.runtime.outcome import DONE, RUN_AGAIN, WRONG_INPUT

_FEWEST_STEPS, _MOST_STEPS = 5, 1000


class _Interrupted(Exception):
    pass


def _interval(run: Run) -> int:
    """A short run gets ten candidates for its best checkpoint, or as few as four where its sets are large."""
    steps, held_out = (
        run.steps - run.plan.schedule_start,
        sum(len(held_out.dataset) for held_out in run.validation_sets),
    )
    derived = max(_FEWEST_STEPS, steps / 10, min(steps / 4, held_out / run.plan.global_batch))
    return run.config.val_every or min(_MOST_STEPS, math.ceil(derived))


def sets_due(run: Run) -> list[ValidationSet]:
    return (
        run.validation_sets
        if run.step % _interval(run) == 0 or run.step in (run.plan.schedule_start, run.steps)
        else []
    )


def score(run: Run, held_out: ValidationSet) -> Report | None:
    """None, on all ranks, if a stop cut it short."""
    config = run.config
    evaluation = Evaluation(
        held_out.dataset,
        run.data.spec,
        run.data.tokenizer,
        config,
        run.ranks,
        run.state.precision,
        run.plan.micro_batch,
        config.template,
        threads=config.decode_threads,
        stored_media=held_out.stored_media,
        max_bad_share=config.max_bad_share,
        overlap=held_out.overlap,
        draws=True,
        title_weight=config.title_weight,
        watch=lambda batches: _until_stopped(run, batches),
        beat=lambda: run.watchdog.progress(run.step, f"validating on {held_out.name}"),
    )
    try:
        _leave_if_any_rank_stops(run)
        with run.state.evaluated_task() as task:
            report = checked_report(task.evaluate(evaluation))
        return replace(report, metrics=without_errors(report.metrics))
    except _Interrupted:
        return None
    except TooManyBad as error:
        if not run.step:
            raise
        run.stop_request = None
        run.request_stop(WRONG_INPUT, str(error))  # with its steps saved
        return None


def _is_stopping(run: Run) -> bool:
    """A scheduler allows only seconds between its signal and its kill. A run that ends early with success has time."""
    return run.stop_request is not None and run.stop_request.status != DONE


def _leave_if_any_rank_stops(run: Run) -> None:
    if run.ranks.sum([_is_stopping(run)])[0]:
        raise _Interrupted


def _until_stopped(run: Run, batches: Iterator[Batch]) -> Iterator[Batch]:
    """A set that can no longer be read stops the run as the training data would: with its steps saved."""
    try:
        yield from itertools.takewhile(lambda _: not _is_stopping(run), batches)
    except (StorageError, InputError) as error:
        if not _is_stopping(run):
            run.stop_request = None  # an early end with success would outrank this, and score half a set
        run.request_stop(RUN_AGAIN if isinstance(error, StorageError) else WRONG_INPUT, str(error))
    _leave_if_any_rank_stops(run)
