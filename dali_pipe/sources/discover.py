"""From what the user typed (a file, folder, glob or brace pattern) to the parts that get indexed one by one."""

import functools
import glob
import posixpath
import re
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.sources.braces import expand_braces
from dali_pipe.sources.folder import folder_stamp
from dali_pipe.sources.folder_layout import PART_SUFFIXES, choose_parts, passed_over, shards_among
from dali_pipe.sources.record import MEDIA_SUFFIXES, suffix
from dali_pipe.sources.shard_notes import ShardNotes
from dali_pipe.sources.splits import NONE, how_to_choose, split_of_part, wanted_splits
from dali_pipe.storage import fs


class SourceFile(NamedTuple):
    path: str
    size: int
    stamp: str
    split: str | None
    changed: int = 0  # see `fs.Stat`
    notes: str = ""  # stands for the files nearby that say how to read it
    named_split: str = ""  # see `Scan`


class Listing(NamedTuple):
    parts: list[SourceFile]
    problems: list[str]  # a line for each part that is missing or empty
    splits: set[str]  # that the parts' names show, if none was chosen
    unused: list[str]  # files in the source's folders
    every_part: list[SourceFile] = []  # if `parts` were chosen by their names: all, to be chosen from sample by sample


def paths_of(source: str, seen: dict[str, fs.Stat] | None = None) -> tuple[list[str], list[str], list[str]]:
    """What its patterns stand for, complaints about them, and the matches that are no shards."""
    paths, problems, unused = [], [], []
    for pattern in [source] if "{" not in source or fs.stat(source) else expand_braces(source):
        if not glob.has_magic(pattern) or fs.stat(pattern):
            paths.append(pattern)
        elif matches := fs.match(pattern, seen):
            paths += (shards := shards_among(matches) or matches)
            unused += sorted({*matches} - {*shards})
        else:
            problems.append(f"{pattern}: nothing matches")
    return paths, problems, unused


def discover(source: str) -> Listing:
    source, split = cut_split(source)
    (paths, problems, unused), parts = paths_of(source, seen := dict[str, fs.Stat]()), []
    for path, stat in zip(paths, fs.stat_all(paths, seen), strict=True):
        if stat is None:
            problems.append(f"{path}: no such file or folder")
        elif stat.is_folder:
            parts += _parts_of_folder(path, split, unused)
        elif suffix(path) in MEDIA_SUFFIXES:
            raise InputError(f"{path}: is one media file. Give its folder, or a table that lists the files.")
        else:
            parts.append(SourceFile(path, stat.size, stat.stamp, split, stat.changed))
    parts, splits, every_part = _of_split(source, parts, split)
    for part in parts:
        if not part.size:
            stat = fs.stat(part.path)
            problems.append(f"{part.path}: is {fs.NOT_REGULAR if stat and stat.is_special else 'empty'}")
    parts, every_part = (_with_notes([part for part in listed if part.size]) for listed in (parts, every_part))
    return Listing(parts, problems, splits, unused, every_part)


def cut_split(source: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.+)#([\w,.+ -]+)", source, re.DOTALL)
    if match and not fs.stat(source) and suffix(source) not in PART_SUFFIXES:
        return fs.absolute(match[1]), match[2]
    return fs.absolute(source), None


def _of_split(
    source: str, parts: list[SourceFile], split: str | None
) -> tuple[list[SourceFile], set[str], list[SourceFile]]:
    """Where the parts' names tell, whole parts are chosen. Otherwise each is indexed for its samples of that split."""
    root = posixpath.dirname(posixpath.commonprefix([f"{source}/", *(part.path for part in parts)]))
    named = {part: split_of_part(part.path[len(root) :]) or NONE for part in parts}
    present, wanted = set(named.values()), wanted_splits(split)
    if wanted and (len(present) > 1 or (wanted == present and parts[0].path != source)):
        every_part = [part._replace(named_split=named[part]) for part in parts]
        if wanted - present:
            raise InputError(how_to_choose(source, present))
        return [part._replace(split=None) for part in parts if named[part] in wanted], set(), every_part
    return parts, set() if split else present, []


def _with_notes(parts: list[SourceFile]) -> list[SourceFile]:
    @functools.cache
    def notes(folder: str) -> str:
        try:
            shard_notes = ShardNotes.of(folder, None)
        except InputError:  # the scan knows --encoding
            shard_notes = ShardNotes.of(folder, "latin-1")
        return digest(shard_notes) if shard_notes.say_something else ""

    return [
        part._replace(notes=notes(posixpath.dirname(part.path))) if suffix(part.path) == "tar" else part
        for part in parts
    ]


def _parts_of_folder(folder: str, split: str | None, unused: list[str]) -> list[SourceFile]:
    names = fs.walk(folder, seen := dict[str, fs.Stat]())
    chosen = choose_parts(folder, names, split)
    unused += passed_over(names, chosen)
    if not chosen:
        stamp, changed = folder_stamp(folder, names)
        return [SourceFile(folder, 100 * len(names), stamp, split, changed)]
    paths = [fs.join(folder, name) for name in chosen]
    stats = zip(paths, (stat or fs.Stat(False, 0, "") for stat in fs.stat_all(paths, seen)), strict=True)
    return [SourceFile(path, stat.size, stat.stamp, split, stat.changed) for path, stat in stats]
