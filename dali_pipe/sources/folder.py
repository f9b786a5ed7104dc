"""A folder of media files, with captions in .txt files beside them or with one subfolder per class."""

import posixpath
from collections.abc import Iterator

from dali_pipe import storage
from dali_pipe.hashing import digest
from dali_pipe.sources.record import MEDIA_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.sidecars import SIDECAR_SUFFIXES, describe

CLASS_TEMPLATE = "a photo of a {}."


def folder_stamp(folder: str, names: list[str]) -> str:
    """Media are read afresh at every draw, so only their names matter; captions are indexed, so their content does."""
    sidecars = [storage.stat(storage.join(folder, name)) for name in names if suffix(name) in SIDECAR_SUFFIXES]
    return digest(names, [found and found.stamp for found in sidecars])


def scan_folder(scan: Scan) -> Iterator[Sample]:
    scan.base = scan.path
    names = storage.walk(scan.path)
    media = [name for name in names if suffix(name) in MEDIA_SUFFIXES]
    sidecars: dict[str, dict[str, str]] = {}
    for name in names:
        if suffix(name) in SIDECAR_SUFFIXES:
            sidecars.setdefault(posixpath.splitext(name)[0], {})[suffix(name)] = name
    beside = [sidecars.get(posixpath.splitext(name)[0]) or sidecars.get(name, {}) for name in media]
    by_class = not any(beside)
    template = CLASS_TEMPLATE if scan.options.caption_template is None else ""
    for name, found in zip(media, beside, strict=True):
        content = {kind: storage.read(storage.join(scan.path, other)) for kind, other in found.items()}
        sample = describe(scan, Sample(name, name), content, caption_per_line=True)
        if by_class and "/" in name:
            sample.labels = [posixpath.basename(posixpath.dirname(name))]
            if "/" in posixpath.dirname(name) and sample.labels[0].lower() == "images":
                sample.labels = [name.split("/")[-3]]
            sample.captions = [caption_from_label(template, sample.labels[0])] if template else []
        yield sample


def caption_from_label(template: str, label: str) -> str:
    return template.replace("{}", label.replace("_", " "))
