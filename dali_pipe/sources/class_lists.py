"""Files of class names and of prompts, in the forms in which they are published."""

import csv
import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from dali_pipe.base.errors import InputError
from dali_pipe.sources import text
from dali_pipe.sources.class_names import SYNSET, distinct_labels, imagenet
from dali_pipe.sources.columns import plain
from dali_pipe.sources.record import suffix
from dali_pipe.storage.cache import local_copy

IMAGENET = "imagenet"
_ID_THEN_NAME = re.compile(rf"(\d{{1,9}}|{SYNSET.pattern})(?: *[,;:\t] *| +)(\S.*)")
_NAME_THEN_NUMBER = re.compile(r"(.*[^\s,;])[,;\s]+(\d{1,9})")
_NAME_COLUMNS = (
    r"(display|common).*names?",
    r".*names?",
    r"(class|label|category)(text|str)?",
    r"description|text|words?|title",
)


class Listed(NamedTuple):
    """One class of a list."""

    label: str  # what the file calls it first
    name: str
    ids: tuple[str, ...] = ()  # what else the data may call it


def read_class_list(given: str | Sequence[str], encoding: str | None = None) -> list[Listed]:
    """`given` is a file, `IMAGENET`, or the names themselves."""
    if not isinstance(given, str):
        return _named(given)
    if given == IMAGENET:
        return [Listed(synset, name, (str(at), synset)) for at, (synset, name) in enumerate(imagenet().items())]
    content = _content(given, "--classes", encoding)
    try:
        classes = _from_lines(content, suffix(given)) if isinstance(content, list) and _are_texts(content) else None
        classes = _from_json(content) if classes is None else classes
    except (ValueError, csv.Error) as error:
        raise InputError(f"--classes {given}: {error}") from error
    if not classes:
        raise InputError(f"--classes {given}: names no class")
    return classes


def read_templates(given: str | Sequence[str], encoding: str | None = None) -> tuple[str, ...]:
    """`given` is a file, or the prompts themselves."""
    is_file = isinstance(given, str) and not re.search(r"\{c?\}", given)
    if not _are_texts(lines := _content(str(given), "--templates", encoding) if is_file else given):
        raise InputError(f"--templates {given}: expected a prompt a line, or a JSON list of prompts")
    templates = tuple(
        line.strip().replace("{c}", "{}") for line in ([lines] if isinstance(lines, str) else lines) if line.strip()
    )
    if is_file and not templates:
        raise InputError(f"--templates {given}: is empty")
    if lacking := [template for template in templates if "{}" not in template]:
        where = f"--templates {given}:" if is_file else "--template"
        raise InputError(f"{where} {lacking[0][:80]!r} has no {{}} for the class name")
    return templates


def _are_texts(items: Any) -> bool:
    return isinstance(items, str | list | tuple) and all(isinstance(item, str) for item in items)


