"""Tar and zip archives: WebDataset, whose members share a name and differ in their extension, or class folders."""

import functools
import io
import posixpath
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources import tar
from dali_pipe.sources.class_folders import classes_of, label_by_folder
from dali_pipe.sources.npz import stored_at
from dali_pipe.sources.record import (
    AUDIO_SUFFIXES,
    MEDIA_SUFFIXES,
    Sample,
    Scan,
    Span,
    check_expansion,
    content_id,
    decompressor,
    open_plain,
    suffix,
)
from dali_pipe.sources.shard_notes import ShardNotes
from dali_pipe.sources.sidecars import CAPTION_FILE, SIDECAR_SUFFIXES, describe
from dali_pipe.sources.splits import split_of_media
from dali_pipe.sources.text import MAX_TEXT
from dali_pipe.storage import checksums, fs


@dataclass(slots=True)
class _Group:
    stem: str
    media: dict[str, Span]
    sidecars: dict[str, bytes | str]


_LARGEST_HASHED = 64 << 20  # larger ones are read only if another has their size
_TABLES = frozenset("csv tsv jsonl ndjson parquet xlsx".split())
# Its name, its offset and size, whether those are in the unpacked copy, and a way to read them.
_Member = tuple[str, int, int, bool, Callable[[int, int], bytes | memoryview]]


def scan_webdataset(scan: Scan) -> Iterator[Sample]:
    if decompressor(scan.path):
        with open_plain(scan.path) as file:
            shutil.copyfileobj(file, scan.unpacked, 1 << 20)
        return _samples(scan, _tar_members(scan.path, tar.OnePass(scan.unpacked), unpacked=True))
    hear = None if fs.is_remote(scan.path) else lambda data: scan.checksums.extend(checksums.of_bytes(data))
    with fs.open_file(scan.path) as file:
        return _samples(scan, _tar_members(scan.path, tar.OnePass(file, hear), unpacked=False))


def scan_zip(scan: Scan) -> Iterator[Sample]:
    try:
        with fs.open_file(scan.path) as file, zipfile.ZipFile(file) as archive:
            return _samples(scan, _zip_members(scan, file, archive))
    except (zipfile.BadZipFile, NotImplementedError, RuntimeError, ValueError) as error:  # also passwords
        raise InputError(f"{scan.path}: cannot be read as a zip archive ({error}). Unpack it.") from error


def _zip_members(scan: Scan, file: BinaryIO, archive: zipfile.ZipFile) -> Iterator[_Member]:
    members = [member for member in archive.infolist() if not member.is_dir()]
    check_expansion(scan.path, file.seek(0, 2), sum(member.file_size for member in members))

    def read(member: zipfile.ZipInfo, offset: int, size: int) -> bytes:
        return archive.read(member)

    for member in members:
        name, size = member.filename.replace("\\", "/"), member.file_size
        is_plain = member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1
        if suffix(member.filename) not in MEDIA_SUFFIXES or size > fs.MAX_READ:
            yield name, 0, size, False, functools.partial(read, member)
        elif is_plain:
            yield name, stored_at(file, member), size, False, functools.partial(read, member)
        else:
            span = scan.unpack(data := archive.read(member))
            yield name, span.offset, span.size, True, lambda offset, size: data  # noqa: B023


def _samples(scan: Scan, members: Iterator[_Member]) -> Iterator[Sample]:
    if (folder := posixpath.dirname(scan.path)) not in scan.shard_notes:
        scan.shard_notes[folder] = ShardNotes.of(folder, scan.options.encoding)
    notes = scan.shard_notes[folder]
    is_multilabel = notes.declared.is_multilabel and not scan.options.is_format_1
    groups = _read_groups(scan, members, SIDECAR_SUFFIXES | {"npy"} if is_multilabel else SIDECAR_SUFFIXES)
    return _described(scan, _merge_named_fields(groups), notes)


