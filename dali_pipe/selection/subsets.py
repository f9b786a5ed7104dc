"""Subsets of a data set. Nothing is copied: a subset is a list of sample numbers in the index cache."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base.components import components
from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest, digest_of_array, mix, permute, uniform
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import marks_of_sizes, media_sizes, read_contents, size_marks
from dali_pipe.index.metadata import CONTENT, GROUP, IMAGE, KEY, read_columns, whole_columns
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.conditions import matching
from dali_pipe.selection.key_file import read_keys
from dali_pipe.selection.key_matching import listed_samples
from dali_pipe.storage import checksums, fs

log = logging.getLogger("daliclip")

VERSION = 2
_HELD_OUT = 105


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


def cached_view(
    dataset: Dataset, depends_on: object, choose: Callable[[], tuple[np.ndarray, dict[str, Any]]]
) -> tuple[Dataset, dict[str, Any]]:
    """`choose` gives samples' numbers in the whole set, and notes on them. Both are kept for later."""
    indexes = [dataset.index_of(part).name for part in dataset.parts]
    path = dataset.cache / "selections" / f"{digest(VERSION, indexes, depends_on)}.npy"
    try:
        about = json.loads(path.with_suffix(".json").read_bytes())
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        numbers, about = choose()
        about["name"] = digest_of_array(numbers)
        with fs.cache_write(path.with_suffix(".json")) as file, fs.cache_write(path) as array:
            np.lib.format.write_array_header_1_0(array, np.lib.format.header_data_from_array_1_0(numbers))
            array.write(numbers.data)  # np.save would lose the cause of a failure
            file.write(json.dumps(about).encode())
    view = dataset.view(path, about["name"])
    return view if len(view) < len(dataset) else dataset, about


def _own_selections(dataset: Dataset) -> dict[int, Selection]:
    """Those that the sets' descriptions ask for, by source."""
    selections = (Selection(where=of.where, keys=of.keys, max_samples=of.max_samples) for of in dataset.sets)
    return {number: selection for number, selection in enumerate(selections) if selection.chooses}


def is_selective(dataset: Dataset, selection: Selection) -> bool:
    return selection.chooses or bool(_own_selections(dataset))


def _with_checksum(selection: Selection) -> tuple[Selection, object]:
    if selection.keys and not fs.stat(selection.keys):
        raise InputError(f"--keys {selection.keys}: no such file")
    return replace(selection, keys=None), selection.keys and checksums.of_file(selection.keys)


def select(dataset: Dataset, selection: Selection, tokenizer: Tokenizer) -> Dataset:
    """Each set's own selection comes first."""
    if not is_selective(dataset, selection):
        return dataset
    selection, of_sets = (
        replace(selection, keys=selection.keys and fs.absolute(selection.keys)),
        _own_selections(dataset),
    )
    depends_on = _with_checksum(selection), {number: _with_checksum(of_set) for number, of_set in of_sets.items()}

    def choose() -> tuple[np.ndarray, dict[str, Any]]:
        masks, remarks = [np.ones(size, bool) for size in dataset.view(None).source_sizes()], list[str]()
        for number, of_set in of_sets.items():
            numbers, notes = _choose(dataset.of_source(number), of_set, tokenizer, masks[number])
            masks[number], remarks = np.isin(np.arange(len(masks[number])), numbers), remarks + notes["remarks"]
        numbers, notes = _choose(dataset, selection, tokenizer, np.concatenate(masks))
        return numbers, {"remarks": remarks + notes["remarks"]}

    view, about = cached_view(dataset, depends_on, choose)
    for remark in () if selection.held_out else about["remarks"]:
        log.warning(remark)
    return view


def _choose(
    dataset: Dataset, selection: Selection, tokenizer: Tokenizer, chosen: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    source, remarks = " ".join(dict.fromkeys(dataset.sources[part.source] for part in dataset.parts)), []
    is_log = "queries" in dataset.roles
    reads_metadata = selection.where or selection.keys or selection.val_split or (is_log and selection.max_samples)
    files = dataset.metadata_files(tokenizer) if reads_metadata else []
    if (
        selection.where
        and not (chosen := chosen & matching(selection.where, files, len(dataset), selection.is_format_1)).any()
    ):
        raise InputError(f"--where {selection.where!r}: none of the {len(dataset):,} samples of {source} meets it")
    if selection.keys:
        keys = read_keys(selection.keys, dataset.options.id_column, dataset.options.encoding)
        listed, unmatched = listed_samples(keys, dataset, files, selection.is_format_1)
        if not (chosen := chosen & listed).any():
            example = next(read_columns(files, [KEY]))[KEY][0].as_py()
            raise InputError(f"--keys {selection.keys}: selects no sample of {source}, whose keys are like {example!r}")
        if len(unmatched):
            remarks.append(f"--keys: {len(unmatched):,} key(s) match no sample, such as {unmatched[0].as_py()!r}")
    if selection.val_split:
        held_out = uniform(_HELD_OUT, _families(dataset, files, selection.is_format_1)) < selection.val_split
        if not (chosen & held_out).any() or not (chosen & ~held_out).any():
            hint = " If its groups are queries that share documents, give --relevance-column." * bool(
                dataset.options.group_column and not is_log
            )
            raise InputError(f"--val-split {selection.val_split:g}: leaves one side of {source} empty.{hint}")
        chosen &= held_out == selection.held_out
    numbers = np.flatnonzero(chosen)
    if (count := selection.max_samples or len(numbers)) < len(numbers) and is_log:  # whole queries
        queries = mix(whole_columns(files, [GROUP])[0][numbers])
        numbers = numbers[(queries < np.partition(queries, count)[count]) | (queries == queries.min())]
    elif count < len(numbers):  # spread, since data is often sorted by class
        numbers = numbers[np.sort(permute(np.arange(count), len(numbers), np.zeros(count, np.uint64)))]
    return numbers, {"remarks": remarks}


def _with_copies_read(dataset: Dataset, images: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """A loose file is read only if a file of another name has its size."""
    if not (unknown := contents == 0).any():
        return contents
    marks = np.where(unknown, marks_of_sizes(media_sizes(dataset)), size_marks(contents))
    distinct, counts = np.unique(np.unique(np.stack([marks, images], 1), axis=0)[:, 0], return_counts=True)
    suspects = np.flatnonzero(unknown & (marks != 0) & np.isin(marks, distinct[counts > 1]))
    contents[suspects] = read_contents(dataset, suspects)
    return contents


def _families(dataset: Dataset, files: Sequence[Path], by_name_only: bool) -> np.ndarray:
    """A hash for each sample, shared by all that have its image or its group, and by those that have theirs.

    In a search log, all are connected in that way, and a family is a query.
    """
    images, contents, groups = whole_columns(files, [IMAGE, CONTENT, GROUP])
    are_logs = ["queries" in part.summary.findings.roles for part in dataset.parts]
    in_log = np.repeat(are_logs, [part.summary.samples for part in dataset.parts])
    if in_log.all():
        return groups
    contents = contents * 0 if by_name_only else _with_copies_read(dataset, images, contents)
    # A family is named by a group, or else by a name, so it stays where it is when an image is added or repaired.
    links = np.concatenate([-groups, np.where(contents != 0, contents | 1 << 62, 0)])
    linked = np.flatnonzero(links)
    names, nodes = np.unique(np.concatenate([images, links[linked]]), return_inverse=True)
    image_nodes = nodes[: len(images)]
    families = names[components(len(names), image_nodes[linked % len(images)], nodes[len(images) :])[image_nodes]]
    return np.where(in_log, groups, families)
