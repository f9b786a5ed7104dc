"""Files on local disks and, through fsspec, anywhere else. No file stays open between reads."""

import collections
import contextlib
import errno
import functools
import glob
import io
import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from stat import S_ISDIR, S_ISGID, S_ISREG
from typing import Any, BinaryIO, NamedTuple, TypeVar

from dali_pipe.base.errors import InputError, StorageError, Unusable, is_disk_full
from dali_pipe.base.hashing import digest
from dali_pipe.storage import credentials, hub, s3
from dali_pipe.storage.remote import filesystem_of, http_status, locate, locate_afresh, with_current_credentials

T = TypeVar("T")
RETRY_PAUSES = (0.1, 0.5, 2.0, 5.0, 10.0)
MAX_READ = (2 << 30) - 4096  # the most that Linux returns from one call
READ_AHEAD = 16 << 20  # of a remote file
NOT_REGULAR = "a pipe, socket or device, not a file"
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified", "last_modified")
_LASTING = (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError)
_LASTING_NUMBERS = (errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO, errno.EREMCHG)


class Stat(NamedTuple):
    is_folder: bool
    size: int
    stamp: str  # the size, and the modification time or the store's own version
    changed: int = 0  # a local file's ctime: no rewrite can keep it, but chmod and ln move it too
    is_special: bool = False


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def url_in_pipe(command: str) -> str | None:
    """What WebDataset's pipe:aws s3 cp URL - and its like fetch."""
    urls = re.findall(r"\w+://[^\s'\"]+", command) or re.findall(r"^pipe:\s*cat\s+(\S+)$", command)
    return max(urls, key=lambda url: ".tar" in url, default=None)


def join(folder: str, path: str) -> str:
    return path if is_remote(path) else posixpath.join(folder, path)


def _remote_stat(info: dict[str, Any]) -> Stat:
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
    if not version and (whole := credentials.with_secrets(name := info.get("name", ""))) != name:
        version = digest(whole)  # the query may be all that tells two files apart
    return Stat(info["type"] == "directory", info.get("size") or 0, f"{info.get('size')}:{version}")


def stat(path: str) -> Stat | None:
    return retry_or_refuse(path, lambda: _stat_once(path))


def _stat_once(path: str) -> Stat | None:
    try:
        if is_remote(path):
            with hub.one_at_a_time if hub.is_repository(path) else contextlib.nullcontext():
                filesystem, name = locate_afresh(path)
                return _remote_stat(filesystem.info(name))
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        if http_status(error) not in (None, 404, 410) and error.__cause__:  # fsspec calls any refusal over HTTP so
            raise error.__cause__ from None
        return None
    is_folder, stamp = S_ISDIR(status.st_mode), f"{status.st_size}:{status.st_mtime_ns}"
    return Stat(is_folder, status.st_size, stamp, status.st_ctime_ns, not (is_folder or S_ISREG(status.st_mode)))


def stat_all(paths: list[str], seen: dict[str, Stat] | None = None) -> list[Stat | None]:
    """`seen` is what `match` and `walk` have learnt on their way."""
    known, folders = seen or {}, collections.defaultdict(list)
    for path in paths:
        if s3.is_s3(path) and path not in known and "?" not in path:
            folders[posixpath.dirname(path)].append(path)
    for folder, inside in folders.items():
        with contextlib.suppress(InputError):  # listing takes rights of its own
            if len(inside) >= s3.WORTH_A_LISTING:
                listed = retry_or_refuse(folder, lambda: s3.listed(filesystem_of(folder), inside))  # noqa: B023
                known |= {path: _remote_stat(info) for path, info in listed.items()}

    def of_stretch(start: int) -> list[Stat | None]:
        return [known.get(path) or stat(path) for path in paths[start : start + stretch]]

    # Threads hide the latency of network storage; giving each a long stretch keeps them cheap on a local disk.
    stretch = len(paths) // 32 + 1
    if len(paths) < 2:
        return of_stretch(0)
    with ThreadPoolExecutor(32) as pool:
        return [one for stats in pool.map(of_stretch, range(0, len(paths), stretch)) for one in stats]


def count_missing(paths: list[str]) -> int:
    """Those that are not there, or are folders."""
    return sum(not stat or stat.is_folder for stat in stat_all(paths))


def _note(infos: dict[str, dict[str, Any]], seen: dict[str, Stat] | None) -> None:
    if seen is not None:
        seen |= {url: _remote_stat(info) for url, info in infos.items() if s3.is_s3(url) and info.get("ETag")}


