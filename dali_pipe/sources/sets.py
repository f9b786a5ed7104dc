"""A set's description, which may stand wherever a source may, and suites of sets. Settings hold one as JSON text."""

import dataclasses
import difflib
import json
import math
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources.class_lists import IMAGENET
from dali_pipe.sources.discover import cut_split, paths_of
from dali_pipe.sources.record import SourceOptions, suffix
from dali_pipe.sources.shard_notes import NOTES
from dali_pipe.storage import credentials, fs

Sources = str | os.PathLike | Sequence[str | os.PathLike]
_DESCRIBES = re.compile(r"""\s*\{(.*[\s,])?["']?source["']?\s*:""", re.DOTALL)
_NAMED = re.compile(r"(\w[\w.-]*)=(.+)", re.DOTALL)
_OPTIONS = [field.name for field in dataclasses.fields(SourceOptions) if field.type is not bool]
_PLACES = ("source", "media_root", "classes", "templates", "keys", "queries", "judgements")
_LISTS = ("sets", "data", "datasets", "val_data", "suite")
_MAX_SUITE_BYTES = 4 << 20


@dataclass(frozen=True)
class DescribedSet:
    """What is None is left to the command's flags."""

    source: str  # several are joined by '::'
    name: str | None = None
    weight: float | None = None  # its share of the draws in training, and of the mean in a suite
    media_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    separator: str | None = None
    encoding: str | None = None
    media_root: str | None = None
    caption_template: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    relevance_column: str | None = None
    title_column: str | None = None
    query_media_column: str | None = None
    negative_caption_column: str | None = None
    negative_media_column: str | None = None
    queries: str | None = None  # with `judgements`, the source is a corpus
    judgements: str | None = None
    classes: str | tuple[str, ...] | None = None  # a file, or the names
    templates: str | tuple[str, ...] | None = None  # a file, or the prompts
    where: str | None = None
    keys: str | None = None
    max_samples: int | None = None

    def __str__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if (
            given.keys() == {"name", "source"}
            and _NAMED.fullmatch(named := f"{self.name}={self.source}")
            and not _exists(named)
        ):
            return named
        # Escaped, so that whatever looks for URLs in a setting takes none of this text for one.
        return json.dumps(given, ensure_ascii=False).replace("://", r":\/\/") if len(given) > 1 else self.source

    @property
    def places(self) -> dict[str, str]:
        places = {name: getattr(self, name) for name in _PLACES}
        words = {"classes": self.classes == IMAGENET, "templates": re.search(r"\{c?\}", str(self.templates))}
        return {name: place for name, place in places.items() if isinstance(place, str) and not words.get(name)}

    def with_places(self, change: Callable[[str], str]) -> "DescribedSet":
        changed: dict[str, Any] = {name: "::".join(map(change, text.split("::"))) for name, text in self.places.items()}
        return replace(self, **changed)

    def options(self, otherwise: SourceOptions) -> SourceOptions:
        otherwise = replace(otherwise, caption_column="none", relevance_column="none") if self.queries else otherwise
        return replace(otherwise, **{name: value for name in _OPTIONS if (value := getattr(self, name, None))})


def _value(name: str, value: Any, where: str) -> Any:
    if name in ("weight", "max_samples"):
        try:
            if 0 < (number := float(value)) < math.inf and (name == "weight" or number.is_integer()):
                return number if name == "weight" else int(number)
        except (TypeError, ValueError):
            pass
        raise InputError(f"{where}: {name} must be a number above 0, not {str(value)[:40]!r}")
    is_list = isinstance(value, list | tuple) and name.endswith(("source", "classes", "templates", "_column"))
    if not value or not all(isinstance(item, str | os.PathLike) for item in (value if is_list else [value])):
        raise InputError(f"{where}: {name} must be text. Put quotes around text with braces or colons.")
    items = tuple(map(os.fspath, value if is_list else [value]))
    return items if is_list and name in ("classes", "templates") else ("::" if name == "source" else ",").join(items)


def from_mapping(given: Mapping[Any, Any], where: str) -> DescribedSet:
    known = [field.name for field in dataclasses.fields(DescribedSet)]
    values = {
        str(name).replace("-", "_"): value for name, value in given.items() if value not in (None, "", "null", "~")
    }
    for name in values.keys() - {*known}:
        close = difflib.get_close_matches(name[:40], known, 1)
        hint = f"Did you mean {close[0]}?" if close else f"There are: {', '.join(known)}."
        raise InputError(f"{where}: a set has no {name[:40]!r}. {hint}")
    if "source" not in values:
        raise InputError(f"{where}: a set needs a source")
    described = DescribedSet(**{name: _value(name, value, where) for name, value in values.items()})
    if described.name and not re.fullmatch(r"[^/\\\0\n]{1,100}", described.name):
        raise InputError(f"{where}: the name {described.name[:40]!r} must be short, and have no slash")
    if bool(described.queries) != bool(described.judgements):
        raise InputError(f"{where}: give both queries and judgements, or neither")
    credentials.remember(described.places.values(), where)
    return described.with_places(credentials.without_secrets)


def _load(content: str | bytes, where: str) -> Any:
    try:
        return yaml.load(content, yaml.BaseLoader)  # all scalars stay text, so 007 and no can be names
    except (yaml.YAMLError, RecursionError) as error:
        reason = credentials.redacted(" ".join(str(error).split()))
        raise InputError(f"{where}: is not valid YAML in UTF-8: {reason[:300]}") from error


