"""Which checkpoint a command starts from: its run folder's own, or the one that --resume-from names."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.storage.cache import local_home
from dali_pipe.storage.fs import cache_write
from trainer.models.weights import fit_weights, is_position_table
from trainer.runtime.dist_env import read_dist_env
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.store.checkpoint import Checkpoint, find_checkpoint, latest_checkpoint
from trainer.store.run_folder import STATE, RunFolder, place_in_its_run

_PIECE = 64 << 20


def starting_point(config: TrainConfig) -> tuple[Checkpoint | None, bool]:
    """The checkpoint, and whether it is another run's."""
    latest = latest_checkpoint(RunFolder(config.output), for_training=True)
    if config.resume_from is None:
        return latest, False
    if latest is None:
        if "merged" in (source := find_checkpoint(config.resume_from, for_training=True)).state:
            raise InputError(f"--resume-from {config.resume_from}: is a merge, with no optimizer. Give it as --model.")
        return source, True
    check_same_fork(config.resume_from, config.skip_batches, latest)
    return latest, False


def on_every_node(checkpoint: Checkpoint, ranks: Ranks) -> Checkpoint:
    """Nodes that cannot see rank 0's checkpoint are sent a copy."""
    if ranks.size == 1:
        return checkpoint
    names, stamp = [*checkpoint.state["checksums"], STATE], None
    with contextlib.suppress(OSError):
        stamp = (
            (checkpoint.folder / STATE).read_bytes()
            if all((checkpoint.folder / name).exists() for name in names)
            else None
        )
    stamps = ranks.gather(stamp and digest(stamp))
    if all(other == stamps[0] for other in stamps):
        return checkpoint
    is_lacking = stamps[ranks.rank] != stamps[0]
    folder = local_home("received", str(checkpoint.folder.parent)) if is_lacking else checkpoint.folder
    for name in names:
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(open(folder / name, "rb")) if ranks.is_first else None
            target = (
                stack.enter_context(cache_write(folder / name))
                if is_lacking and not read_dist_env().local_rank
                else None
            )
            while piece := ranks.broadcast(source.read(_PIECE) if source else b"", 0):
                if target:
                    target.write(piece)
    ranks.sum([0])
    return dataclasses.replace(checkpoint, folder=folder)


def with_stored_paths(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """A relative path is made absolute only while it exists, and a base or a teacher may have been pruned since."""
    given = {name: path for name in ("model", "teacher") if type(path := getattr(config, name)) is str}
    stored = {
        name: checkpoint.settings[name]
        for name, path in given.items()
        if os.path.abspath(path) == checkpoint.settings[name]
    }
    return dataclasses.replace(config, **stored) if stored else config


def with_origin(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """A fork that is resumed without its flags remembers them, so that its first command still resumes it later."""
    before = checkpoint.config
    return dataclasses.replace(config, resume_from=before.resume_from, skip_batches=before.skip_batches)


def with_resized_positions(
    files: dict[str, dict[str, Tensor]], checkpoint: Checkpoint, weights: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """For another image size. A table's averages are resized like it; state in any other shape starts afresh."""
    tables = checkpoint.tensors("model", [name for name in weights if is_position_table(name)])
    for name, table in tables.items():
        if table.shape == weights[name].shape:
            continue
        for tensors in files.values():
            own = {key: tensors.pop(key) for key in list(tensors) if key.partition("/")[0] == name}
            if all(tensor.shape == table.shape or not tensor.ndim for tensor in own.values()):
                for key, tensor in own.items():
                    resized = fit_weights({name: tensor}, {name: weights[name]}, key)[name] if tensor.ndim else tensor
                    tensors[key] = resized.clamp(tensor.min(), tensor.max()) if "/" in key else resized
    return files


def check_same_fork(source: str, skip_batches: int, checkpoint: Checkpoint) -> None:
    """The command that began a fork resumes it. Any other would have to throw the run's own steps away."""
    before = checkpoint.config
    skipped = before.skip_batches
    if before.resume_from and skip_batches == skipped and _same_source(source, before.resume_from):
        return
    if not skip_batches and _state_at(source) == checkpoint.state:
        return
    asked = f"--resume-from {source}" + (f" --skip-batches {skip_batches}" if skip_batches or skipped else "")
    origin = f", forked from {before.resume_from} with {skipped} batches skipped" if before.resume_from else ""
    raise InputError(
        f"{asked}: {checkpoint.url or checkpoint.run.path} already holds a run at step {checkpoint.step}{origin}. "
        "Choose a new --output for this fork, or leave out --resume-from and --skip-batches to resume that run."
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
        return find_checkpoint(path).state
    return None
