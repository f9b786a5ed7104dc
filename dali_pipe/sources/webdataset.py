"""WebDataset: a tar whose members share a name and differ in their extension."""

import posixpath
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from dali_pipe import storage
from dali_pipe.errors import InputError
from dali_pipe.sources.record import AUDIO_SUFFIXES, MEDIA_SUFFIXES, Sample, Scan, Span, is_gzip, open_plain, suffix
from dali_pipe.sources.sidecars import SIDECAR_SUFFIXES, describe
from dali_pipe.sources.text import MAX_TEXT


@dataclass
class _Group:
    stem: str
    media: dict[str, Span] = field(default_factory=dict)
    sidecars: dict[str, bytes | str] = field(default_factory=dict)


def scan_webdataset(scan: Scan) -> Iterator[Sample]:
    if is_gzip(scan.path):
        with open_plain(scan.path) as file:
            shutil.copyfileobj(file, scan.unpacked, 1 << 20)
        groups = _read_groups(scan.path, scan.unpacked, unpacked=True)
    else:
        with storage.open_file(scan.path) as file:
            groups = _read_groups(scan.path, file, unpacked=False)
    for group in _merge_named_fields(groups):
        if not group.media:
            if "/" in group.stem or group.stem.lower() not in ("readme", "license", "sizes", "meta", "metadata"):
                yield Sample(group.stem, None, problem="no image or audio in the shard")
            continue
        # Among several, take the wanted kind, and a photo before what is probably its mask.
        chosen = min(group.media, key=lambda kind: ((kind in AUDIO_SUFFIXES) != scan.options.prefer_audio, kind))
        if wanted := scan.options.media_column:
            scan.note_column("media_column", wanted in group.media, [*group.media, *group.sidecars])
        media = group.media.get(scan.options.media_column or chosen, group.media[chosen])
        yield describe(scan, Sample(group.stem, media), group.sidecars)


def _members(path: str, file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """All members, also of concatenated archives. tarfile alone takes a cut or a damaged header for the end."""
    size = file.seek(0, 2)
    start = 0
    while True:
        file.seek(start)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as archive:
                for member in archive:
                    if member.offset_data + member.size > size:
                        raise InputError(f"{path}: cut short inside {member.name}")
                    yield member
                start = archive.offset
        except (tarfile.TarError, RecursionError) as error:  # extended headers without end
            raise InputError(f"{path}: damaged or cut short: {error}") from error
        file.seek(start)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise InputError(f"{path}: damaged or cut short at byte {start:,}: the archive has no end marker")
        while (block := file.read(tarfile.BLOCKSIZE)) == bytes(tarfile.BLOCKSIZE):
            pass
        if block[257:262] != b"ustar":
            return
        start = file.tell() - tarfile.BLOCKSIZE


def _read_groups(path: str, file: BinaryIO, unpacked: bool) -> list[_Group]:
    groups: list[_Group] = []
    latest: dict[str, _Group] = {}
    spans: dict[str, Span] = {}
    for member in _members(path, file):
        name = member.name.removeprefix("./")
        if member.isfile():
            spans[name] = Span(member.offset_data, member.size, unpacked)
        elif member.islnk() and (target := spans.get(member.linkname.removeprefix("./"))):
            spans[name] = target
        else:
            continue
        kind, stem = suffix(name), posixpath.splitext(name)[0]
        is_litter = posixpath.basename(name).startswith("._") or "__MACOSX/" in name
        if is_litter or not (kind in MEDIA_SUFFIXES or kind in SIDECAR_SUFFIXES):
            continue
        group = latest.get(stem)
        if group is None or kind in group.media or kind in group.sidecars:
            group = latest[stem] = _Group(stem)
            groups.append(group)
        if kind in MEDIA_SUFFIXES:
            group.media[kind] = spans[name]
        elif spans[name].size > MAX_TEXT:
            group.sidecars[kind] = f"larger than {MAX_TEXT >> 20} MiB"
        else:
            file.seek(spans[name].offset)
            group.sidecars[kind] = file.read(spans[name].size)
    return groups


def _merge_named_fields(groups: list[_Group]) -> list[_Group]:
    """Tell a dot in a key (v1.2.jpg with v1.2.txt) from a dot in a field's name (7.jpg with 7.caption.txt)."""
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
