"""A folder of media files, with captions in .txt files beside them or with one subfolder per class."""

import posixpath
from collections.abc import Iterator

from dali_pipe import storage
from dali_pipe.errors import Unusable
from dali_pipe.hashing import digest
from dali_pipe.sources.record import AUDIO_SUFFIXES, MEDIA_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.sidecars import SIDECAR_SUFFIXES, describe
from dali_pipe.sources.text import MAX_TEXT

CLASS_TEMPLATE = "a photo of a {}."
AUDIO_CLASS_TEMPLATE = "This is a sound of {}."


def folder_stamp(folder: str, names: list[str]) -> tuple[str, int]:
    """A stamp and the latest ctime. Media are read afresh at every draw, so only their names matter."""
    sidecars = storage.stat_all([storage.join(folder, name) for name in names if suffix(name) in SIDECAR_SUFFIXES])
    stamp = digest(names, [found and found.stamp for found in sidecars])
    if any(suffix(name) in AUDIO_SUFFIXES for name in names) and not any(_sidecars_of_media(names).values()):
        stamp = digest(stamp, AUDIO_CLASS_TEMPLATE)  # the first release indexed sounds as photos
    return stamp, max((found.changed for found in sidecars if found), default=0)


def _sidecars_of_media(names: list[str]) -> dict[str, dict[str, str]]:
    sidecars: dict[str, dict[str, str]] = {}
    for name in names:
        if suffix(name) in SIDECAR_SUFFIXES:
            sidecars.setdefault(posixpath.splitext(name)[0], {})[suffix(name)] = name
    media = (name for name in names if suffix(name) in MEDIA_SUFFIXES)
    return {name: sidecars.get(posixpath.splitext(name)[0]) or sidecars.get(name, {}) for name in media}


def _read_sidecar(path: str) -> bytes | str:
    try:
        return storage.patiently(path, lambda: storage.read_whole(path, MAX_TEXT))
    except Unusable as reason:
        return str(reason)


def scan_folder(scan: Scan) -> Iterator[Sample]:
    scan.base = scan.path
    beside = _sidecars_of_media(storage.walk(scan.path))
    by_class = not any(beside.values())
    for name, found in beside.items():
        content = {kind: _read_sidecar(storage.join(scan.path, other)) for kind, other in found.items()}
        if wanted := scan.options.media_column:
            scan.note_column("media_column", wanted == suffix(name), [suffix(name), *found])
        sample = describe(scan, Sample(name, name), content, caption_per_line=True)
        if by_class and "/" in name:
            sample.labels = [posixpath.basename(posixpath.dirname(name))]
            if "/" in posixpath.dirname(name) and sample.labels[0].lower() == "images":
                sample.labels = [name.split("/")[-3]]
            if scan.options.caption_template is None:
                template = AUDIO_CLASS_TEMPLATE if suffix(name) in AUDIO_SUFFIXES else CLASS_TEMPLATE
                sample.captions = [caption_from_label(template, sample.labels[0])]
        yield sample


def caption_from_label(template: str, label: str) -> str:
    return template.replace("{}", label.replace("_", " "))
