"""Whether a file may be written: it must replace nothing but an earlier output of its kind, and never an input."""

import contextlib
import csv
import hashlib
import itertools
import json
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image

from dali_pipe.base.errors import InputError
from dali_pipe.sources.discover import cut_split, paths_of
from dali_pipe.sources.record import suffix
from dali_pipe.storage import fs
from dali_pipe.storage.cache import local_home

SIGNATURE = "daliclip"  # a picture's EXIF names its software
VERDICT_COLUMNS = ("key", "keep", "score", "reason", "duplicate_of", "occurrence")  # more may follow
PREDICTION_COLUMNS = ("key", "prediction", "probability", "label")
MINED_MARK = "mined_score"  # a column: how well the model thought the pair fits
EMBEDDINGS_LIST, EMBEDDINGS_PART = "embeddings.json", r"\d{5,}-[0-9a-f]{12}\.npz"  # in a folder of them
_KEY_LIST = "txt"


def _is_signed(file: BinaryIO) -> bool:
    return Image.open(file).getexif().get(ExifTags.Base.Software) == SIGNATURE


def _has_columns(file: BinaryIO, wanted: Sequence[str]) -> bool:
    import pyarrow.parquet

    head = file.read(4096)
    if head.startswith(b"PAR1"):
        return {*wanted} <= {*pyarrow.parquet.read_schema(file).names}
    return {*wanted} <= {*next(csv.reader(head.decode(errors="replace").splitlines()))}


def _are_embeddings(archive: zipfile.ZipFile) -> bool:
    return {"key.npy", "text.npy"} < {*archive.namelist()} or b'"pixel_range"' in archive.comment


def _is_mined(file: BinaryIO) -> bool:
    first = file.readline(1 << 24)
    file.seek(0)
    return MINED_MARK in json.loads(first) if first.startswith(b"{") else _has_columns(file, [MINED_MARK])


_RECOGNISERS: dict[str, Callable[[BinaryIO], bool]] = {
    "picture": _is_signed,
    "verdicts": lambda file: _has_columns(file, VERDICT_COLUMNS),
    "predictions": lambda file: _has_columns(file, PREDICTION_COLUMNS),
    "embeddings": lambda file: _are_embeddings(zipfile.ZipFile(file)),
    "negatives": _is_mined,
    "report": lambda file: b"| daliclip | peer |" in file.read(4096),
}


def _is_ours(path: str, kind: str) -> bool:
    with fs.open_file(path) as file, contextlib.suppress(Exception):  # whatever a reader makes of another format
        return _RECOGNISERS[kind](file)
    return False


def _place(path: str) -> str:
    if fs.is_remote(path := fs.absolute(path)):
        return posixpath.normpath(path.replace("s3a://", "s3://", 1))
    return os.path.realpath(path)


def _is_same(first: str, second: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # hard links, and disks that ignore case
        return os.path.samefile(first, second)
    return first == second


def _places_read(inputs: Iterable[str]) -> list[str]:
    places: list[str] = []
    for text in inputs:
        with contextlib.suppress(InputError):  # the command will say what is wrong with it
            places += map(_place, paths_of(cut_split(text)[0])[0])
    return places


def check_outputs(outputs: Mapping[str, tuple[str, str]], inputs: Iterable[str]) -> None:
    """`outputs` has a path and its kind for each flag. `inputs` may be files, folders and patterns."""
    for (one, (first, _)), (other, (second, _)) in itertools.combinations(outputs.items(), 2):
        if _is_same(_place(first), _place(second)):
            raise InputError(f"{other} {second}: is also the file for {one}. Give each its own name.")
    existing = {flag: present for flag, (path, _) in outputs.items() if (present := fs.stat(fs.absolute(path)))}
    read = _places_read(inputs) if existing else []
    for flag, stat in existing.items():
        path, kind = outputs[flag]
        if stat.is_folder and kind == "report" and not suffix(path):  # its files have names of their own
            continue
        if stat.is_folder and kind == "embeddings" and is_folder_output(path):
            _check_embeddings_folder(flag, path)
            continue
        if stat.is_folder or stat.is_special:
            raise InputError(f"{flag} {path}: is {'a folder' if stat.is_folder else fs.NOT_REGULAR}. Name a file.")
        if any(_is_same(_place(path), place) for place in read):
            raise InputError(f"{flag} {path}: is an input of this command, and would be lost. Choose another name.")
        if stat.size and not _may_replace(fs.absolute(path), kind):
            raise InputError(
                f"{flag} {path}: exists, and is not known as an earlier output. Choose another name, or delete it."
            )


def is_folder_output(path: str) -> bool:
    """For a command that can write either. A name that ends in a slash has no suffix."""
    stat = fs.stat(fs.absolute(path))
    return (not stat or stat.is_folder) and not suffix(path)


def _check_embeddings_folder(flag: str, path: str) -> None:
    names = fs.children(fs.absolute(path))
    are_parts = [bool(re.fullmatch(EMBEDDINGS_PART, name)) for name in names if name != EMBEDDINGS_LIST]
    if not all(are_parts) or (names and not are_parts):
        raise InputError(f"{flag} {path}: is a folder with other files in it. Name a new folder, or an .npz file.")


def _note_of(path: str) -> Path:
    return local_home("key-lists", _place(path))


def _checksum(path: str) -> bytes:
    with fs.open_file(path) as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]


def note_key_list(path: str) -> None:
    """It has no header to be known by, so the cache remembers it."""
    with contextlib.suppress(OSError):
        _note_of(path).write_bytes(_checksum(fs.absolute(path)))


def _may_replace(path: str, kind: str) -> bool:
    if (kind, suffix(path)) != ("verdicts", _KEY_LIST):
        return _is_ours(path, kind)
    return _note_of(path).exists() and _note_of(path).read_bytes() == _checksum(path)


def picture_beside(output: str) -> str:
    """A name that nobody chose: the output's, unless a file of the user's has that."""
    stem = posixpath.splitext(output)[0]
    names = (f"{stem}{f'-sheet{number}' if number else ''}.png" for number in itertools.count())
    return next(name for name in names if not fs.stat(place := fs.absolute(name)) or _is_ours(place, "picture"))
