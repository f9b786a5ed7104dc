"""Naming the sets that are scored. Imports no torch."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dali_pipe.base.errors import InputError
from dali_pipe.sources.sets import DescribedSet, described, published_sets, read_suite, sets_of, with_names

MEAN = "mean"
_TAKEN = (MEAN, f"{MEAN}_se", "model", "step")  # by the other entries of `eval --json`


def given_sets(val_data: Sequence[str], val_split: float | None) -> list[str]:
    """With each suite's sets in its place. The share that --val-split holds out comes last."""
    sets = list(map(str, sets_of(val_data, with_published=True)))
    return [*sets, *[f"{'split' if val_data else 'val'}={val_split}"] * bool(val_split)]


def named_sets(given: Sequence[str]) -> dict[str, DescribedSet]:
    sets = {}
    for number, entry in enumerate(map(described, given), 1):
        if (name := entry.name or ("val" if len(given) == 1 else f"val{number}")) in sets:
            raise InputError(f"two sets are named {name}")
        sets[name] = entry
    return sets


def sets_to_score(data: Sequence[str], suite: str | None) -> dict[str, DescribedSet]:
    """Plain sources, as a shell makes of a pattern, are one set, with an empty name."""
    in_suite = (published_sets(suite, is_suite=True) or read_suite(suite)) if suite else []
    sets = sets_of([*data, *map(str, in_suite)], with_published=True)
    if not suite and all(entry == DescribedSet(entry.source) for entry in sets):
        return {"": DescribedSet("::".join(entry.source for entry in sets))}
    if not suite and len(sets) == 1 and not sets[0].name:
        return {"": sets[0]}
    named = named_sets(list(map(str, with_names(sets))))
    if taken := named.keys() & _TAKEN:
        raise InputError(f"no set may be named {min(taken)}, since the results have an entry of that name")
    return {name: replace(entry, name=None) for name, entry in named.items()}


def lasting_names(given: Sequence[str], keys: Sequence[str], earlier: Mapping[str, str]) -> list[str]:
    """Each set's name. One that the user has not named keeps the name that its data had `earlier` in the run."""
    sets = named_sets(given)
    names = {place: entry.name for place, entry in enumerate(sets.values()) if entry.name}
    for name, key in reversed(list(earlier.items())):
        unnamed = [place for place in range(len(given)) if place not in names and keys[place] == key]
        if unnamed and name not in names.values():
            names[unnamed[0]] = name
    spare = (name for number in itertools.count(2) if (name := f"val{number}") not in {*earlier, *sets})
    for place, name in enumerate(sets):
        if place not in names:
            names[place] = next(spare) if name in names.values() else name
    return [names[place] for place in range(len(given))]


def ranking_set(best_metric: str | None, given: Sequence[str], names: Sequence[str]) -> int | None:
    """The place of the set that chooses the best checkpoints, or None if their mean does.

    A set also answers to the name that a new run gives it.
    """
    if best_metric == MEAN:
        if MEAN in names:
            raise InputError(f"--best-metric {MEAN}: no set may have that name too")
        return None
    wanted = (best_metric or "").rpartition("/")[0] or names[0]
    for known in (list(names), list(named_sets(given))):
        if wanted in known:
            return known.index(wanted)
    raise InputError(f"--best-metric: there is no validation set named {wanted}. There are: {', '.join(names)}.")
