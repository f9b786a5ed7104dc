"""A folder of media files, with captions in .txt files beside them or with one subfolder per class."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterator

from dali_pipe.base.errors import Unusable
from dali_pipe.base.hashing import digest
from dali_pipe.sources.class_folders import classes_of, label_by_folder
from dali_pipe.sources.record import MEDIA_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.sidecars import SIDECAR_SUFFIXES, describe
from dali_pipe.sources.splits import split_of_media
from dali_pipe.sources.text import MAX_TEXT
from dali_pipe.storage import fs

_FOR_CAPTIONS = re.compile(r".*(caption|text|txt|desc|prompt|sentence|meta|json).*", re.IGNORECASE)
_SIDECARS_TRIED = 64


def folder_stamp(folder: str, names: list[str]) -> tuple[str, int]:
    """A stamp and the latest ctime. Media are read afresh at every draw, so only their names matter."""
    sidecars = fs.stat_all([fs.join(folder, name) for name in names if suffix(name) in SIDECAR_SUFFIXES])
    stamp = digest(names, [stat and stat.stamp for stat in sidecars])
    return stamp, max((stat.changed for stat in sidecars if stat), default=0)


def sidecars_of_media(names: list[str]) -> dict[str, dict[str, str]]:
    sidecars: dict[str, dict[str, str]] = {}
    for name in names:
        if suffix(name) in SIDECAR_SUFFIXES:
            sidecars.setdefault(posixpath.splitext(name)[0], {})[suffix(name)] = name
    media = [name for name in names if suffix(name) in MEDIA_SUFFIXES]
    beside = {name: sidecars.get(posixpath.splitext(name)[0]) or sidecars.get(name, {}) for name in media}
    if any(beside.values()) or not sidecars:
        return beside
    # captions/cat/1.txt belongs to images/cat/1.jpg, or to cat/1.jpg.
    apart = {
        rest: of_stem
        for stem, of_stem in sidecars.items()
        for gone, rest in _less_a_folder(stem)
        if _FOR_CAPTIONS.fullmatch(gone)
    }
    for name in media:
        stems = [stem := posixpath.splitext(name)[0], *(rest for _, rest in _less_a_folder(stem))]
        beside[name] = next((apart[stem] for stem in stems if stem in apart), {})
    owners = Counter(map(id, beside.values()))
    return {name: files if owners[id(files)] == 1 else {} for name, files in beside.items()}


def _less_a_folder(path: str) -> Iterator[tuple[str, str]]:
    steps = path.split("/")
    return ((steps[at], "/".join(steps[:at] + steps[at + 1 :])) for at in range(len(steps) - 1))


def _read_sidecar(path: str) -> bytes | str:
    try:
        return fs.retry_or_refuse(path, lambda: fs.read_whole(path, MAX_TEXT))
    except Unusable as reason:
        return str(reason)


def scan_folder(scan: Scan) -> Iterator[Sample]:
    scan.base, beside = scan.path, sidecars_of_media(fs.walk(scan.path))

    def described(scan: Scan, name: str) -> Sample:
        content = {kind: _read_sidecar(fs.join(scan.path, other)) for kind, other in beside[name].items()}
        return describe(scan, Sample(name, name, split=split_of_media(name)), content, caption_per_line=True)

    # A stray .json says nothing about a picture, and must not hide its class.
    trial = Scan(scan.path, scan.options, scan.unpacked)
    tried = (described(trial, name) for name in itertools.islice(filter(beside.get, beside), _SIDECARS_TRIED))
    is_described = (
        any(set(files) - {"json"} for files in beside.values()) or scan.options.caption_column and any(beside.values())
    )
    is_described = is_described or any(sample.captions or sample.labels for sample in tried)
    classes = {} if is_described else classes_of(scan, beside)
    scan.understood = (
        "files with captions beside them" if is_described else "class folders" if classes else "bare files"
    )
    for name, sidecar_files in beside.items():
        if wanted := scan.options.media_column:
            scan.note_column("media_column", wanted == suffix(name), [suffix(name), *sidecar_files])
        label_by_folder(scan, sample := described(scan, name), name, classes)
        yield sample
