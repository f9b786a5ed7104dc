"""Files on local disks and, through fsspec, anywhere else. No file stays open between reads."""

import contextlib
import glob
import os
import posixpath
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from dali_pipe.errors import InputError, StorageError

T = TypeVar("T")
RETRY_PAUSES = (0.1, 0.5, 2.0, 5.0, 10.0)
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified", "last_modified")


class Stat(NamedTuple):
    is_folder: bool
    size: int
    stamp: str  # changes when the file does


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, path: str) -> str:
    return path if is_remote(path) else posixpath.join(folder, path)


def _filesystem(url: str) -> Any:
    import fsspec

    try:
        return fsspec.core.url_to_fs(url)[0]
    except ImportError as error:
        advice = "Run: pip install s3fs (daliclip's 's3' extra)" if url.startswith("s3") else str(error)
        raise InputError(f"{url}: the package for this kind of storage is missing. {advice}") from error
    except ValueError as error:
        raise InputError(f"{url}: {error}") from error


def _remote_stat(info: dict[str, Any]) -> Stat:
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
    return Stat(info["type"] == "directory", info.get("size") or 0, f"{info.get('size')}:{version}")


def stat(path: str) -> Stat | None:
    try:
        if is_remote(path):
            filesystem = _filesystem(path)
            filesystem.invalidate_cache(path)
            return _remote_stat(filesystem.info(path))
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except InputError:
        raise
    except Exception as error:  # each storage client has exceptions of its own
        raise InputError(f"{path}: cannot be reached: {error}") from error
    return Stat(found.st_mode & 0o170000 == 0o040000, found.st_size, f"{found.st_size}:{found.st_mtime_ns}")


def match(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return sorted(glob.glob(pattern, recursive=True))
    filesystem = _filesystem(pattern)
    filesystem.invalidate_cache()
    return sorted(filesystem.unstrip_protocol(name) for name in filesystem.glob(pattern))


def walk(folder: str) -> list[str]:
    """The files below a folder, relative to it and sorted, without hidden ones."""
    if is_remote(folder):
        filesystem = _filesystem(folder)
        filesystem.invalidate_cache()
        root = filesystem._strip_protocol(folder)
        names = [posixpath.relpath(name, root) for name in filesystem.find(folder)]
        return sorted(name for name in names if not any(map(_is_hidden, name.split("/"))))
    names, seen = [], set()
    for parent, children, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        children[:] = [] if real in seen else sorted(child for child in children if not _is_hidden(child))
        if real not in seen:
            prefix = parent[len(folder) + 1 :]
            names += [posixpath.join(prefix, name) for name in files if not _is_hidden(name)]
        seen.add(real)
    return sorted(names)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def open_file(path: str) -> BinaryIO:
    return _filesystem(path).open(path, "rb", block_size=8 << 20) if is_remote(path) else open(path, "rb")


def read(path: str, offset: int = 0, size: int | None = None) -> bytes:
    """One attempt at a byte range, or at the whole file."""
    if is_remote(path):
        if size is None:
            return _filesystem(path).cat_file(path)
        return _filesystem(path).cat_file(path, start=offset, end=offset + size) if size else b""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, os.fstat(descriptor).st_size if size is None else size, offset)
    finally:
        os.close(descriptor)


def read_range(path: str, offset: int, size: int) -> bytes:
    """Exactly these bytes, or a `StorageError`."""

    def attempt() -> bytes:
        data = read(path, offset, size)
        if len(data) != size:
            raise OSError("it is shorter than when it was indexed")
        return data

    return with_retries(path, attempt)


def with_retries(path: str, attempt: Callable[[], T]) -> T:
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return attempt()
        except InputError:
            raise
        except Exception as error:  # each storage client has exceptions of its own
            pause = next(pauses, None)
            if pause is None:
                raise StorageError(f"{path}: reading failed {len(RETRY_PAUSES) + 1} times: {error}") from error
            time.sleep(pause)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that appears under its name complete and synced, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(temporary, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
