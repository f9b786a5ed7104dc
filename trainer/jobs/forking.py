"""Which checkpoint a command starts from: its run folder's own, or the one that --resume-from names."""

import contextlib
import dataclasses
import os
from pathlib import Path

from dali_pipe.errors import InputError
from trainer.settings.config import TrainConfig
from trainer.store.checkpoint import Checkpoint, find_checkpoint, latest_checkpoint
from trainer.store.run_folder import RunFolder, place_in_its_run


def starting_point(config: TrainConfig) -> tuple[Checkpoint | None, bool]:
    """The checkpoint, and whether it is another run's."""
    own = latest_checkpoint(RunFolder(config.output), for_training=True)
    if config.resume_from is None:
        return own, False
    if own is None:
        return find_checkpoint(Path(config.resume_from), for_training=True), True
    check_same_fork(config.resume_from, config.skip_batches, own)
    return own, False


def with_origin(config: TrainConfig, own: Checkpoint) -> TrainConfig:
    """A fork that is resumed without its flags remembers them, so that its first command still resumes it later."""
    before = own.config
    with contextlib.suppress(InputError):  # the first release stored even a URL
        return dataclasses.replace(config, resume_from=before.resume_from, skip_batches=before.skip_batches)
    return config


def check_same_fork(source: str, skip_batches: int, own: Checkpoint) -> None:
    """The command that began a fork resumes it. Any other would have to throw the run's own steps away."""
    before = own.config
    skipped = min(before.skip_batches, own.state["skipped_batches"])  # the first release stored what it had ignored
    if before.resume_from and skip_batches == skipped and _same_source(source, before.resume_from):
        return
    if not skip_batches and _state_at(source) == own.state:
        return
    asked = f"--resume-from {source}" + (f" --skip-batches {skip_batches}" if skip_batches or skipped else "")
    origin = f", forked from {before.resume_from} with {skipped} batches skipped" if before.resume_from else ""
    raise InputError(
        f"{asked}: {own.run.path} already holds a run at step {own.step}{origin}. Choose a new --output "
        "for this fork, or leave out --resume-from and --skip-batches to resume that run."
    )


def _same_source(now: str, before: str) -> bool:
    if os.path.realpath(now) == os.path.realpath(before):
        return True
    if (original := _state_at(before)) is not None:
        return _state_at(now) == original
    # The original has moved or been pruned. The run's name and the step are all that is left to go by.
    return place_in_its_run(Path(now)) == place_in_its_run(Path(before))


def _state_at(path: str) -> dict | None:
    with contextlib.suppress(InputError):
        return find_checkpoint(Path(path)).state
    return None
