"""The cache's folder, its copy in a bucket, and the records of which jobs use what in it.

Every file that can be made again has a digest in its path, which names its entry. A record in `uses/` lists the entries
of some sources. A record in `jobs/` lists a process's uses, and is renewed while that lives.
"""

import atexit
import contextlib
import json
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISGID
from typing import Any

import psutil
from filelock import FileLock

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import HOUSEKEEPING
from dali_pipe.base.progress import check_room
from dali_pipe.storage import fs
from dali_pipe.storage.remote import filesystem_of
from dali_pipe.storage.transfer import download, remove, upload

USES, JOBS, SCRATCH = "uses", "jobs", "scratch"
_RENEWAL_SECONDS, LIFE_SECONDS = 60, 900


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "daliclip"


def _private(root: Path) -> Path:
    """The usual cache is closed to others. A folder that the user has made keeps its mode."""
    with contextlib.suppress(OSError):  # a read-only cache still works
        root.mkdir(0o777 if root.parent.exists() and root.parent.stat().st_mode & S_ISGID else 0o700, True, True)
        if root == default_cache().absolute():
            root.chmod(0o700)
    return root


def _local_root() -> Path:
    given = os.environ.get("DALICLIP_INDEX_DIR", "")
    return _private((Path(given) if given and not fs.is_remote(given) else default_cache()).absolute())


def local_home(kind: str, url: str) -> Path:
    """The folder on this machine that stands for a URL."""
    return _private(_local_root() / kind) / digest(url)


def local_copy(path: str) -> str:
    """A file or a folder, downloaded once for each version of it. A local path stays as it is."""
    if not fs.is_remote(path):
        return path
    if not (stat := fs.stat(path)):
        raise InputError(f"{path}: no such file or folder")
    urls = [f"{path}/{name}" for name in fs.walk(path)] if stat.is_folder else [path]
    home, (above, _, name) = local_home("downloads", f"{path} {(stats := fs.stat_all(urls))}"), path.rpartition("/")
    Cache(_local_root()).use([path], [home.name])
    files = {url: home / url[len(above) + 1 :] for url in urls}
    missing = {url: of.size for url, of in zip(urls, stats, strict=True) if of and not files[url].exists()}
    check_room(home, sum(missing.values()), f"a copy of {path}", "Make room (see `daliclip cache`).")
    for url in missing:
        download(url, files[url])
    return str(home / name)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """A read-only cache, or one without locks, still works."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(path))
        yield


@dataclass(frozen=True)
class Cache:
    """If it is at a URL, `folder` holds what this machine has needed or made of it."""

    folder: Path
    url: str | None = None

    @classmethod
    def at(cls, place: str | os.PathLike | None) -> "Cache":
        place = fs.absolute(os.fspath(place or os.environ.get("DALICLIP_INDEX_DIR") or default_cache()))
        return cls(_private(local_home("caches", place)), place) if fs.is_remote(place) else cls(_private(Path(place)))

    def _url_of(self, file: Path) -> str:
        return f"{self.url}/{file.relative_to(self.folder)}"

    def names_in(self, folder: Path) -> list[str]:
        return sorted({*fs.children(str(folder)), *(fs.children(self._url_of(folder)) if self.url else ())})

    def pull(self, *groups: Sequence[Path]) -> None:
        """The last file of a group says that the group is whole."""

        def fetch(files: Sequence[Path]) -> None:
            if not files[-1].exists() and fs.stat(self._url_of(files[-1])):
                for file in files:
                    if file == files[-1] or fs.stat(self._url_of(file)):
                        download(self._url_of(file), file)

        if self.url:
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(fetch, groups))

    def remove(self, file: Path) -> None:
        file.unlink(missing_ok=True)
        if self.url and fs.stat(self._url_of(file)):
            remove(self._url_of(file))

    def push(self, *groups: Sequence[Path]) -> None:
        def send(files: Sequence[Path]) -> None:
            if files[-1].exists() and not fs.stat(self._url_of(files[-1])):
                for file in filter(Path.exists, files):
                    upload(file, self._url_of(file))

        if self.url:
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(send, groups))

    def unpruned(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.folder / "prune.lock")

    def use(self, sources: Sequence[str], entries: Iterable[str]) -> None:
        """Keeps them from being pruned while this process lives. Call it before looking whether they are there."""
        entries = sorted({*entries})
        name, record = digest(sources, entries), {"sources": sources, "time": time.time(), "entries": entries}
        with self.unpruned(), _renewing:
            if name not in _uses.get(self, ()) or not (self.folder / USES / f"{name}.json").exists():
                if not _uses:
                    threading.Thread(target=_renew, name=f"{HOUSEKEEPING} cache", daemon=True).start()
                _uses.setdefault(self, set()).add(name)
                self._record(JOBS, _job_name(self), _job_record(self))
                self._record(USES, name, record)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for the time being, on the disk that was chosen for large files, unless that is read-only."""
        self.use([], [_job])
        with contextlib.suppress(OSError):
            (self.folder / SCRATCH).mkdir(exist_ok=True)
        place = self.folder / SCRATCH if os.access(self.folder / SCRATCH, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix=f"{_job}-", dir=place) as folder:
            yield Path(folder)

    def _record(self, kind: str, name: str, record: dict[str, Any]) -> None:
        path, content = self.folder / kind / f"{name}.json", json.dumps(record).encode()
        with contextlib.suppress(OSError), fs.cache_write(path) as file:
            file.write(content)
        if self.url:
            url = self._url_of(path)
            with contextlib.suppress(InputError, StorageError):
                fs.with_retries(url, lambda: filesystem_of(url).pipe_file(url, content), is_final=lambda _: True)


def _begin_job() -> None:
    global _job, _uses, _renewing
    _job, _uses, _renewing = uuid.uuid4().hex[:24], {}, threading.Lock()


_job: str
_uses: dict[Cache, set[str]]
_renewing: threading.Lock
_begin_job()
os.register_at_fork(after_in_child=_begin_job)


def _machine() -> str:
    """Processes of the same one see each other's ids."""
    return digest(socket.gethostname(), psutil.Process(1).create_time() if psutil.pid_exists(1) else 0)


def _job_name(cache: Cache) -> str:
    """One process may reach one folder by several paths."""
    return digest(_job, cache)


def _job_record(cache: Cache) -> dict[str, Any]:
    process = {"pid": os.getpid(), "started": psutil.Process().create_time(), "machine": _machine()}
    return process | {"host": socket.gethostname(), "time": time.time(), "uses": sorted(_uses[cache])}


def is_alive(job: dict[str, Any]) -> bool:
    """Whether another process than this one still holds that record."""
    if job["machine"] != _machine():
        return time.time() - job["time"] < LIFE_SECONDS
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(job["pid"])
        is_same = abs(process.create_time() - job["started"]) < 5
        return is_same and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _renew() -> None:
    while True:
        time.sleep(_RENEWAL_SECONDS)
        with _renewing:
            for cache in filter(lambda cache: cache.folder.exists(), _uses):
                cache._record(JOBS, _job_name(cache), _job_record(cache))


@atexit.register
def _end_job() -> None:
    for cache in list(_uses):
        with contextlib.suppress(OSError):
            (path := cache.folder / JOBS / f"{_job_name(cache)}.json").unlink()
            if cache.url:
                with contextlib.suppress(Exception):  # it then runs out
                    filesystem_of(cache.url).rm_file(cache._url_of(path))