def _content(path: str, flag: str, encoding: str | None) -> Any:
    """What the JSON holds, or else the lines."""
    try:
        local = local_copy(path)
        data = _read(local) if os.path.isfile(local) else _read_once(local)
        # --encoding may have been given for the data alone.
        content = text.decode(data, None if data.decode(errors="ignore").encode() == data else encoding)
        content = content.strip("\ufeff\x1a \t\r\n")
        if suffix(path) in ("yaml", "yml"):
            return yaml.load(content, yaml.BaseLoader)
        is_json = suffix(path) == "json" or re.match(r"\[|\{(?!c?\})", content)
        return text.parse_json(content) if is_json else [line.strip() for line in content.splitlines() if line.strip()]
    except UnicodeError as error:
        raise InputError(f"{flag} {path}: {text.NOT_UNICODE}.") from error
    except (OSError, LookupError, ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{flag} {path}: cannot be read as JSON or text: {error}") from error


def _read(path: str) -> bytes:
    """A pipe that has a writer, as in --classes <(ls train), is read. One that has none is not waited for."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        data = file.read(text.MAX_TEXT + 1)
    if len(data) > text.MAX_TEXT:
        raise ValueError(f"it is larger than {text.MAX_TEXT >> 20} MiB")
    return data


def _read_once(path: str) -> bytes:
    return _read_pipe(path, os.stat(path).st_ino)


@functools.cache
def _read_pipe(path: str, inode: int) -> bytes:
    return _read(path)


def _named(names: Sequence[str]) -> list[Listed]:
    names = [name.strip() for name in names if name.strip()]
    return list(map(Listed, distinct_labels(names), names))


def _is_numbering(ids: Sequence[str], names: Sequence[str]) -> bool:
    """Unlike the numbers in '1 euro', '2 euro' or '2012 Tesla', these tell nothing that the names do not."""
    if all(map(SYNSET.fullmatch, ids)):
        return True
    numbers = {int(number) for number in ids if number.isdecimal()}
    return 1 < len(ids) == len(numbers) and min(numbers) <= 1 and len(set(names)) > 0.8 * len(names)


def _numbered(line: str, key: str, name: str) -> Listed:
    ids = [key]
    if SYNSET.fullmatch(key):  # all its synonyms may follow, or first a number
        number, name = re.fullmatch(r"(?:(\d+) )?([^,]*).*", name).groups()  # type: ignore[union-attr]
        ids = [number, key] if number else ids
    return Listed(line, name.strip("'\",; \t").removeprefix("- "), tuple(ids))


def _from_lines(lines: list[str], kind: str) -> list[Listed]:
    if kind in ("json", "yaml", "yml"):
        return _named(lines)
    for pattern, order in ((_ID_THEN_NAME, (1, 2)), (_NAME_THEN_NUMBER, (2, 1))):
        pairs = [(match[order[0]], match[order[1]]) for line in lines if (match := pattern.fullmatch(line))]
        if pairs and len(pairs) == len(lines) and _is_numbering(*zip(*pairs, strict=True)):
            return [_numbered(line, *pair) for line, pair in zip(lines, pairs, strict=True)]
    separator = max(",\t;", key=lines[0].count) if lines else ","
    header, *rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) or [[]]
    is_table = kind in ("csv", "tsv") or (len(header) > 1 and all(len(row) == len(header) for row in rows))
    if is_table and _name_column(header, rows) is not None:
        return _from_table(header, rows)
    if kind in ("csv", "tsv") and len(header) > 1 and all(len(row) == len(header) for row in rows):
        raise ValueError(f"has the columns {', '.join(map(repr, header[:9]))}. Call the one with the names 'name'.")
    return _named([row[0] for row in (header, *rows)] if is_table and {*map(len, (header, *rows))} == {1} else lines)


def _name_column(header: Sequence[str], rows: Sequence[Sequence[str]]) -> int | None:
    worded = [at for at in range(len(header)) if not all("".join(row[at : at + 1]).isdecimal() for row in rows)]
    named = (at for pattern in _NAME_COLUMNS for at in worded if re.fullmatch(pattern, plain(header[at])))
    return next(named, None)


def _from_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Listed]:
    rows = [[cell.strip() for cell in row] for row in rows if any(row)]
    if (at := _name_column(header, rows)) is None or any(len(row) != len(header) or not row[at] for row in rows):
        raise ValueError("expected a name in every row, in a column such as 'name' or 'label'")
    others = [other for other in range(len(header)) if other != at]
    others.sort(key=lambda other: not header[other] or header[other].startswith("Unnamed"))  # pandas' own row numbers
    unique = [column for other in others if len({*(column := [row[other] for row in rows])}) == len(rows)]
    # A second column of numbers is a count, or another numbering.
    numbers = [column for column in unique if all(map(str.isdecimal, column))]
    unique = [column for column in unique if not any(column is other for other in numbers[1:])]
    named = _named([row[at] for row in rows])
    return [listed._replace(ids=tuple(column[row] for column in unique)) for row, listed in enumerate(named)]


def _from_json(content: Any) -> list[Listed]:
    if isinstance(content, dict):
        usual = [content.get(key) for key in ("id2label", "categories", "names", "classes", "label2id")]
        if inner := [of for of in (*usual, *[*content.values()] * (len(content) == 1)) if isinstance(of, list | dict)]:
            return _from_json(inner[0])
        are_ids = all(str(value).isdecimal() for value in content.values()) and not all(map(str.isdecimal, content))
        return [_entry(key, int(value) if are_ids else value) for key, value in content.items()]
    if not isinstance(content, list):
        raise ValueError("expected a JSON list or object")
    if content and all(isinstance(item, dict) for item in content):
        return _from_table(list(content[0]), [[str(item.get(name, "")) for name in content[0]] for item in content])
    if any(isinstance(item, list | dict) for item in content):
        raise ValueError("holds nested lists or objects, where each class should be one name")
    return _named(list(map(str, content)))


def _entry(key: str, value: Any) -> Listed:
    key = key.strip()
    if type(value) is int:
        return Listed(key, key, (str(value),))
    if isinstance(value, list) and value and _are_texts(value):  # ImageNet's index: a synset, then a name
        synsets = tuple(filter(SYNSET.fullmatch, value))
        return Listed(key, next((name for name in value if name not in synsets), value[0]), (key, *synsets))
    if isinstance(value, list | dict):
        raise ValueError(f"holds nested lists or objects under {key[:40]!r}, where a name or a number should be")
    return Listed(key, isinstance(value, str) and value.strip() or key, (key,))
