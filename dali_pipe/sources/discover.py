"""From what the user typed (a file, folder, glob or brace pattern) to the parts that get indexed one by one."""

import glob
import posixpath
import zlib
from typing import NamedTuple

from dali_pipe import storage
from dali_pipe.errors import InputError
from dali_pipe.sources import shard_scanner
from dali_pipe.sources.braces import expand_braces
from dali_pipe.sources.folder import folder_stamp
from dali_pipe.sources.record import MEDIA_SUFFIXES, open_plain, suffix

_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".rec")
_ARRAYS = (".parquet", ".npz")
_TABLES = ("csv", "tsv", "jsonl", "ndjson", "json")
_NOT_ARCHIVES = MEDIA_SUFFIXES | {*_TABLES, "parquet", "npz", "idx", "txt", "md", "cls", "xml"}


class Found(NamedTuple):
    path: str
    size: int
    stamp: str
    split: str | None
    changed: int = 0  # see `storage.Stat`


def discover(source: str) -> tuple[list[Found], list[str]]:
    """The parts of a source, and a line for each one that is missing or empty."""
    source, split = _cut_split(source)
    paths, problems = [], []
    for pattern in [source] if "{" not in source or storage.stat(source) else expand_braces(source):
        if not glob.has_magic(pattern) or storage.stat(pattern):
            paths.append(pattern)
        elif matches := storage.match(pattern):
            paths += _shards_among(matches) or matches
        else:
            problems.append(f"{pattern}: nothing matches")
    parts = []
    for path, found in zip(paths, storage.stat_all(paths), strict=True):
        if found is None:
            problems.append(f"{path}: no such file or folder")
        elif found.is_folder:
            parts += _parts_of_folder(path, split)
        elif suffix(path) in MEDIA_SUFFIXES:
            raise InputError(f"{path}: is one media file. Give its folder, or a table that lists the files.")
        else:
            parts.append(Found(path, found.size, found.stamp, split, found.changed))
    for part in parts:
        if not part.size:
            found = storage.stat(part.path)
            problems.append(f"{part.path}: is {storage.NOT_REGULAR if found and found.is_special else 'empty'}")
    return [part for part in parts if part.size], problems


def _cut_split(source: str) -> tuple[str, str | None]:
    path, mark, split = source.rpartition("#")
    if mark and suffix(path) == "json":
        return storage.absolute(path), split
    return storage.absolute(source), None


def _shards_among(names: list[str], folder: str = "") -> list[str]:
    """img2dataset puts a .parquet and a .json of metadata beside each tar, and RecordIO has its .idx."""
    for kinds in (_ARCHIVES, _ARRAYS):
        if chosen := {name for name in names if name.lower().endswith(kinds)}:
            unexplained = (name for name in names if name not in chosen and suffix(name) not in _NOT_ARCHIVES)
            return sorted(chosen | {name for name in unexplained if _is_shard(storage.join(folder, name))})
    return []


def _is_shard(path: str) -> bool:
    try:
        with open_plain(path) as file:
            return shard_scanner(file.read(512)) is not None
    except (OSError, EOFError, zlib.error, InputError):
        return False


def _parts_of_folder(folder: str, split: str | None) -> list[Found]:
    names = storage.walk(folder)
    media = [name for name in names if suffix(name) in MEDIA_SUFFIXES]
    stems = {posixpath.splitext(name)[0] for name in media}
    chosen = [name for name in names if posixpath.basename(name).lower() in ("metadata.csv", "metadata.jsonl")]
    shards = _shards_among(names, folder)
    if shards and (len(media) <= len(shards) + 2 or not (chosen or media)):  # a few pictures may illustrate a README
        chosen = shards
    if not chosen and not media:
        chosen = [name for name in names if _is_shard(storage.join(folder, name))]
    has_captions = any(suffix(name) == "txt" and name[:-4] in stems for name in names)
    if not chosen and not has_captions:
        tables = [name for name in names if "/" not in name and suffix(name) in _TABLES]
        chosen = [name for name in tables if posixpath.splitext(name)[0] not in stems]
        chosen = [name for name in chosen if suffix(name) != "json"] or ([] if media else chosen)
        if len(chosen) > 1:
            raise InputError(f"{folder}: holds several tables ({', '.join(chosen[:10])}). Name the one you mean.")
    if chosen:
        paths = [storage.join(folder, name) for name in chosen]
        stats = zip(paths, (found or storage.Stat(False, 0, "") for found in storage.stat_all(paths)), strict=True)
        return [Found(path, found.size, found.stamp, split, found.changed) for path, found in stats]
    if not media:
        raise InputError(f"{folder}: holds no shards, tables, images or audio")
    stamp, changed = folder_stamp(folder, names)
    return [Found(folder, 100 * len(names), stamp, split, changed)]
