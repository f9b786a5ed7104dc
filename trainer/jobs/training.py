"""Training from start to end: take the run folder, assemble the run, and loop."""

import contextlib
import dataclasses
import gc
import logging
import math
import os
from collections.abc import Iterator, Sequence

import torch

from dali_pipe.base.deadline import ending_at
from dali_pipe.base.errors import InputError, OutOfTime
from trainer.callbacks import standard_callbacks
from trainer.engine.compiling import compiles
from trainer.engine.loop import run_loop
from trainer.engine.run import Callback, Run
from trainer.jobs.assembly import assemble
from trainer.jobs.provenance import record_provenance
from trainer.models.registry import checkpoints_needed
from trainer.runtime.dist_env import is_supervised, job_began, noting_the_start, read_dist_env
from trainer.runtime.garbage import making_lasting_objects
from trainer.runtime.logs import logging_to, outliving_the_console
from trainer.runtime.outcome import DONE, RUN_AGAIN, WRONG_INPUT, Outcome
from trainer.runtime.rank_devices import describe_devices
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.runtime.toolchain import check_toolchain
from trainer.runtime.watchdog import Watchdog
from trainer.settings.config import TrainConfig
from trainer.store.checkpoint import Checkpoint
from trainer.store.dependencies import keep_copy
from trainer.store.lock import RunLock
from trainer.store.mirror import Mirror
from trainer.store.ownership import check_run_may_write
from trainer.store.run_folder import RunFolder

log = logging.getLogger("daliclip")


def train(config: TrainConfig, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Train, or resume, in this process. Under torchrun every rank calls this. Raises `InputError`."""
    with noting_the_start(), outliving_the_console(), logging_to(None, read_dist_env().rank):
        ranks = join_ranks(config.device, config.hang_timeout)
        if (config.nproc or 1) * (config.nodes or 1) > ranks.size:
            raise InputError(
                f"{'nproc' if config.nproc else 'nodes'} has no effect from Python: start this script with "
                "torchrun, or use `daliclip train`"
            )
        if config.max_restarts and not is_supervised():
            log.warning("max_restarts has no effect from Python: give it to torchrun, or use `daliclip train`")
        if compiles(config, ranks.device):
            ranks.on_all(lambda: check_toolchain(ranks.device))
        if not (folder := RunFolder(config.output)).url:
            ranks.on_first(lambda: check_run_may_write(str(folder.path)))
        watchdog = Watchdog(folder.stalls, ranks.rank, ranks.size, config.hang_timeout, ranks.store, ranks.device)
        deadline = job_began() + 60 * (config.time_limit or math.inf)
        with watchdog, ending_at(deadline), _thawing_afterwards(getattr(config.model, "given", None)):
            return _train_in_folder(config, callbacks, ranks, watchdog)


@contextlib.contextmanager
def _thawing_afterwards(model: object) -> Iterator[None]:
    """A user's object may be trained again, with other --freeze flags."""
    trainable = (
        [tensor for tensor in model.parameters() if tensor.requires_grad] if isinstance(model, torch.nn.Module) else []
    )
    try:
        yield
    finally:
        for tensor in trainable:
            tensor.requires_grad_(True)


def _train_in_folder(config: TrainConfig, callbacks: Sequence[Callback], ranks: Ranks, watchdog: Watchdog) -> Outcome:
    folder = RunFolder(config.output)
    held: list[RunLock] = []
    mirrors: list[Mirror] = []

    def fetch() -> None:
        mirrors.extend([Mirror(folder, config.keep_last, config.hang_timeout / 3)] if folder.url else [])

    def keep(name: str, weights: str | Checkpoint | None) -> None:
        def copy() -> None:
            for needed in checkpoints_needed(name, weights):
                keep_copy(folder, *needed)

        ranks.on_first(copy)

    ranks.on_first(lambda: held.append(RunLock(folder, fetch)))
    ending: tuple[str, str] | None = "failed", ""
    first_step = None

    def is_still_finished() -> bool:
        finished_at = held[0].finished_at if held else None
        return finished_at is not None and (first_step is None or finished_at == first_step == run.step)

    try:
        with logging_to(folder.log if folder.path.is_dir() else None, ranks.rank):
            with making_lasting_objects():
                run = assemble(config, ranks, keep)
                run.callbacks = standard_callbacks(run, callbacks)
            run.watchdog, first_step = watchdog, run.step
            # On GPUs the console has had this since before the ranks connected.
            log.info(
                describe_devices(ranks.devices), extra={"file_only": ranks.size == 1 or ranks.device.type == "cuda"}
            )
            if held:
                run.status = held[0].status
                _prepare_folder(run)
            for mirror in mirrors:
                run.mirror, mirror.while_waiting = mirror, watchdog.note_work
                mirror.start()
            outcome = run_loop(run)
            run.status["deliberate"] = outcome.deliberate
            if outcome.status == RUN_AGAIN:
                message = f"{outcome.message}; stopped at step {run.step}. The same command resumes."
                outcome = dataclasses.replace(outcome, message=message)
            log.info(outcome.message, extra={"file_only": outcome.status not in (DONE, RUN_AGAIN)})
            ending = {DONE: "finished", RUN_AGAIN: "stopped"}.get(outcome.status, "failed"), outcome.message
            if outcome.status == WRONG_INPUT and is_still_finished():
                ending = None
            return outcome
    except OutOfTime as reason:
        ending = None if is_still_finished() else ("stopped", str(reason))
        log.info(str(reason))
        return Outcome(RUN_AGAIN, str(reason))
    except BaseException as error:
        is_refused = first_step is None and isinstance(error, InputError)
        ending = None if is_refused or is_still_finished() else ("failed", str(error))
        raise
    finally:
        gc.unfreeze()
        for lock in held:
            if ending:
                lock.release(*ending)
            else:
                lock.withdraw()
        for mirror in mirrors:
            mirror.close()


def _prepare_folder(run: Run) -> None:
    run.store.rewind(run.step)
    run.status |= {
        "step": run.step,
        "steps": run.steps,
        "job": os.environ.get("TORCHELASTIC_RUN_ID"),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    record_provenance(run)
