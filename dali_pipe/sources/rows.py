"""From the rows of any table to samples."""

import hashlib
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dali_pipe import storage
from dali_pipe.errors import InputError, Unusable
from dali_pipe.sources.columns import Columns, texts
from dali_pipe.sources.record import Sample, Scan

_DRIVE = re.compile(r"[A-Za-z]:/|//")
ROWS_SEEN = 4096
_ROWS_TRIED = 64


def sample_from_row(scan: Scan, columns: Columns, row: dict[str, Any], place: str) -> Sample:
    try:
        return _sample_from_row(scan, columns, row, place)
    except Unusable as reason:
        return Sample(place, None, problem=str(reason))


def _sample_from_row(scan: Scan, columns: Columns, row: dict[str, Any], place: str) -> Sample:
    sample = Sample(place, None, [text for name in columns.captions for text in texts(row.get(name))])
    sample.labels = texts(row.get(columns.label)) if columns.label else []
    sample.pair_name = next(iter(texts(row.get(columns.pair))), None) if columns.pair else None
    media = row.get(columns.media)
    if isinstance(media, dict):  # Hugging Face's layout
        sample.key = name if isinstance(name := media.get("path"), str) and name else place
        media = media.get("bytes") or media.get("path")
    if isinstance(media, bytes):
        sample.key = next(iter(texts(row.get("key", row.get("__key__")))), sample.key)
        sample.media = scan.unpack(media)
        sample.media_name = hashlib.blake2b(media, digest_size=12).hexdigest()
    elif isinstance(media, str) and media.strip():
        sample.key = sample.media = media.strip().replace("\\", "/")
    else:
        sample.problem = f"column {columns.media!r} names no file"
    return sample


def locate_files(scan: Scan, samples: Iterable[Sample], more_folders: Sequence[str] = ()) -> Iterator[Sample]:
    """Find the folder that the samples' paths start from, and tidy the paths so that equal files get equal names."""
    samples = iter(samples)
    first = list(itertools.islice(samples, ROWS_SEEN))
    paths = [sample.media for sample in first if isinstance(sample.media, str)]
    scan.base, dropped = find_base(scan.path, paths, scan.options.media_root, more_folders)
    scan.used.update(["media_root"] if paths else [])
    for sample in itertools.chain(first, samples):
        if isinstance(sample.media, str):
            sample.media = sample.media_name = _tidy(sample.media, dropped)
        yield sample


def _tidy(path: str, dropped: int) -> str:
    if _DRIVE.match(path):
        path = path.lstrip("/").split("/", dropped)[-1]
    return path if storage.is_remote(path) else posixpath.normpath(path)


def find_base(table: str, paths: list[str], root: str | None, more_folders: Sequence[str]) -> tuple[str, int]:
    """The folder that a table's first paths start from, and how many leading folders Windows paths lose."""
    here = posixpath.dirname(table)
    folders = [root] if root else list(dict.fromkeys([here, os.getcwd(), *more_folders, storage.join(here, "images")]))
    paths = list(dict.fromkeys(paths))
    paths = paths[:: len(paths) // _ROWS_TRIED + 1]
    if not paths:
        return folders[0], 0
    # A path such as C:/data/images/1.jpg cannot exist here: drop its leading folders until the rest does.
    depth = max((path.count("/") for path in paths if _DRIVE.match(path)), default=0)
    for dropped, folder in itertools.product(range(depth + 1), folders):
        if any(storage.stat(storage.join(folder, _tidy(path, dropped))) for path in paths):
            return folder, dropped
    raise InputError(
        f"{table}: none of the files it names was found, for example {paths[0][:200]!r}. "
        f"Looked in {', '.join(folders)}. Give their folder with --media-root."
    )
