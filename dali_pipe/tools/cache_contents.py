"""What a cache holds, by source, and removing what no live job uses.

Only what can be made again is ever removed: never a run's local copy, stored scores, or a file that is not ours.
"""

import contextlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs
from dali_pipe.storage.cache import JOBS, SCRATCH, USES, Cache, is_alive
from dali_pipe.storage.remote import locate_afresh
from dali_pipe.storage.transfer import remove

_ENTRY = "(?P<entry>[0-9a-f]{24})"
# A file that is still being written, or whose writer was killed, has a dot before its name and an ending after it.
_INDEX_FILE = rf"{_ENTRY}(-\d+)?\.([0-9a-f]{{24}}-\d+\.)?(index|unpacked|metadata(-2)?)"
KINDS = {
    "indexes": re.compile(rf"[0-9a-f]{{2}}/\.?{_INDEX_FILE}(\.\w{{8}}\.tmp)?"),
    "catalogues": re.compile(rf"\.?{_ENTRY}\.(catalogue|lock)(\.\w{{8}}\.tmp)?"),
    "selections": re.compile(rf"(selections|relations)/\.?{_ENTRY}[./].*"),
    "cached features": re.compile(rf"arrays/(media|text|thumbnails)-{_ENTRY}[-/].*"),
    "downloads": re.compile(rf"downloads/{_ENTRY}/.*"),
    "temporary files": re.compile(rf"{SCRATCH}/{_ENTRY}-.*"),
}
_UNRECORDED_SECONDS = 2 * 86_400  # Linux notes a read once a day
_RECORD = re.compile(rf"({USES}|{JOBS})/{_ENTRY}\.json")
_COPY = re.compile(rf"caches/{_ENTRY}/")  # of a cache in a bucket, with records of its own
_FOLDERS = re.compile(rf"[0-9a-f]{{2}}|selections|relations|arrays|downloads|caches|{SCRATCH}|{USES}|{JOBS}")


@dataclass
class Holding:
    """What was last used for some sources. Without any, no job has said what it is for."""

    sources: tuple[str, ...]
    used_at: float | None = None
    hosts: set[str] = field(default_factory=set)  # on which live jobs use some of it
    sizes: Counter[str] = field(default_factory=Counter)  # by kind
    unused: dict[str, int] = field(default_factory=dict)  # the files that no live job uses, with their sizes


def _files(root: str) -> dict[str, int]:
    """Their sizes, by their paths from the root."""
    if fs.is_remote(root):

        def attempt() -> dict[str, int]:
            filesystem, name = locate_afresh(root)
            cut = len(filesystem._strip_protocol(name).rstrip("/")) + 1
            return {path[cut:]: info["size"] for path, info in filesystem.find(name, detail=True).items()}

        return fs.retry_or_refuse(root, attempt)
    sizes = {}
    for folder, children, names in os.walk(root):
        children[:] = filter(_FOLDERS.fullmatch, children) if folder == root else children
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                sizes[os.path.relpath(path, root)] = os.lstat(path).st_size
    return sizes


def _record(path: str) -> dict[str, Any] | None:
    def attempt() -> bytes | None:
        with contextlib.suppress(FileNotFoundError):  # its job has just ended
            return fs.read_whole(path)
        return None

    try:
        return json.loads(fs.retry_or_refuse(path, attempt) or "null")
    except ValueError as error:
        raise InputError(f"{path}: is damaged, so it is not known what is in use. Delete it.") from error


def _was_just_read(path: str) -> bool:
    """For a file that no record names: earlier releases write none. Jobs hold their own copies of a bucket's."""
    with contextlib.suppress(OSError):
        return not fs.is_remote(path) and time.time() - max(os.lstat(path)[7:9]) < _UNRECORDED_SECONDS
    return False


def _holdings(root: str, files: dict[str, int]) -> list[Holding]:
    named = {name: match for name in files if (match := _RECORD.fullmatch(name))}
    jobs = {name: _record(f"{root}/{name}") for name, match in named.items() if match[1] == JOBS}
    live = {name: job for name, job in jobs.items() if job and is_alive(job)}
    holdings, owners, kept = {(): Holding(())}, dict[str, tuple[float, Holding]](), set[str]()
    spent = [name for name in jobs if name not in live]
    for name, match in named.items():
        if match[1] == USES and (use := _record(f"{root}/{name}")):
            holding = holdings.setdefault(sources := tuple(use["sources"]), Holding(sources))
            holding.used_at = max(holding.used_at or 0, use["time"]) if sources else None
            holding.hosts |= (hosts := {job["host"] for job in live.values() if match["entry"] in job["uses"]})
            kept.update(use["entries"] if hosts else ())
            spent += [name] * (not hosts)
            for entry in use["entries"]:
                if use["time"] >= owners.get(entry, (0,))[0]:
                    owners[entry] = use["time"], holding
    for name, size in files.items():
        for kind, pattern in KINDS.items():
            if found := pattern.fullmatch(name):
                holding = owners.get(found["entry"], (0, holdings[()]))[1]
                holding.sizes[kind.replace("catalogues", "indexes")] += size
                if found["entry"] not in kept and (found["entry"] in owners or not _was_just_read(f"{root}/{name}")):
                    holding.unused[f"{root}/{name}"] = size
    holdings[()].unused |= {f"{root}/{name}": 0 for name in spent}
    return list(holdings.values())


def _places(cache: Cache) -> Iterator[Cache | str]:
    """Each has records of its own."""
    yield from filter(None, [cache.url, Cache(cache.folder)])
    copies = (f"caches/{name}/" for name in fs.children(str(cache.folder / "caches")))
    yield from (Cache(cache.folder / name) for name in copies if _COPY.fullmatch(name))


def survey(cache: Cache, prune: bool) -> dict[str, list[Holding]]:
    """For each of its places. With `prune`, their `unused` files are gone afterwards."""
    found = {}
    for place in _places(cache):
        root = place if isinstance(place, str) else str(place.folder)
        # A job that starts meanwhile waits, or it might count on a file that is about to go.
        with place.unpruned() if prune and isinstance(place, Cache) else contextlib.nullcontext():
            found[root] = _holdings(root, _files(root))
            if prune:
                _remove(root, [path for holding in found[root] for path in holding.unused])
    return found


def _remove(root: str, paths: list[str]) -> None:
    def remove_one(path: str) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                remove(path)
        except OSError as error:
            raise InputError(f"{path}: cannot be removed: {error.strerror}") from error

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(remove_one, paths))
    inner = (Path(path).relative_to(root).parents[:-2] for path in paths if not fs.is_remote(root))
    for folder in sorted({folder for parents in inner for folder in parents}, reverse=True):
        with contextlib.suppress(OSError):
            Path(root, folder).rmdir()
