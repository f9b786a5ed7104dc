"""What `eval --all-checkpoints` has scored: RUN/evaluations/KEY/step-N.json, which outlives the checkpoint."""

import contextlib
import json
from pathlib import Path
from typing import Any

from dali_pipe.base.errors import InputError, StorageError, Unusable
from dali_pipe.base.hashing import digest
from dali_pipe.storage import fs
from dali_pipe.storage.cache import local_home
from dali_pipe.storage.transfer import output_file
from trainer.store.bucket import checkpoints_at
from trainer.store.run_folder import STATE, RunFolder, step_of

_FOLDER = "evaluations"
_UNREADABLE = (OSError, ValueError, Unusable, InputError, StorageError)


def checkpoints_of(run: str) -> dict[int, str]:
    places = checkpoints_at(run) if fs.is_remote(run) else map(str, RunFolder(run).checkpoints().values())
    return dict(sorted((step_of(Path(place)) or 0, place) for place in places))


def checkpoint_stamp(place: str) -> str | None:
    """None if it has been pruned."""
    with contextlib.suppress(*_UNREADABLE):
        return digest(json.loads(fs.read_whole(f"{place}/{STATE}"))["checksums"])
    return None


class KeptScores:
    """Of one set, scored in one way. Where the run cannot be written, they go to the cache."""

    def __init__(self, run: str, key: str) -> None:
        self._folders = [f"{run}/{_FOLDER}/{key}", str(local_home(_FOLDER, run) / key)]

    def read(self) -> dict[int, dict[str, Any]]:
        records = {}
        for folder in self._folders:
            for name in fs.children(folder):
                with contextlib.suppress(*_UNREADABLE, KeyError, TypeError):  # such a step is scored again
                    record = json.loads(fs.read_whole(f"{folder}/{name}"))
                    records[record["step"]] = {field: record[field] for field in ("checkpoint", "metrics", "lead")}
        return records

    def add(self, step: int, record: dict[str, Any]) -> None:
        for folder in self._folders:
            with contextlib.suppress(OSError, InputError, StorageError):
                with output_file(f"{folder}/step-{step:09d}.json") as file:
                    file.write(json.dumps({"step": step} | record).encode())
                return
