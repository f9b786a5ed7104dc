"""Writing to a path or a URL, and fetching a file from one."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs, hub, s3
from dali_pipe.storage.remote import filesystem_of

_IN_PARTS = 50 << 20  # a larger file may be uploaded so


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
