"""Naming validation sets. Imports no torch."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence

from dali_pipe.base.errors import InputError


def given_sets(val_data: Sequence[str], val_split: float | None) -> list[str]:
    """The share that --val-split holds out comes last, and is named like the others."""
    return [*val_data, *[f"{'split' if val_data else 'val'}={val_split}"] * bool(val_split)]


def named_sources(given: Sequence[str]) -> dict[str, str]:
    sources = {}
    for number, entry in enumerate(given, 1):
        named = None if os.path.exists(entry) else re.fullmatch(r"(\w[\w.-]*)=(.+)", entry)
        name = named[1] if named else "val" if len(given) == 1 else f"val{number}"
        if name in sources:
            raise InputError(f"--val-data: two sets are named {name}")
        sources[name] = named[2] if named else entry
    return sources


def lasting_names(given: Sequence[str], keys: Sequence[str], earlier: Mapping[str, str]) -> list[str]:
    """Each set's name. One that the user has not named keeps the name that its data had `earlier` in the run."""
    sources = named_sources(given)
    names = {place: name for place, (name, source) in enumerate(sources.items()) if source != given[place]}
    for name, key in reversed(list(earlier.items())):
        unnamed = [place for place in range(len(given)) if place not in names and keys[place] == key]
        if unnamed and name not in names.values():
            names[unnamed[0]] = name
    spare = (name for number in itertools.count(2) if (name := f"val{number}") not in {*earlier, *sources})
    for place, name in enumerate(sources):
        if place not in names:
            names[place] = next(spare) if name in names.values() else name
    return [names[place] for place in range(len(given))]


def ranking_set(best_metric: str | None, given: Sequence[str], names: Sequence[str]) -> int:
    """The place of the set that chooses the best checkpoints. It also answers to the name that a new run gives it."""
    wanted = (best_metric or "").rpartition("/")[0] or names[0]
    for known in (list(names), list(named_sources(given))):
        if wanted in known:
            return known.index(wanted)
    raise InputError(f"--best-metric: there is no validation set named {wanted}. There are: {', '.join(names)}.")