def match(pattern: str, seen: dict[str, Stat] | None = None) -> list[str]:
    if not is_remote(pattern):
        return sorted(glob.glob(pattern, recursive=True))

    def attempt() -> list[str]:
        filesystem, name = locate_afresh(pattern)
        found = s3.match(filesystem, name) if s3.is_s3(pattern) else {name: {} for name in filesystem.glob(name)}
        # The client's names lack the URL's account, host or revision, so the pattern's own start is put back.
        start = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        cut = len(filesystem._strip_protocol(locate(start)[1]).rstrip("/"))
        _note(found := {f"{start}/{name[cut:].lstrip('/')}": info for name, info in found.items()}, seen)
        return sorted(found)

    return retry_or_refuse(pattern, attempt)


def walk(folder: str, seen: dict[str, Stat] | None = None) -> list[str]:
    """The files below a folder, relative to it and sorted, without hidden ones."""
    is_local = not is_remote(folder)
    return sorted(retry_or_refuse(folder, lambda: _walk_local(folder) if is_local else _walk_remote(folder, seen)))


def children(folder: str) -> list[str]:
    """The names in a folder, without hidden ones. Nothing, if it cannot be listed."""

    def attempt() -> list[str]:
        try:
            if not is_remote(folder):
                return os.listdir(folder)
            filesystem, name = locate_afresh(folder)
            return filesystem.ls(name, detail=False)
        except OSError as error:
            if _is_lasting(error) and http_status(error) in (None, 404):
                return []
            raise

    names = (
        posixpath.basename(name.rstrip("/")) for name in ([] if "\0" in folder else retry_or_refuse(folder, attempt))
    )
    return sorted(name for name in names if not _is_hidden(name))


def _walk_remote(folder: str, seen: dict[str, Stat] | None) -> list[str]:
    filesystem, name = locate_afresh(folder)
    root = filesystem._strip_protocol(name)
    found = {posixpath.relpath(name, root): info for name, info in filesystem.find(name, detail=True).items()}
    _note({f"{folder}/{name}": info for name, info in found.items() if not name.startswith(".")}, seen)
    return [name for name in found if not any(map(_is_hidden, name.split("/")))]


def _walk_local(folder: str) -> list[str]:
    def report(error: OSError) -> None:
        if not isinstance(error, _LASTING):
            raise error
        if not isinstance(error, FileNotFoundError) and posixpath.basename(error.filename) != "lost+found":
            raise InputError(
                f"{error.filename}: cannot be listed: {error.strerror}. Make it readable, or move it out of {folder}."
            )

    names, seen = [], set()
    for parent, children, files in os.walk(folder, onerror=report, followlinks=True):
        real = os.path.realpath(parent)
        children[:] = [] if real in seen else sorted(child for child in children if not _is_hidden(child))
        if real not in seen:
            prefix = parent[len(folder) + 1 :]
            names += [posixpath.join(prefix, name) for name in files if not _is_hidden(name)]
        seen.add(real)
    return names


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class FileWrapper(io.RawIOBase):
    """Seeks as `_file` does. A subclass adds `readinto`."""

    _file: Any

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


class _PatientFile(FileWrapper):
    """A remote file whose reads are retried."""

    def __init__(self, path: str, read_ahead: int) -> None:
        def open_it() -> Any:
            filesystem, name = locate_afresh(path)
            return filesystem.open(name, "rb", block_size=read_ahead)

        self._path, self._file = path, retry_or_refuse(path, open_it)

    def readinto(self, buffer: Any) -> int:
        def attempt() -> int:
            self._file.fs = filesystem_of(self._path)  # which may have new credentials
            return self._file.readinto(buffer)

        return retry_or_refuse(self._path, attempt)


def _open_without_waiting(path: str, flags: int = os.O_RDONLY) -> int:
    """A plain open of a FIFO waits for a writer, perhaps for ever."""
    return os.open(path, flags | os.O_NONBLOCK)


def open_file(path: str, read_ahead: int = READ_AHEAD) -> BinaryIO:
    if is_remote(path):
        return io.BufferedReader(_PatientFile(path, read_ahead))
    file = retry_or_refuse(path, lambda: open(path, "rb", opener=_open_without_waiting))  # noqa: SIM115
    if not S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise InputError(f"{path}: is {NOT_REGULAR}")
    return file


def check_size(size: int, limit: int = MAX_READ) -> None:
    if size > limit:
        raise Unusable(f"larger than {limit / 2**20:,.0f} MiB")


def read_whole(path: str, limit: int = MAX_READ) -> bytes:
    """One attempt at a file. `Unusable` if it is over the limit, or no regular file."""
    if s3.is_s3(path):
        return s3.get(filesystem_of(path), path, 0, None, lambda size: check_size(size, limit))[0]
    if is_remote(path):
        filesystem, name = locate(path)
        data = filesystem.cat_file(name)
        check_size(len(data), limit)
        return data
    status = os.stat(path)
    if not (S_ISREG(status.st_mode) or S_ISDIR(status.st_mode)):
        raise Unusable(NOT_REGULAR)
    check_size(status.st_size, limit)
    return read(path)


