"""Taking each step's micro-batches from the loader."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Generator, Iterator

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.loading.batch import Batch
from trainer.engine.run import Run
from trainer.runtime.outcome import RUN_AGAIN, WRONG_INPUT


def micro_batches(run: Run) -> Generator[Batch, None, None]:
    """From the next step on. The data does not depend on the images' size, so one loader can follow another."""
    plan, step = run.plan, run.step
    ahead = run.skipped_batches - (-plan.sample_offset // plan.global_batch)
    for last, size in plan.early_stages:
        if last > step:
            with contextlib.closing(run.task.batches(run.data.at_size(size), step + ahead)) as batches:
                yield from itertools.islice(batches, (last - step) * plan.accumulation)
            step = last
    yield from run.task.batches(run.data, step + ahead)


class Fetcher:
    """Under accumulation the next step's micro-batches take the places of those that are done, one by one."""

    def __init__(self, run: Run, source: Iterator[Batch]) -> None:
        self._run, self._source = run, source
        self._next: list[Batch] = []
        self._has_failed = False

    def fetch(self) -> None:
        """Fill `run.batches`, or ask for a stop."""
        run = self._run
        run.batches = []  # the last step's go first, or both would be held at once
        while len(self._next) < run.plan.accumulation and not self._has_failed:
            self._take()
        run.batches, self._next = self._next, []

    def replace(self, index: int) -> None:
        """The step has no more use for this micro-batch's media."""
        run = self._run
        if run.plan.accumulation > 1 and run.step + 1 < run.steps and not self._has_failed:
            run.batches[index] = dataclasses.replace(run.batches[index], media=None)
            run.watchdog.progress(run.step + 1, "waiting for data")
            self._take()
            run.watchdog.progress(run.step + 1, "computing")

    def _take(self) -> None:
        run, started = self._run, time.perf_counter()
        try:
            self._next.append(next(self._source))
        except (StorageError, InputError) as error:
            self._has_failed = True
            run.request_stop(RUN_AGAIN if isinstance(error, StorageError) else WRONG_INPUT, str(error))
        run.seconds_waited += time.perf_counter() - started
