"""Subsets of a data set. Nothing is copied: a subset is a list of sample numbers in the index cache."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe import checksums, storage
from dali_pipe.components import components
from dali_pipe.conditions import matching
from dali_pipe.dataset import Dataset
from dali_pipe.errors import InputError
from dali_pipe.hashing import digest, permute, uniform
from dali_pipe.key_file import Keys, read_keys
from dali_pipe.metadata import GROUP, IMAGE, KEY, read_columns
from dali_pipe.tokens import Tokenizer

log = logging.getLogger("daliclip")

VERSION = 1
_HELD_OUT = 105


@dataclass(frozen=True, kw_only=True)
class Selection:
    """They apply in this order."""

    where: str | None = None
    keys: str | None = None
    val_split: float | None = None
    held_out: bool = False  # which side of `val_split`
    max_samples: int | None = None


def select(dataset: Dataset, selection: Selection, tokenizer: Tokenizer) -> Dataset:
    if selection == Selection():
        return dataset
    keys = selection.keys and storage.absolute(selection.keys)
    if keys and not storage.stat(keys):
        raise InputError(f"--keys {keys}: no such file")
    indexes, content = [dataset.index_of(part).name for part in dataset.parts], keys and checksums.of_file(keys)
    path = dataset.cache / "selections" / f"{digest(VERSION, indexes, replace(selection, keys=None), content)}.npy"
    try:
        about = json.loads(path.with_suffix(".json").read_bytes())
        np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        numbers, remarks = _choose(dataset, replace(selection, keys=keys), tokenizer)
        about = {"name": hashlib.blake2b(numbers.data, digest_size=12).hexdigest(), "remarks": remarks}
        with storage.cache_write(path.with_suffix(".json")) as file, storage.cache_write(path) as array:
            np.lib.format.write_array_header_1_0(array, np.lib.format.header_data_from_array_1_0(numbers))
            array.write(numbers.data)  # np.save would lose the cause of a failure
            file.write(json.dumps(about).encode())
    for remark in () if selection.held_out else about["remarks"]:
        log.warning(remark)
    view = dataset.view(path, about["name"])
    return view if len(view) < len(dataset) else dataset


def _choose(dataset: Dataset, selection: Selection, tokenizer: Tokenizer) -> tuple[np.ndarray, list[str]]:
    source, remarks = " ".join(dataset.sources), []
    chosen = np.ones(len(dataset), bool)
    files = dataset.metadata_files(tokenizer) if selection.where or selection.keys or selection.val_split else []
    if selection.where and not (chosen := matching(selection.where, files, len(dataset))).any():
        raise InputError(f"--where {selection.where!r}: none of the {len(dataset):,} samples of {source} meets it")
    if selection.keys:
        keys = read_keys(selection.keys, dataset.options.id_column)
        listed, unmatched = _listed(keys, files)
        if not (chosen := chosen & listed).any():
            example = next(read_columns(files, [KEY]))[KEY][0].as_py()
            raise InputError(f"--keys {selection.keys}: selects no sample of {source}, whose keys are like {example!r}")
        if len(unmatched):
            remarks.append(f"--keys: {len(unmatched):,} key(s) match no sample, such as {unmatched[0].as_py()!r}")
    if selection.val_split:
        held_out = uniform(_HELD_OUT, _families(files)) < selection.val_split
        if not (chosen & held_out).any() or not (chosen & ~held_out).any():
            raise InputError(f"--val-split {selection.val_split:g}: leaves one side of {source} empty")
        chosen &= held_out == selection.held_out
    numbers = np.flatnonzero(chosen)
    if (count := selection.max_samples) and count < len(numbers):  # spread, since data is often sorted by class
        numbers = numbers[np.sort(permute(np.arange(count), len(numbers), np.zeros(count, np.uint64)))]
    return numbers, remarks


def whole_columns(files: Sequence[Path], names: Sequence[str]) -> list[np.ndarray]:
    stretches = [[columns[name].to_numpy() for name in names] for columns in read_columns(files, names)]
    return [np.concatenate(column) for column in zip(*stretches, strict=True)]


def _families(files: Sequence[Path]) -> np.ndarray:
    """A hash for each sample, shared by all that have its image or its group, and by those that have theirs."""
    images, groups = whole_columns(files, [IMAGE, GROUP])
    if not (grouped := groups != 0).any():
        return images
    # Groups come first, so that a family is named by one of them, and stays where it is when it gets another image.
    names, nodes = np.unique(np.concatenate([images, -groups[grouped]]), return_inverse=True)
    own = nodes[: len(images)]
    return names[components(len(names), own[grouped], nodes[len(images) :])[own]]


def occurrences(codes: np.ndarray) -> np.ndarray:
    """How many equal values come before each."""
    order = np.argsort(codes, kind="stable")
    found = np.empty(len(codes), np.int64)
    found[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return found


def all_keys(files: Sequence[Path]) -> Any:
    import pyarrow as pa

    return pa.chunked_array([columns[KEY].cast(pa.large_string()) for columns in read_columns(files, [KEY])])


def _listed(wanted: Keys, files: Sequence[Path]) -> tuple[np.ndarray, Any]:
    """Which samples the file names, and its keys that name none."""
    import pyarrow as pa
    import pyarrow.compute as pc

    distinct = wanted.keys.unique()
    codes = pc.index_in(all_keys(files), distinct).fill_null(-1).to_numpy().astype(np.int64)
    listed = codes >= 0
    unmatched = distinct.filter(pa.array(np.bincount(codes[listed], minlength=len(distinct)) == 0))
    if wanted.occurrences is not None:
        pairs = pc.index_in(wanted.keys, distinct).to_numpy() + wanted.occurrences.to_numpy() * len(distinct)
        listed[listed] = np.isin(codes[listed] + occurrences(codes[listed]) * len(distinct), pairs)
    return listed, unmatched
