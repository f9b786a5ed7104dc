"""Reading a run that is in a bucket. It has a local run's layout, but `best` is a file that names the checkpoint."""

import json
import posixpath
import re
from pathlib import Path

from dali_pipe.storage import fs, transfer
from dali_pipe.storage.cache import local_copy
from trainer.store.run_folder import STATE, RunFolder, step_of

LONGEST_ROUND_SECONDS = 60.0  # between two uploads of a live run's records
_WHOLE = re.compile(rf"checkpoints/step-(\d+)/{re.escape(STATE)}")


def whole_steps(names: list[str]) -> list[int]:
    """`names` are a run's files. A checkpoint's state is uploaded last."""
    return sorted(int(match[1]) for name in names if (match := _WHOLE.fullmatch(name)))


def fetch_checkpoint(url: str, folder: Path, for_training: bool) -> None:
    """Into a folder that already has its state."""
    try:
        names = list(json.loads((folder / STATE).read_bytes())["checksums"])
    except (ValueError, KeyError, TypeError):
        return  # opening it says that it is damaged
    for name in names:
        is_wanted = (for_training or not name.startswith("optimizer")) and ".." not in name and name[0] != "/"
        if is_wanted and not (folder / name).exists() and fs.stat(f"{url}/{name}"):
            transfer.download(f"{url}/{name}", folder / name)


def checkpoints_at(url: str) -> list[str]:
    """What a URL may mean, newest first: a checkpoint, a run's `best`, or all those of a run."""
    if fs.stat(f"{url}/{STATE}"):
        return [url]
    run, name = posixpath.split(url)
    if name == "best" and (stat := fs.stat(url)) and not stat.is_folder:
        return [f"{run}/{fs.read_whole(url, 4096).decode(errors='replace').strip()}"]
    return [folder for folder in _whole_checkpoints(url) if step_of(Path(folder))]


def _whole_checkpoints(url: str) -> list[str]:
    names = fs.children(f"{url}/checkpoints")
    folders = [f"{url}/checkpoints/{name}" for name in names if step_of(Path(name)) is not None]
    states = fs.stat_all([f"{folder}/{STATE}" for folder in folders])
    return [folder for folder, state in zip(folders, states, strict=True) if state][::-1]


def local_checkpoint(url: str, for_training: bool) -> Path:
    state = Path(local_copy(f"{url}/{STATE}"))
    fetch_checkpoint(url, state.parent, for_training)
    return state.parent


def looked_at(place: str, scratch: Path) -> RunFolder:
    """A run as it is now, for reading. Of one in a bucket, `scratch` gets the records, and the checkpoints' names."""
    if not fs.is_remote(place):
        return RunFolder(place)
    url, run = fs.absolute(place), RunFolder(scratch)
    for file in (run.status, run.metrics, run.validation, run.resolved, run.retention, run.best):
        if (stat := fs.stat(f"{url}/{file.name}")) and not stat.is_folder:
            transfer.download(f"{url}/{file.name}", file)
    for checkpoint in _whole_checkpoints(url):
        (run.checkpoint_root / posixpath.basename(checkpoint)).mkdir(parents=True)
    return run