def _described(scan: Scan, groups: list[_Group], notes: ShardNotes) -> Iterator[Sample]:
    labels = scan.declare(notes.declared)
    is_described = any(group.media and group.sidecars for group in groups)
    classes = {} if is_described else classes_of(scan, (group.stem for group in groups if group.media))
    classes = classes if len(set(classes.values())) > 1 else {}
    if not is_described and any(group.media for group in groups):
        tables = [
            f"{group.stem}.{kind}" for group in groups for kind in group.sidecars if CAPTION_FILE.search(group.stem)
        ]
        if tables := tables + [name for name in scan.unused if name.partition(" ")[0][1:] in _TABLES]:
            raise InputError(f"{scan.path}: keeps its captions apart from its media ({tables[0]}). Unpack it first.")
    scan.understood = "class folders in an archive" if classes else "WebDataset"
    scan.understood += ", with its list of classes" * bool(labels)
    for group in groups:
        if not group.media:
            if "/" in group.stem or group.stem.lower() not in ("readme", "license", "sizes", "meta", "metadata"):
                yield Sample(group.stem, None, problem="no image or audio in the shard")
            continue
        # Among several, take the wanted kind, and a photo before what is probably its mask.
        chosen, *others = group.media
        if others:
            chosen = min(group.media, key=lambda kind: ((kind in AUDIO_SUFFIXES) != scan.options.prefer_audio, kind))
        if wanted := scan.options.media_column:
            scan.note_column("media_column", wanted in group.media, [*group.media, *group.sidecars])
        media = group.media.get(scan.options.media_column or chosen, group.media[chosen])
        name = f"{group.stem}.{chosen}"
        vector, sample = group.sidecars.pop("npy", None), Sample(group.stem, media, split=split_of_media(name))
        describe(scan, sample, group.sidecars, caption_per_line=notes.caption_per_line)
        if classes:
            label_by_folder(scan, sample, name, classes)
        if vector is not None:
            sample.labels = _marked(scan, group.stem, vector, len(labels))
        if labels and ("cls" in group.sidecars or vector is not None):
            sample.labels = [_class_name(scan, label, labels) for label in sample.labels]
        yield sample


def _marked(scan: Scan, key: str, vector: bytes | str, count: int) -> list[str]:
    try:
        marks = np.load(io.BytesIO(vector if isinstance(vector, bytes) else b""), allow_pickle=False).astype(float)
    except (ValueError, EOFError, OSError, TypeError, MemoryError, AttributeError) as error:
        raise InputError(f"{scan.path}: {key}.npy is not a vector of numbers: {error}") from error
    if count and marks.size != count:
        raise InputError(f"{scan.path}: {key}.npy has {marks.size} values, but classnames.txt has {count} lines")
    return list(map(str, np.flatnonzero(marks > 0)))


def _class_name(scan: Scan, label: str, classes: list[str]) -> str:
    if label.isdecimal() and int(label) >= len(classes):
        raise InputError(
            f"{scan.path}: has the class {label}, but classnames.txt has only {len(classes)} lines, which count from 0"
        )
    return classes[int(label)] if label.isdecimal() else label


def _tar_members(path: str, file: tar.OnePass, unpacked: bool) -> Iterator[_Member]:
    for name, offset, size in tar.members(path, file):
        yield name, offset, size, unpacked, file.view
    file.finish()


def _read_groups(scan: Scan, members: Iterator[_Member], sidecars: frozenset[str]) -> list[_Group]:
    groups: list[_Group] = []
    latest: dict[str, _Group] = {}
    for name, offset, size, unpacked, read in members:
        stem, _, kind = name.rpartition(".")
        if not stem or stem[-1] in "./" or "/" in kind:  # the rare names for which the quick way is wrong
            stem, kind = posixpath.splitext(name)[0], suffix(name)
        if "_" in name and (posixpath.basename(name).startswith("._") or "__MACOSX/" in name):
            continue
        if not ((is_media := (kind := kind.lower()) in MEDIA_SUFFIXES) or kind in sidecars):
            scan.unused.update([f".{kind[:10]} member(s)"] if kind else [])
            continue
        group = latest.get(stem)
        if group is None or kind in (group.media if is_media else group.sidecars):
            group = latest[stem] = _Group(stem, {}, {})
            groups.append(group)
        if is_media:
            content = content_id(read(offset, size)) if size <= _LARGEST_HASHED else 0
            group.media[kind] = Span(offset, size, unpacked, content)
        else:
            group.sidecars[kind] = f"larger than {MAX_TEXT >> 20} MiB" if size > MAX_TEXT else bytes(read(offset, size))
    return groups


def _merge_named_fields(groups: list[_Group]) -> list[_Group]:
    """Tell a dot in a key (v1.2.jpg with v1.2.txt) from a dot in a field's name (7.jpg with 7.caption.txt)."""
    if not any("." in group.stem for group in groups):
        return groups
    by_stem = {group.stem: group for group in groups}
    kept = []
    for group in groups:
        stem, named_field = posixpath.splitext(group.stem)
        owner = by_stem.get(stem) if named_field and not (group.media and group.sidecars) else None
        if owner is not None:
            owner.media = owner.media or group.media
            owner.sidecars = group.sidecars | owner.sidecars
            continue
        if named_field and not (group.media and group.sidecars) and named_field[1:].isalpha():
            group.stem = stem
            by_stem[stem] = group
        kept.append(group)
    return kept
