"""Subsets of a data set. Nothing is copied: a subset is a list of sample numbers in the index cache."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import mix, permute
from dali_pipe.base.team import ALONE, Team
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.metadata import GROUP, whole_columns
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.conditions import matching
from dali_pipe.selection.key_file import read_keys
from dali_pipe.selection.key_matching import listed_samples
from dali_pipe.selection.splitting import MOST_HELD_OUT, split
from dali_pipe.selection.stored import AT_ONCE, StoredSelection, marked_numbers, selection_name
from dali_pipe.storage import checksums, fs

log = logging.getLogger("daliclip")
_READ_AT_EACH_START = 256 << 20  # bytes of a key file; a larger one goes by its size and times


@dataclass(frozen=True, kw_only=True)
class Selection:
    """They apply in this order."""

    where: str | None = None
    keys: str | None = None
    val_split: float | None = None
    held_out: bool = False  # which side of `val_split`
    max_samples: int | None = None
    is_format_1: bool = False  # see `dali_pipe.base.format_1`

    @property
    def chooses(self) -> bool:
        return bool(self.where or self.keys or self.val_split or self.max_samples)


def _own_selections(dataset: Dataset) -> dict[int, Selection]:
    """Those that the sets' descriptions ask for, by source."""
    selections = (Selection(where=of.where, keys=of.keys, max_samples=of.max_samples) for of in dataset.sets)
    return {number: selection for number, selection in enumerate(selections) if selection.chooses}


def is_selective(dataset: Dataset, selection: Selection) -> bool:
    return selection.chooses or bool(_own_selections(dataset))


def _with_version(selection: Selection) -> tuple[Selection, object]:
    if not selection.keys:
        return selection, None
    if not (stat := fs.stat(selection.keys)) or stat.is_folder:
        raise InputError(f"--keys {selection.keys}: no such file")
    is_small = stat.size <= _READ_AT_EACH_START
    return replace(selection, keys=None), checksums.of_file(selection.keys) if is_small else (selection.keys, stat)


def select(dataset: Dataset, selection: Selection, tokenizer: Tokenizer, team: Team = ALONE) -> Dataset:
    """Each set's own selection comes first. Rank 0 chooses for the whole team."""
    if not is_selective(dataset, selection):
        return dataset
    selection = replace(selection, keys=selection.keys and fs.absolute(selection.keys))
    name, notes = team.on_first(lambda: _stored(dataset, selection, tokenizer))
    for remark in notes["of_held_out" if selection.held_out and selection.val_split else "remarks"]:
        log.warning(remark)
    return StoredSelection(dataset, name).view(notes, team)


def _stored(dataset: Dataset, selection: Selection, tokenizer: Tokenizer) -> tuple[str, dict[str, Any]]:
    of_sets, whole = _own_selections(dataset), dataset.view(None)
    given = dataset.selection and dataset.selection.name, {at: _with_version(of) for at, of in of_sets.items()}

    def place(of: Selection) -> StoredSelection:
        return StoredSelection(dataset, selection_name(dataset, (given, _with_version(of))))

    if (notes := (stored := place(selection)).notes()) is not None:
        return stored.name, notes
    chosen, remarks = np.full(len(whole), not dataset.selection), list[str]()
    for start in range(0, len(dataset) if dataset.selection else 0, AT_ONCE):
        chosen[dataset.in_whole(start, start + AT_ONCE)] = True
    firsts = np.cumsum([0, *whole.source_sizes()])
    for number, of_set in of_sets.items():
        source, in_source = dataset.of_source(number), chosen[firsts[number] : firsts[number + 1]]
        remarks += _filter(source, of_set, tokenizer, in_source)
        _limit(source, of_set.max_samples, tokenizer, in_source)
    notes = {"remarks": remarks + _filter(whole, selection, tokenizer, chosen)}
    if selection.val_split:
        held_out, notes["of_held_out"] = _split(whole, selection, tokenizer, chosen)
        if selection.held_out:
            chosen[:], chosen[held_out] = False, True
        elif (twin := place(replace(selection, held_out=True, max_samples=None))).notes() is None:  # is asked for next
            twin.store([held_out], len(held_out), notes)
    _limit(whole, selection.max_samples, tokenizer, chosen)
    return stored.name, stored.store(marked_numbers(chosen), int(np.count_nonzero(chosen)), notes)


def _sources(dataset: Dataset) -> str:
    return " ".join(dict.fromkeys(dataset.sources[part.source] for part in dataset.parts))


def _filter(whole: Dataset, selection: Selection, tokenizer: Tokenizer, chosen: np.ndarray) -> list[str]:
    """Changes `chosen`, and returns remarks."""
    if selection.where:
        chosen &= matching(selection.where, whole.metadata_files(tokenizer), len(whole), selection.is_format_1)
        if not chosen.any():
            raise InputError(
                f"--where {selection.where!r}: none of the {len(whole):,} samples of {_sources(whole)} meets it"
            )
    if not selection.keys:
        return []
    keys = read_keys(selection.keys, whole.options.id_column, whole.options.encoding)
    listed, unmatched, example = listed_samples(keys, whole, tokenizer, selection.is_format_1)
    chosen &= listed
    if not chosen.any():
        example = whole.entry(0)[1].texts().key
        raise InputError(
            f"--keys {selection.keys}: selects no sample of {_sources(whole)}, whose keys are like {example!r}"
        )
    return [f"--keys: {unmatched:,} key(s) match no sample, such as {example!r}"] * bool(unmatched)


def _split(
    whole: Dataset, selection: Selection, tokenizer: Tokenizer, chosen: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Takes the share away from `chosen`. Returns the held-out samples, and remarks."""
    assert selection.val_split
    in_share, held_out, least_share = split(whole, tokenizer, chosen, selection.val_split, selection.is_format_1)
    chosen ^= in_share
    if not len(held_out) or not chosen.any():
        hint = " If its groups are queries that share documents, give --relevance-column." * bool(
            whole.options.group_column and "queries" not in whole.roles
        )
        raise InputError(f"--val-split {selection.val_split:g}: leaves one side of {_sources(whole)} empty.{hint}")
    remark = (
        f"--val-split {selection.val_split:g}: at most {MOST_HELD_OUT:,} samples are held out, so the share's "
        f"other {np.count_nonzero(in_share) - len(held_out):,} go unused. {least_share or 0:.2g} would be enough."
    )
    return held_out, [remark] * (least_share is not None)


def _limit(whole: Dataset, count: int | None, tokenizer: Tokenizer, chosen: np.ndarray) -> None:
    if not count or count >= (present := int(np.count_nonzero(chosen))):
        return
    if "queries" in whole.roles:  # whole queries
        queries = mix(whole_columns(whole.metadata_files(tokenizer), [GROUP])[0][chosen])
        chosen[np.flatnonzero(chosen)] = (queries < np.partition(queries, count)[count]) | (queries == queries.min())
        return
    stays, done = np.zeros(present, bool), 0
    for start in range(0, count, AT_ONCE):  # spread, since data is often sorted by class
        places = np.arange(start, min(count, start + AT_ONCE))
        stays[permute(places, present, np.zeros(len(places), np.uint64))] = True
    for numbers in marked_numbers(chosen):
        chosen[numbers] = stays[done : (done := done + len(numbers))]
