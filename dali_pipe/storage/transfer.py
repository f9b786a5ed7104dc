"""Writing to a path or a URL, and bringing what is at a URL onto this machine."""

import contextlib
import glob
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISGID
from typing import BinaryIO

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.storage import fs, hub, s3
from dali_pipe.storage.remote import filesystem_of

_IN_PARTS = 50 << 20  # a larger file may be uploaded so


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "daliclip"


def _private(root: Path) -> Path:
    """The usual cache is closed to others. A folder that the user has made keeps its mode."""
    with contextlib.suppress(OSError):  # a read-only cache still works
        root.mkdir(0o777 if root.parent.exists() and root.parent.stat().st_mode & S_ISGID else 0o700, True, True)
        if root == default_cache().absolute():
            root.chmod(0o700)
    return root


def local_home(kind: str, url: str) -> Path:
    """The folder on this machine that stands for a URL."""
    given = os.environ.get("DALICLIP_INDEX_DIR", "")
    root = Path(given) if given and not fs.is_remote(given) else default_cache()
    return _private(_private(root.absolute()) / kind) / digest(url)


def upload(file: Path, url: str) -> None:
    def attempt() -> None:
        if s3.is_s3(url) and file.stat().st_size > _IN_PARTS:
            s3.abort_uploads(filesystem_of(url), url)
        filesystem_of(url).put_file(str(file), url)

    fs.retry_or_refuse(url, attempt)
    hub.unpin(url)


def download(url: str, file: Path) -> None:
    with fs.cache_write(file) as target, fs.open_file(url) as source:
        shutil.copyfileobj(source, target, 8 << 20)


def remove(path: str) -> None:
    if fs.is_remote(path):
        fs.retry_or_refuse(path, lambda: filesystem_of(path).rm_file(path))
    else:
        os.unlink(path)


def local_copy(path: str) -> str:
    """A file or a folder, downloaded once for each version of it. A local path stays as it is."""
    if not fs.is_remote(path):
        return path
    if not (stat := fs.stat(path)):
        raise InputError(f"{path}: no such file or folder")
    urls = [f"{path}/{name}" for name in fs.walk(path)] if stat.is_folder else [path]
    home = local_home("downloads", f"{path} {fs.stat_all(urls)}")
    for url in urls:
        if not (file := home / url[len(posixpath.dirname(path)) + 1 :]).exists():
            download(url, file)
    return str(home / posixpath.basename(path))


@contextlib.contextmanager
def output_file(path: str, beside: Path | None = None) -> Iterator[BinaryIO]:
    """A file that the user asked for. It appears whole, or not at all; until then it may lie `beside`."""
    try:
        with tempfile.TemporaryDirectory(dir=beside) if fs.is_remote(path) else contextlib.nullcontext() as scratch:
            local = Path(scratch, "output") if scratch else Path(path).expanduser()
            for leftover in local.parent.glob(f".{glob.escape(local.name)}.{'[0-9a-f]' * 8}.tmp"):  # of a kill
                leftover.unlink(missing_ok=True)
            with fs.atomic_write(local, beside=beside) as file:
                yield file
            if scratch:
                upload(local, path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error


@contextlib.contextmanager
def output_folder(path: str, last: str) -> Iterator[Path]:
    """A new folder, which appears when it is whole. In a bucket, the files with `last` in their name say that it is."""
    output, is_remote = Path(path).expanduser(), fs.is_remote(url := path.rstrip("/"))
    if fs.children(url) if is_remote else output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {url}: exists and is not an empty folder")
    try:
        if not is_remote:
            output.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(
            prefix=f".{output.name}.", dir=None if is_remote else output.absolute().parent
        )
    except OSError as error:
        raise InputError(f"--output {url}: cannot be written: {error.strerror}") from error
    with scratch:
        (folder := Path(scratch.name, "output")).mkdir()
        yield folder
        for file in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda file: last in file.name):
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
            if is_remote:
                upload(file, f"{url}/{file.relative_to(folder)}")
        if not is_remote:
            folder.replace(output)


@dataclass(frozen=True)
class Cache:
    """The index cache. If it is at a URL, `folder` holds what this machine has needed or made of it."""

    folder: Path
    url: str | None = None

    @classmethod
    def at(cls, place: str | os.PathLike | None) -> "Cache":
        place = fs.absolute(os.fspath(place or os.environ.get("DALICLIP_INDEX_DIR") or default_cache()))
        return cls(local_home("caches", place), place) if fs.is_remote(place) else cls(_private(Path(place)))

    def _url_of(self, file: Path) -> str:
        return f"{self.url}/{file.relative_to(self.folder)}"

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
