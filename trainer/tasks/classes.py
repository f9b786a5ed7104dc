"""A probe's class list, and targets from samples' labels."""

import os
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources import text
from dali_pipe.storage.transfer import local_copy


def read_classes(path: str, encoding: str | None) -> list[str]:
    return list(read_names(path, "--classes", encoding))


def read_names(path: str, flag: str, encoding: str | None) -> dict[str, str]:
    """A JSON list, one name a line, or a JSON object, whose values may be other words for its keys."""
    try:
        data = _read(local_copy(str(path)))  # --encoding may have been given for the data alone
        content = text.decode(data, None if data.decode(errors="ignore").encode() == data else encoding)
        content = content.strip("\ufeff\x1a \t\r\n")
        is_json = str(path).lower().endswith(".json") or bool(re.match(r"\[|\{(?!\})", content))
        parsed = text.parse_json(content) if is_json else content.splitlines()
        items = list(parsed)
    except UnicodeError as error:
        raise InputError(f"{flag} {path}: {text.NOT_UNICODE}.") from error
    except (OSError, LookupError, ValueError, TypeError) as error:
        raise InputError(f"{flag} {path}: cannot be read as JSON or text: {error}") from error
    if any(isinstance(item, list | dict) for item in items):
        raise InputError(f"{flag} {path}: holds nested lists or objects, where each class should be one name")
    names = [name for item in items if (name := str(item).strip())]
    if not names:
        raise InputError(f"{flag} {path}: names no class" if flag == "--classes" else f"{flag} {path}: is empty")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{flag} {path}: names {repeated[0]!r} twice")
    words = (
        {key.strip(): value.strip() for key, value in parsed.items() if isinstance(value, str)}
        if isinstance(parsed, dict)
        else {}
    )
    return {name: words.get(name) or name for name in names}


def _read(path: str) -> bytes:
    """A pipe that has a writer, as in --classes <(ls train), is read. One that has none is not waited for."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        data = file.read(text.MAX_TEXT + 1)
    if len(data) > text.MAX_TEXT:
        raise ValueError(f"it is larger than {text.MAX_TEXT >> 20} MiB")
    return data


def multi_hot(labels: Sequence[Sequence[str]], columns: dict[str, int]) -> np.ndarray:
    """Labels outside the class list are ignored."""
    targets = np.zeros((len(labels), len(columns)), np.float32)
    for row, names in zip(targets, labels, strict=True):
        row[[columns[name] for name in names if name in columns]] = 1
    return targets
