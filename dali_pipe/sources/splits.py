"""Telling a sample's split from the names of its files and folders, or from its fields."""

import functools
import posixpath
import re
from collections.abc import Collection, Mapping
from typing import Any

ALL, NONE = "all", "unsplit"
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test", "evaluation": "eval"}
HELD_OUT = frozenset(["val", "dev", "test", "eval", "holdout"])
_WORD = "|".join([*_SYNONYMS, *HELD_OUT, "train", "restval"])
_ANY_WORD = re.compile(_WORD)
_FILLER = r"(?:images?|imgs?|data|set|split|seg|shards?|audio|\d+)"
# Folders and pictures must say nothing else: test_tube is a class, and train_station.jpg a photo.
_BARE = re.compile(rf"(?:{_FILLER}[-_. ]*)*({_WORD})(?:[-_. ]*{_FILLER})*|.*_({_WORD})20\d\d_\d+")
_WITHIN = re.compile(rf"(?<![a-z])({_WORD})(?![a-z])|^([a-z_]+)-\d{{5}}-of-\d{{5}}")
_FIELDS = ("split", "subset", "partition", "set", "phase", "data_split", "dataset_split", "split_name", "usage")
_LONGEST = 64


def canonical(name: str) -> str:
    name = name.strip().lower()
    return _SYNONYMS.get(name, name)


def _bare(name: str) -> str | None:
    match = len(name) <= _LONGEST and _ANY_WORD.search(name := name.lower()) and _BARE.fullmatch(name)
    return canonical(match[1] or match[2]) if match else None


def split_of_media(path: str) -> str | None:
    """`path` starts at the source."""
    if not _ANY_WORD.search(path.lower()):
        return None
    return next(filter(None, map(_bare, posixpath.splitext(path)[0].split("/"))), None)


def split_of_part(path: str) -> str | None:
    """Of a shard or a table."""
    folder, name = posixpath.split(path)
    names = [word or other for word, other in _WITHIN.findall(name.lower())]
    return canonical(names[-1]) if names else next(filter(None, map(_bare, reversed(folder.split("/")))), None)


@functools.lru_cache(256)
def _split_fields(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower() in _FIELDS]


def split_of_fields(fields: Mapping[str, Any]) -> str | None:
    for name in _split_fields(tuple(fields)):
        if fields[name] not in (None, ""):
            value = str(fields[name])[:_LONGEST]
            if split := _bare(value.strip()) or (name.lower() == "split" and canonical(value)):
                return split
    return None


def wanted_splits(text: str | None) -> set[str] | None:
    """None stands for all."""
    return None if text in (None, ALL) else {_bare(name) or canonical(name) for name in str(text).split(",")}


def is_mixed(splits: Collection[str]) -> bool:
    return len(splits) > 1 and not HELD_OUT.isdisjoint(splits)


def how_to_choose(source: str, splits: Collection[str]) -> str:
    first = "train" if "train" in splits else min(splits)
    return (
        f"{source}: holds the splits {', '.join(sorted(splits)[:20])}. Choose by ending the source in '#{first}'; "
        f"commas join several, and '#{ALL}' takes them all."
    )
