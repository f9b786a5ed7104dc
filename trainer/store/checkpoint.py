"""A checkpoint on disk: safetensors files, and state.json with their checksums. Nothing is pickled."""

import dataclasses
import json
import logging
import os
import shutil
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dali_pipe.base.errors import CannotContinue, InputError
from dali_pipe.storage import fs
from trainer.settings.config import TrainConfig
from trainer.settings.stored import config_of
from trainer.store.bucket import checkpoints_at, local_checkpoint
from trainer.store.migration import migrated
from trainer.store.run_folder import STATE, RunFolder, names_best, step_of

VERSION = 1
_TOKENIZER = "tokenizer"
log = logging.getLogger("daliclip")


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]
    is_trusted: bool = False  # whether the code that it names may be imported
    url: str | None = None  # where `folder` was downloaded from

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder.parent.parent)

    @property
    def place(self) -> str:
        return self.url or str(self.folder)

    @property
    def settings(self) -> dict[str, Any]:
        return self.state["config"]

    @property
    def config(self) -> TrainConfig:
        return config_of(self.settings)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.state["facts"]

    @property
    def has_format_1_rules(self) -> bool:
        """See `dali_pipe.base.format_1`."""
        return self.state["rules_version"] == 1

    @property
    def samples_seen(self) -> int:
        return self.step * (self.settings["global_batch_size"] or 0) + self.state["sample_offset"]

    @property
    def is_pairs_only(self) -> bool:
        """See `SourceOptions`."""
        return self.state["pairs_only"]

    @property
    def task_weights(self) -> list[str]:
        """The names of the tensors that are the task's own, such as a probe's head."""
        return self.state["task_weights"]

    def tokenizer_files(self) -> dict[str, bytes]:
        names = [Path(name) for name in self.state["checksums"] if name.startswith(f"{_TOKENIZER}/")]
        return {name.name: (self.folder / name).read_bytes() for name in names}

    def with_base_at(self, place: str) -> "Checkpoint":
        """This LoRA checkpoint, looking for its base's weights in a file, a folder or a tag of the user's choice."""
        model = self.state["model"]
        moved = model | {"base": model["base"] | {"pretrained": place}}
        return dataclasses.replace(self, state=self.state | {"model": moved})

    def tensors(self, file: str, only: Collection[str] | None = None, but: Collection[str] = ()) -> dict[str, Tensor]:
        if f"{file}.safetensors" not in self.state["checksums"]:
            return {}
        with safe_open(self.folder / f"{file}.safetensors", "pt") as stored:
            names = [name for name in stored.offset_keys() if (only is None or name in only) and name not in but]
            return {name: stored.get_tensor(name) for name in names}

    def weights(
        self, averaged: bool = True, only: Collection[str] | None = None, but: Collection[str] = ()
    ) -> dict[str, Tensor]:
        average = self.tensors("ema", only, but) if averaged else {}
        return self.tensors("model", only, {*but, *average}) | average


class StoredModel(NamedTuple):
    """What a checkpoint says of its model."""

    description: dict[str, Any]
    header: dict[str, str]  # for each file of tensors
    tokenizer_files: Mapping[str, bytes]


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _state_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def open_checkpoint(folder: Path, for_training: bool) -> Checkpoint:
    """Verify and open. Only training needs the optimizer's state, which is two thirds of the bytes."""
    try:
        state = json.loads((folder / STATE).read_text())
        if state.pop("checksum") != _state_checksum(state):
            raise Damaged(f"{STATE} does not match its checksum")
        if state["version"] > VERSION:
            raise InputError(f"{folder}: written by a newer daliclip (format {state['version']}). Upgrade to open it.")
        for name, expected in state["checksums"].items():
            if (for_training or not name.startswith("optimizer")) and _checksum(folder / name) != expected:
                raise Damaged(f"{name} does not match its checksum")
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{STATE} cannot be read") from error
    except OSError as error:  # the storage is at fault, and the checkpoint may be fine
        raise CannotContinue(f"{folder}: cannot be read: {error}") from error
    return Checkpoint(folder, migrated(state))