def read(path: str, offset: int = 0, size: int | None = None) -> bytes:
    """One attempt at a byte range, or at the whole file."""
    if is_remote(path):
        if size is None:
            return read_whole(path)
        filesystem, name = locate(path)
        exactly = {"cache_type": "none"} if path.startswith("hf://") else {}  # or it would read 5 MiB ahead
        return filesystem.cat_file(name, start=offset, end=offset + size, **exactly) if size else b""
    descriptor = _open_without_waiting(path)
    try:
        return os.pread(descriptor, os.fstat(descriptor).st_size if size is None else size, offset)
    finally:
        os.close(descriptor)


def _exactly(data: bytes, size: int) -> bytes:
    if len(data) != size:
        raise OSError("it is shorter than when it was indexed")
    return data


def read_range(path: str, offset: int, size: int) -> bytes:
    """Exactly these bytes, or a `StorageError`."""
    return with_retries(path, lambda: _exactly(read(path, offset, size), size))


def _read_local_pieces(path: str, pieces: Sequence[tuple[int, int]], first: int, end: int) -> list[bytes]:
    descriptor = _open_without_waiting(path)
    try:
        if len(pieces) > 1:  # so that a network file system fetches them at once
            os.posix_fadvise(descriptor, first, end - first, os.POSIX_FADV_WILLNEED)
        return [_exactly(os.pread(descriptor, stop - start, start), stop - start) for start, stop in pieces]
    finally:
        os.close(descriptor)


def read_pieces_and_stat(path: str, pieces: Sequence[tuple[int, int]], file_size: int) -> tuple[list[bytes], Stat]:
    """Sorted ranges that lie near each other, and the state of their file. S3 does not repeat `file_size`."""
    first, end = pieces[0][0], max(stop for _, stop in pieces)

    def cut(data: bytes) -> list[bytes]:
        _exactly(data, end - first)
        return [data[start - first : stop - first] for start, stop in pieces]

    def attempt() -> tuple[list[bytes], Stat]:
        if end > first and s3.is_s3(path):
            data, etag = s3.get(filesystem_of(path), path, first, end - first, check_size)
            return cut(data), _remote_stat({"type": "file", "size": file_size, "ETag": etag})
        content = (
            cut(read(path, first, end - first)) if is_remote(path) else _read_local_pieces(path, pieces, first, end)
        )
        if now := _stat_once(path):  # afterwards, so that a write during the read shows too
            return content, now
        raise FileNotFoundError("it has gone")

    return with_retries(path, attempt)


def _is_lasting(error: Exception) -> bool:
    if status := http_status(error):
        return status < 500 and status not in (408, 409, 429)
    return isinstance(error, _LASTING) or getattr(error, "errno", None) in _LASTING_NUMBERS


def with_retries(path: str, attempt: Callable[[], T], is_final: Callable[[Exception], bool] = lambda _: False) -> T:
    """For a file that was readable earlier, so that every failure is the storage's."""
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return with_current_credentials(path, attempt)
        except (InputError, StorageError, Unusable):
            raise
        except Exception as error:  # each storage client has exceptions of its own
            if is_final(error):
                raise InputError(f"{path}: cannot be reached: {error}") from error
            pause = next(pauses, None)
            if pause is None:
                raise StorageError(f"{path}: reading failed {len(RETRY_PAUSES) + 1} times: {error}") from error
            time.sleep(pause)


def retry_or_refuse(path: str, attempt: Callable[[], T]) -> T:
    """For a first look at a path: an outage is retried, but a wrong name, right or credential is wrong input."""
    return with_retries(
        path, attempt, lambda error: _is_lasting(error) or (s3.is_s3(path) and s3.is_misconfigured(error))
    )


@contextlib.contextmanager
def atomic_write(
    path: Path, is_cached: bool = False, beside: Path | None = None, is_kept_empty: bool = True
) -> Iterator[BinaryIO]:
    """A file that appears under its name complete and synced, or not at all. Until then it lies `beside`, or there.

    What `is_cached` may copy private data, so only its owner reads it, and a team that shares the folder.
    """
    temporary = (beside or path.parent) / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = 0o666 if not is_cached else 0o660 if path.parent.stat().st_mode & S_ISGID else 0o600
        with open(temporary, "w+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if not is_kept_empty and not file.seek(0, os.SEEK_END):
                return
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if is_disk_full(error) and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


cache_write = functools.partial(atomic_write, is_cached=True)
