"""Whether a run may write into a folder or a bucket's prefix. Imports no torch."""

import contextlib
import json
import os
from pathlib import Path

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.storage import fs
from trainer.store.run_folder import STATE, RunFolder, step_of

_NAMES = RunFolder("")
# The log is only ever appended to, and a shell may have made it just now.
_REPLACED = (*_NAMES.records, *_NAMES.record_folders, _NAMES.best, _NAMES.stalls, _NAMES.checkpoint_root, _NAMES.lock)
_REPLACED_NAMES = {path.name for path in _REPLACED if path != _NAMES.log} | {_NAMES.dependencies.name, "lease"}


def _has_fields(path: str, *fields: str) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, Unusable):
        return {*fields} <= {*json.loads(fs.read_whole(path, 1 << 24))}
    return False


def _is_run(place: str) -> bool:
    steps = [name for name in fs.children(f"{place}/checkpoints") if step_of(Path(name)) is not None]
    leases = fs.children(f"{place}/lease")
    return (
        _has_fields(f"{place}/{_NAMES.status.name}", "state", "host", "pid")
        or any(_has_fields(f"{place}/checkpoints/{name}/{STATE}", "checksums", "step") for name in steps)
        or any(_has_fields(f"{place}/lease/{name}", "token", "host") for name in leases)
        or _is_empty(f"{place}/{_NAMES.lock.name}")
        and bool(fs.stat(f"{place}/{_NAMES.starts.name}"))
    )


def _is_empty(path: str) -> bool:
    if os.path.islink(path) or not (stat := fs.stat(path)):
        return False
    return not (fs.children(path) if stat.is_folder else stat.size)


def check_run_may_write(place: str) -> None:
    """Any folder will do that is a run, or has nothing under the names that a run uses."""
    taken = [name for name in fs.children(place) if name in _REPLACED_NAMES and not _is_empty(f"{place}/{name}")]
    if taken and not _is_run(place):
        raise InputError(
            f"--output {place}: is not a run folder, and a run would overwrite its {taken[0]}. Choose another."
        )
