"""A probe's class list, and targets from samples' labels."""

from collections.abc import Collection, Sequence

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.class_lists import read_class_list


def read_classes(path: str, encoding: str | None, labels: Collection[str] = ()) -> list[str]:
    """A probe's outputs are known as `labels` call them."""
    listed = read_class_list(str(path), encoding)
    if repeated := [entry.name for entry in listed if not entry.ids and entry.label != entry.name]:
        raise InputError(f"--classes {path}: names {repeated[0]!r} twice")
    known = set(labels)
    return [next((of for of in (entry.label, *entry.ids) if of in known), entry.label) for entry in listed]


def multi_hot(labels: Sequence[Sequence[str]], columns: dict[str, int]) -> np.ndarray:
    """Labels outside the class list are ignored."""
    targets = np.zeros((len(labels), len(columns)), np.float32)
    for row, names in zip(targets, labels, strict=True):
        row[[columns[name] for name in names if name in columns]] = 1
    return targets