def described(entry: str) -> DescribedSet:
    """`entry` is a source, NAME=SOURCE, or a description as YAML or JSON."""
    if _DESCRIBES.match(entry):
        return from_mapping(_load(entry, "a set's description"), "a set's description")
    if (named := _NAMED.fullmatch(entry)) and not _exists(entry):
        return replace(described(named[2]), name=named[1])
    return DescribedSet(entry)


def _exists(source: str) -> bool:
    """Hive's folders are named like lang=en."""
    folders = paths_of(re.split(r"[/#]", source)[0])[0] if "://" not in source and not is_description(source) else []
    return any(map(os.path.exists, folders))


def is_description(entry: str) -> bool:
    return bool(_DESCRIBES.match(named[2] if (named := _NAMED.fullmatch(entry)) else entry))


def from_anywhere(entry: str) -> str:
    """With absolute paths, so that it holds in another working directory."""
    return str(described(entry).with_places(fs.absolute))


def read_suite(path: str) -> list[DescribedSet]:
    """A YAML list of sets, or a mapping from their names. Paths start at the file, if there is anything there."""
    path = fs.absolute(path)
    try:
        content = _load(fs.retry_or_refuse(path, lambda: fs.read_whole(path, _MAX_SUITE_BYTES)), path)
    except Unusable as reason:
        raise InputError(f"{path}: is {reason}") from reason
    if isinstance(content, dict) and len(content) == 1 and next(iter(content)) in _LISTS:
        (content,) = content.values()
    if isinstance(content, dict) and "source" not in content:
        content = [{"name": name} | (of if isinstance(of, dict) else {"source": of}) for name, of in content.items()]
    entries = [content] if isinstance(content, dict) else content
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, str | dict) for entry in entries):
        raise InputError(f"{path}: expected a list of sets, each a source or a mapping like {{name: a, source: a.csv}}")

    def located(place: str) -> str:
        if fs.is_remote(place) or place.startswith(("/", "~")):
            return place
        beside = fs.join(posixpath.dirname(path), place)
        return beside if any(fs.stat_all(paths_of(cut_split(beside)[0])[0][:8])) else place

    mappings = [vars(described(entry)) if isinstance(entry, str) else entry for entry in entries]
    sets = [from_mapping(entry, f"{path}, set {at}") for at, entry in enumerate(mappings, 1)]
    return [entry.with_places(located) for entry in with_names(sets)]


def with_names(sets: Sequence[DescribedSet]) -> list[DescribedSet]:
    """A set without a name gets as much of its path's end as tells it from the others."""
    paths = [re.findall(r"[\w.-]+", entry.source.split("::")[0]) or ["set"] for entry in sets]
    for count in range(1, 5):
        names = [entry.name or "-".join(path[-count:])[-100:] for entry, path in zip(sets, paths, strict=True)]
        if len({*names}) == len(names):
            break
    return [replace(entry, name=name) for entry, name in zip(sets, names, strict=True)]


def published_sets(folder: str, is_suite: bool = False) -> list[DescribedSet]:
    """CLIP_benchmark's sets in a folder, each with its test shards, and the other folders beside them."""
    if not ((stat := fs.stat(folder := fs.absolute(folder))) and stat.is_folder):
        return []
    names = {*fs.walk(folder)}
    roots = {match[1] for name in names if (match := re.fullmatch(r"(.+/|)test/[^/]+\.tar", name))}
    roots = {root for root in roots if any(root + mark in names for mark in (*NOTES, "test/nshards.txt"))}
    sources = {root[:-1]: f"{root}test" for root in roots}
    if (roots or is_suite) and "" not in roots:
        tops = {name.partition("/")[0] for name in names if "/" in name} - {root.partition("/")[0] for root in roots}
        sources |= {top: top for top in tops}
    return [DescribedSet(fs.join(folder, sources[root]), root.replace("/", "-") or None) for root in sorted(sources)]


def sets_of(sources: Sources, with_published: bool = False) -> list[DescribedSet]:
    """With each suite's sets in its place."""
    sets = []
    for text in [sources] if isinstance(sources, str | os.PathLike) else sources:
        entry = described(os.fspath(text))
        credentials.remember([entry.source], "the data")
        entry = replace(entry, source=credentials.without_secrets(entry.source))
        inner = read_suite(entry.source) if suffix(entry.source) in ("yaml", "yml") else [entry]
        for outer in inner:
            below = published_sets(outer.source) if with_published and "::" not in outer.source else []
            for one in below or [outer]:
                given = [{name: value for name, value in vars(of).items() if value} for of in (entry, outer, one)]
                given_name = outer.name if len(inner) > 1 else entry.name or outer.name
                name = one.name if len(below) > 1 else given_name or one.name
                sets.append(replace(DescribedSet(**given[0] | given[1] | given[2]), name=name))
    return sets


def single_sources(sources: Sources) -> list[DescribedSet]:
    """Several sources come as a list, or joined by '::' as open_clip takes them. All paths are absolute."""
    singles = []
    for entry in sets_of(sources):
        parts = entry.source.split("::")
        if piped := next((source for source in parts if source.startswith("pipe:")), None):
            url = fs.url_in_pipe(piped)
            raise InputError(
                f"{piped}: commands are not run, since shards are read by byte ranges. Give {url or 'its URL'}"
            )
        if len(parts) > 1 and entry.max_samples:
            raise InputError(f"{parts[0]}: max_samples is for a set of one source, pattern or folder")
        weight = entry.weight and entry.weight / len(parts)
        singles += [replace(entry, source=part, weight=weight).with_places(fs.absolute) for part in parts]
    return singles


def split_sources(sources: Sources) -> list[str]:
    return [single.source for single in single_sources(sources)]
