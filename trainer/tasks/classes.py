"""A probe's class list, and targets from samples' labels."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dali_pipe.errors import InputError
from dali_pipe.sources import text


def read_classes(path: str) -> list[str]:
    """A JSON list, a JSON object whose keys count in their order, or one name a line."""
    try:
        content = text.decode(Path(path).read_bytes()).strip()
        is_json = str(path).lower().endswith(".json") or content.startswith(("[", "{"))
        names = list(json.loads(content)) if is_json else content.splitlines()
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"--classes {path}: cannot be read as JSON or text: {error}") from error
    names = [name for item in names if (name := str(item).strip())]
    if len(set(names)) < len(names):
        raise InputError(f"--classes {path}: names {next(name for name in names if names.count(name) > 1)!r} twice")
    return names


def multi_hot(labels: Sequence[Sequence[str]], columns: dict[str, int]) -> np.ndarray:
    """Labels outside the class list are ignored."""
    targets = np.zeros((len(labels), len(columns)), np.float32)
    for row, names in zip(targets, labels, strict=True):
        row[[columns[name] for name in names if name in columns]] = 1
    return targets
