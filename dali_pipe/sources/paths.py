"""Finding the files that a table names. Every table and JSON form goes by this one rule."""

import functools
import itertools
import os
import posixpath
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.record import MEDIA_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.splits import split_of_media, split_of_part
from dali_pipe.storage import fs

ROWS_SEEN = 4096
_ROWS_TRIED, _SUBFOLDERS_TRIED = 64, 32
_USUAL_SUFFIXES = "jpg png jpeg webp tif JPG JPEG wav flac mp3".split()
_DRIVE = re.compile(r"[A-Za-z]:/|//")
_NUMBERED = re.compile(r"#\d+$")  # as in Flickr8k's 1.jpg#0


def names_media(cell: str) -> bool:
    return suffix(_NUMBERED.sub("", cell)) in MEDIA_SUFFIXES


def is_id_in(folder: str, cell: str) -> bool:
    """Whether it names a file there, without the extension."""
    return bool(re.fullmatch(r"[\w./-]{1,200}", cell)) and any(
        fs.stat(fs.join(folder, f"{cell}.{kind}")) for kind in _USUAL_SUFFIXES
    )


class _Folder:
    """Where paths start, once they have lost their first `dropped` folders."""

    def __init__(self, path: str, dropped: int) -> None:
        self.path, self.dropped = path, dropped
        self._listing = functools.lru_cache(64)(_by_loose_name)

    def resolve(self, path: str) -> str:
        """Only unusual paths cost a look at the disk."""
        if self.dropped or _DRIVE.match(path):
            path = path.lstrip("/").split("/", self.dropped)[-1]
        if fs.is_remote(path):
            return path
        path = posixpath.normpath(path)
        if (path.isascii() and suffix(path) in MEDIA_SUFFIXES) or self.has(path):
            return path
        bare = _NUMBERED.sub("", path)
        for spelling in dict.fromkeys([bare, *(unicodedata.normalize(form, bare) for form in ("NFD", "NFC"))]):
            folder, name = posixpath.split(spelling)
            if suffix(name) in MEDIA_SUFFIXES and self.has(spelling):
                return spelling
            if entry := self._listing(fs.join(self.path, folder)).get(unicodedata.normalize("NFC", name)):
                return posixpath.join(folder, entry)
        return bare

    def has(self, path: str) -> bool:
        stat = len(path) < 4096 and fs.stat(fs.join(self.path, path))
        return bool(stat and not stat.is_folder)


def _by_loose_name(folder: str) -> dict[str, str | None]:
    """Media files by their composed names, with and without the extension. Two of one name are none."""
    names: dict[str, str | None] = {}
    for name in fs.children(folder):
        if suffix(name) in MEDIA_SUFFIXES:
            for loose in (composed := unicodedata.normalize("NFC", name)), posixpath.splitext(composed)[0]:
                names[loose] = None if loose in names else name
    return names


def locate_files(scan: Scan, samples: Iterable[Sample], more_folders: Sequence[str] = ()) -> Iterator[Sample]:
    """Find the folder that the samples' paths start from, and tidy the paths so that equal files get equal names."""
    samples = iter(samples)
    first = list(itertools.islice(samples, ROWS_SEEN))
    paths = [sample.media for sample in first if isinstance(sample.media, str)]
    folder = _Folder(*find_base(scan.path, paths, scan.options.media_root, more_folders))
    scan.base, scan.resolve = folder.path, functools.cache(folder.resolve)
    if paths:
        scan.used.add("media_root")
        scan.understood += f", with paths from {folder.path}" * (folder.path != posixpath.dirname(scan.path))
        scan.understood += f", less their first {folder.dropped} folder(s)" * bool(folder.dropped)
    names, beginnings, numbers = array("q"), array("q"), dict[str, int]()
    for sample in itertools.chain(first, samples):
        if isinstance(path := sample.media, str):
            sample.media = sample.media_name = folder.resolve(path)
            if folder.dropped and not scan.options.is_format_1:
                beginning = "/".join(path.lstrip("/").split("/", folder.dropped)[:-1])
                names.append(hash(sample.media))
                beginnings.append(numbers.setdefault(beginning, len(numbers)))
        yield sample
    if len(numbers) > 1:
        _refuse_merged(scan, np.unique(np.stack([names, beginnings], 1), axis=0), list(numbers))


def _refuse_merged(scan: Scan, pairs: np.ndarray, beginnings: list[str]) -> None:
    """`pairs` are sorted, each of a file's hash and the number of the folders that its path has lost."""
    if len(clashes := np.flatnonzero(pairs[1:, 0] == pairs[:-1, 0])):
        first, second = (beginnings[pairs[clashes[0] + at, 1]] for at in range(2))
        raise InputError(
            f"{scan.path}: its paths are not found, and without their first folders, files in {first} and {second} "
            f"become one file in {scan.base}. Give the folder that holds both with --media-root."
        )


def find_base(table: str, paths: list[str], root: str | None, more_folders: Sequence[str]) -> tuple[str, int]:
    """The folder that a table's first paths start from, and how many leading folders they lose."""
    here = posixpath.dirname(table)
    folders = [root] if root else list(dict.fromkeys([here, os.getcwd(), *more_folders, fs.join(here, "images")]))
    paths = list(dict.fromkeys(paths))
    paths = paths[:: len(paths) // _ROWS_TRIED + 1]
    if not paths:
        return folders[0], 0

    def holds(folder: str, dropped: int) -> bool:
        place = _Folder(folder, dropped)
        return any(place.has(place.resolve(path)) for path in paths)

    # A path from another machine, such as C:/data/images/1.jpg, loses its leading folders until the rest exists.
    foreign = [path for path in paths if _DRIVE.match(path) or path.startswith("/") or root]
    depth = max((path.lstrip("/").count("/") for path in foreign if not fs.is_remote(path)), default=0)
    for dropped, folder in itertools.product(range(min(depth, 32) + 1), folders):
        if holds(folder, dropped):
            return folder, dropped
    beside = [] if root else fs.children(here)
    nearby = [fs.join(here, name) for name in beside if not suffix(name)][:_SUBFOLDERS_TRIED]
    nearby = [folder for folder in [*nearby, *[posixpath.dirname(here)] * (not root)] if holds(folder, 0)]
    same_split = [
        candidate
        for candidate in nearby
        if split_of_media(posixpath.basename(candidate)) == split_of_part(posixpath.basename(table))
    ]
    if len(chosen := same_split if len(nearby) > 1 else nearby) == 1:
        return chosen[0], 0
    if nearby:
        raise InputError(f"{table}: its files could be in {' or '.join(nearby[:5])}. Choose with --media-root.")
    archives = [name for name in beside if name.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar"))]
    raise InputError(
        f"{table}: none of the files it names was found, for example {paths[0][:200]!r}. "
        f"Looked in {', '.join(folders)}. Give their folder with --media-root."
        + (f" If they are still in {archives[0]}, unpack it." if archives else "")
    )
