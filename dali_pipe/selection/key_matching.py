"""Which samples a key file names. Keys repeat between files, so `curate` also notes each sample's file and size."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import media_sizes
from dali_pipe.index.metadata import KEY, read_columns
from dali_pipe.selection.key_file import Keys
from dali_pipe.storage import fs
from dali_pipe.storage.credentials import as_key


def occurrences(codes: np.ndarray) -> np.ndarray:
    """How many equal values come before each."""
    order = np.argsort(codes, kind="stable")
    counts = np.empty(len(codes), np.int64)
    counts[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return counts


def all_keys(files: Sequence[Path], column: str = KEY) -> Any:
    import pyarrow as pa

    keys = [columns[column].cast(pa.large_string()) for columns in read_columns(files, [column])]
    return pa.chunked_array(keys, pa.large_string()).combine_chunks()


def describe_samples(dataset: Dataset, files: Sequence[Path]) -> Any:
    """A table of what tells the whole set's samples apart: key, file, bytes, and occurrence within the file."""
    import pyarrow as pa

    keys, paths = all_keys(files), pa.array([part.file.path for part in dataset.parts])
    parts = np.repeat(np.arange(len(paths)), [part.summary.samples for part in dataset.parts])
    counts = occurrences(keys.dictionary_encode().indices.to_numpy().astype(np.int64) * len(paths) + parts)
    sizes = media_sizes(dataset.view(None))
    return pa.table({"key": keys, "occurrence": counts, "file": paths.take(parts), "bytes": sizes})


def listed_samples(wanted: Keys, dataset: Dataset, files: Sequence[Path], is_format_1: bool) -> tuple[np.ndarray, Any]:
    """Which samples the file keeps, and its kept keys that name none."""
    import pyarrow as pa
    import pyarrow.compute as pc

    rows, keys = wanted.rows, all_keys(files)
    keys = pc.coalesce(all_keys(files, wanted.column), keys) if wanted.column else keys
    if not is_format_1 and pc.any(pc.match_substring_regex(rows["key"], r"://.*[?@]")).as_py():  # a list of whole URLs
        either = pa.array([as_key(key) for key in rows["key"].to_pylist()], pa.large_string())
        rows = rows.set_column(0, "key", pc.if_else(pc.is_in(rows["key"], keys), rows["key"], either))
        wanted = wanted._replace(rows=rows)
    kept = rows.filter(rows["keep"])["key"].unique()
    unmatched = kept.filter(pc.invert(pc.is_in(kept, keys)))
    if {"file", "bytes", "occurrence"} <= {*rows.column_names}:
        listed = _by_file(wanted, dataset, describe_samples(dataset, files))
        return listed, kept.filter(pc.invert(pc.is_in(kept, keys.filter(listed))))
    listed = pc.is_in(keys, kept).to_numpy(zero_copy_only=False)
    if "occurrence" in rows.column_names:
        listed &= _by_occurrence(wanted, keys, is_format_1)
    return listed, unmatched


def _ambiguous(wanted: Keys) -> InputError:
    return InputError(
        f"--keys {wanted.path}: its keys repeat, and it was made from other files than these, so it is not known which "
        "samples they mean. Run `curate` on these files."
    )


def _by_occurrence(wanted: Keys, keys: Any, is_format_1: bool) -> np.ndarray:
    """Without files, an occurrence counts through the whole set, so the set must have lost none."""
    import pyarrow.compute as pc

    rows, distinct = wanted.rows, wanted.rows["key"].unique()
    codes = pc.index_in(keys, distinct).fill_null(-1).to_numpy().astype(np.int64)
    row_codes, counts = pc.index_in(rows["key"], distinct).to_numpy(), rows["occurrence"].to_numpy()
    present = np.bincount(codes[codes >= 0], minlength=len(distinct))[row_codes]
    if ((present > 0) & (counts >= present)).any() and not is_format_1:
        raise _ambiguous(wanted)
    pairs = (row_codes + counts * len(distinct))[rows["keep"].to_numpy()]
    return (codes >= 0) & np.isin(codes + occurrences(codes) * len(distinct), pairs)


def _shared_ending(first: str, second: str) -> int:
    return len(os.path.commonprefix([first[::-1], second[::-1]]))


def _by_file(wanted: Keys, dataset: Dataset, samples: Any) -> np.ndarray:
    """Files may have been moved or renamed, so each goes by the listed one that agrees most in keys and sizes."""
    import pyarrow as pa
    import pyarrow.compute as pc

    listed = np.zeros(len(samples), bool)
    samples = samples.append_column("sample", pa.array(np.arange(len(samples))))
    rows = wanted.rows.rename_columns({"file": "listed"})
    are_distinct = len(rows["key"].unique()) == len(rows.group_by(["key", "listed"]).aggregate([]))
    same = samples.join(rows, ["key", "bytes", "occurrence"], join_type="inner")
    missing = samples.filter(pc.equal(samples["bytes"], 0))  # perhaps only for the moment
    missing = missing.join(
        rows.filter(pc.greater(rows["bytes"], 0)).drop_columns("bytes"), ["key", "occurrence"], join_type="inner"
    )
    same = pa.concat_tables([same, missing.select(same.column_names)])
    has_listed_key = pc.is_in(samples["key"], rows["key"].unique()).to_numpy().sum()
    if len(same["sample"].unique()) < has_listed_key and (dataset.options.id_column or _is_packed(dataset)):
        if not are_distinct:  # packing and resizing keep the keys, and nothing else
            raise _ambiguous(wanted)
        return pc.is_in(samples["key"], rows.filter(rows["keep"])["key"].unique()).to_numpy()
    if not are_distinct:
        same = same.join(_best_files(same, samples, rows), ["file", "listed"], join_type="left semi")
    listed[same.filter(same["keep"])["sample"].to_numpy()] = True
    return listed


def _best_files(same: Any, samples: Any, rows: Any) -> Any:
    import pyarrow as pa

    def counts(table: Any, *names: str) -> dict[tuple[str, ...], int]:
        groups = table.group_by(list(names)).aggregate([([], "count_all")]).to_pylist()
        return {tuple(group[name] for name in names): group["count_all"] for group in groups}

    sizes, listed_sizes = counts(samples, "file"), counts(rows, "listed")
    best: dict[str, tuple[float, int, str]] = {}
    for (file, listed), count in counts(same, "file", "listed").items():
        if (share := count / min(sizes[file,], listed_sizes[listed,])) > 0.5:
            best[file] = max(best.get(file, (0, 0, "")), (share, _shared_ending(file, listed), listed))
    columns = {"file": list(best), "listed": [choice[2] for choice in best.values()]}
    return pa.table({name: pa.array(column, pa.string()) for name, column in columns.items()})


def _is_packed(dataset: Dataset) -> bool:
    folders = {posixpath.dirname(part.file.path) for part in dataset.parts}
    return all(fs.stat(f"{folder}/pack.json") for folder in folders)
