"""Training from start to end: take the run folder, assemble the run, and loop."""

import dataclasses
import gc
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from dali_pipe.errors import InputError
from trainer import run_folder
from trainer.assembly import assemble
from trainer.callbacks import standard_callbacks
from trainer.config import TrainConfig
from trainer.garbage import making_lasting_objects
from trainer.logs import logging_to
from trainer.loop import run_loop
from trainer.outcome import DONE, RUN_AGAIN, Outcome
from trainer.provenance import record_provenance
from trainer.ranks import join_ranks
from trainer.run import Callback, Run

log = logging.getLogger("daliclip")


def train(config: TrainConfig, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Train, or resume, in this process. Under torchrun every rank calls this. Raises `InputError`."""
    ranks = join_ranks(config.device)
    if (config.nproc or 1) > ranks.size:
        raise InputError("nproc has no effect from Python: start this script with torchrun, or use `daliclip train`")
    folder = Path(config.output)
    held: list[run_folder.RunLock] = []
    ranks.on_first(lambda: held.append(run_folder.RunLock(folder)))
    ending = "failed", ""
    try:
        with logging_to(folder / "train.log", ranks.rank):
            with making_lasting_objects():
                run = assemble(config, ranks)
                run.callbacks = standard_callbacks(run, callbacks)
            if held:
                run.status = held[0].status
                _prepare_folder(run)
            outcome = run_loop(run)
            run.status["deliberate"] = outcome.deliberate
            if outcome.status == RUN_AGAIN:
                message = f"{outcome.message}; stopped at step {run.step}. The same command resumes."
                outcome = dataclasses.replace(outcome, message=message)
            log.info(outcome.message, extra={"file_only": outcome.status not in (DONE, RUN_AGAIN)})
            ending = {DONE: "finished", RUN_AGAIN: "stopped"}.get(outcome.status, "failed"), outcome.message
            return outcome
    except Exception as error:
        ending = "failed", str(error)
        raise
    finally:
        gc.unfreeze()
        for lock in held:
            lock.release(*ending)


def _prepare_folder(run: Run) -> None:
    """Take back whatever was written after the checkpoint that the run starts from."""
    for name in (run_folder.METRICS, run_folder.VALIDATION, run_folder.BAD_SAMPLES):
        run_folder.forget_after(run.folder / name, run.step)
    for leftover in (run.folder / run_folder.CHECKPOINTS).glob("partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    shutil.rmtree(run.folder / "stalls", ignore_errors=True)
    run.status |= {
        "step": run.step,
        "steps": run.steps,
        "job": os.environ.get("TORCHELASTIC_RUN_ID"),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    record_provenance(run)
