"""The one training loop."""

import contextlib
import itertools
import time

from dali_pipe.errors import InputError, StorageError
from trainer.outcome import DONE, RUN_AGAIN, WRONG_INPUT, Outcome
from trainer.run import Run


def run_loop(run: Run) -> Outcome:
    config = run.config
    assert config.global_batch_size and isinstance(config.batch_size, int)
    micro_batches = config.global_batch_size // (run.ranks.size * config.batch_size)
    outcome = Outcome(DONE, f"finished at step {run.steps}")
    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(
            contextlib.closing(run.stepper.task.batches(run.data, run.step + run.skipped_batches))
        )
        stack.enter_context(run.watchdog)
        for callback in run.callbacks:
            stack.callback(callback.close)
            callback.on_start(run)

        while run.step < run.steps:
            run.watchdog.progress(run.step + 1, "waiting for data")
            started = time.perf_counter()
            try:
                run.batches = list(itertools.islice(batches, micro_batches))
            except StorageError as error:
                run.request_stop(RUN_AGAIN, str(error))
            except InputError as error:
                run.request_stop(WRONG_INPUT, str(error))
            run.seconds_waited += time.perf_counter() - started

            run.watchdog.progress(run.step + 1, "waiting for the other ranks")
            if stop := _vote(run):
                outcome = stop
                break

            run.watchdog.progress(run.step + 1, "computing")
            run.result = run.stepper.step(run.batches, run.step + 1)
            run.step += 1
            run.watchdog.progress(run.step, "logging, validating or saving")
            for callback in run.callbacks:
                callback.on_step(run)

        for callback in run.callbacks:
            callback.on_end(run)
        late = _vote(run)  # a problem found on the last step still counts; a signal no longer does
    return late if late and late.status != RUN_AGAIN else outcome


def _vote(run: Run) -> Outcome | None:
    """Agree on stopping and saving. It runs between the hosts, so the devices keep working through their queues."""
    stops, saves = run.ranks.sum([run.stop_request is not None, run.save_request])
    run.save_agreed = saves > 0
    if not stops:
        return None
    return min((request for request in run.ranks.gather(run.stop_request) if request), key=lambda stop: stop.status)