def unverified_settings(folder: Path) -> dict[str, Any]:
    return json.loads((folder / STATE).read_bytes())["config"]


def latest_checkpoint(run: RunFolder, for_training: bool) -> Checkpoint | None:
    """The newest intact one after step 0. Training sets damaged ones aside, as it will write their steps again."""
    damaged = []
    for _, folder in sorted((item for item in run.checkpoints().items() if item[0]), reverse=True):
        try:
            checkpoint = open_checkpoint(folder, for_training)
        except Damaged as reason:
            log.warning("%s is damaged (%s); trying the one before it", folder, reason)
            damaged.append(folder)
            continue
        for other in damaged if for_training else []:
            aside = other.with_name(f"damaged-{other.name}")
            shutil.rmtree(aside, ignore_errors=True)
            other.rename(aside)
        return checkpoint
    if damaged:
        raise InputError(
            f"{run.checkpoint_root}: every checkpoint is damaged. Restore one, or move them away to start again."
        )
    return None


def _from_bucket(url: str, for_training: bool) -> Checkpoint:
    for place in checkpoints_at(url):
        try:
            return dataclasses.replace(open_checkpoint(local_checkpoint(place, for_training), for_training), url=place)
        except Damaged as reason:
            log.warning(f"{place} is damaged ({reason})")
    raise InputError(f"{url}: is neither an intact checkpoint nor a run that has one")


def find_checkpoint(path: Path | str, for_training: bool = False) -> Checkpoint:
    """`path` is a checkpoint, or a run folder."""
    if fs.is_remote(str(path)):
        return _from_bucket(fs.absolute(str(path)), for_training)
    if names_best(path := Path(path)):
        path = RunFolder(path.parent).best_checkpoint() or path
    if (path / STATE).exists() or step_of(path) is not None and path.is_dir():
        try:
            return open_checkpoint(path.resolve(), for_training)
        except Damaged as reason:
            raise InputError(f"{path}: this checkpoint is damaged: {reason}") from reason
    if checkpoint := latest_checkpoint(RunFolder(path.resolve()), for_training=False):
        return find_checkpoint(checkpoint.folder, True) if for_training else checkpoint
    raise InputError(f"{path}: is neither a checkpoint nor a run folder that has one")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_checkpoint(
    run: RunFolder, state: dict[str, Any], model: StoredModel, files: Mapping[str, dict[str, Tensor]]
) -> Path:
    """Write, sync, and only then rename, so that a checkpoint with its final name is complete."""
    folder = run.checkpoint(state["step"])
    partial = folder.with_name(f"partial-{folder.name}")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for name, tensors in files.items():
            save_file(tensors, partial / f"{name}.safetensors", model.header)
        for name, content in model.tokenizer_files.items():
            (partial / _TOKENIZER).mkdir(exist_ok=True)
            (partial / _TOKENIZER / name).write_bytes(content)
        checksums = {
            str(path.relative_to(partial)): _checksum(path) for path in sorted(partial.rglob("*")) if path.is_file()
        }
        state = json.loads(
            json.dumps({"version": VERSION, **state, "model": model.description, "checksums": checksums})
        )
        (partial / STATE).write_text(json.dumps(state | {"checksum": _state_checksum(state)}, indent=1))
        for path in (*partial.rglob("*"), partial):
            if path.suffix == ".safetensors":  # safetensors ignores the umask, which locks a team out
                shutil.copymode(partial / STATE, path)
            _sync(path)
        partial.rename(folder)
        _sync(folder.parent)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise CannotContinue(
            f"{folder}: could not be written: {error}. Earlier checkpoints are intact. "
            "If the disk is full, make room; then run the same command again."
        ) from error
    return folder


def remove_checkpoint(folder: Path) -> None:
    # Renamed first, so that an interruption cannot leave half a checkpoint under a real name.
    doomed = folder.with_name(f"partial-{folder.name}")
    folder.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)
