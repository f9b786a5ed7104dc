"""Which samples a key file names. Keys repeat between files, so `curate` also notes each sample's file and size."""

import bisect
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.metadata import KEY
from dali_pipe.index.stretches import Stretch, metadata_stretches, stretches_by_part
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.key_file import Keys
from dali_pipe.storage import fs
from dali_pipe.storage.credentials import as_key
from dali_pipe.storage.database import HASHED_KEY, Database, database

_ROW_BYTES = 300
_SHARES = (  # of the smaller of a file and a listed one, in which the two agree
    "SELECT file, listed, common / least(size, listed_size) AS share "
    "FROM (SELECT file, listed, count(*) AS common FROM same GROUP BY ALL) "
    "JOIN (SELECT file, count(*) AS size FROM samples GROUP BY ALL) USING (file) "
    "JOIN (SELECT file AS listed, count(*) AS listed_size FROM listed GROUP BY ALL) USING (listed)"
)


def described_samples(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[tuple[Stretch, dict[str, Any]]]:
    """What tells a file's samples apart: their key, its occurrence within the file, and their bytes."""
    import pyarrow as pa

    for stretches in map(list, stretches_by_part(dataset, tokenizer, [KEY])):
        if not stretches:
            continue
        codes = pa.chunked_array([stretch.columns[KEY] for stretch in stretches]).dictionary_encode()
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in codes.chunks])
        order, counts = np.argsort(codes, kind="stable"), np.empty(len(codes), np.int64)
        counts[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
        for stretch in stretches:
            occurrences = counts[stretch.rows.start : stretch.rows.stop]
            yield stretch, {"key": stretch.columns[KEY], "occurrence": occurrences, "bytes": stretch.media_sizes()}


def listed_samples(
    wanted: Keys, whole: Dataset, tokenizer: Tokenizer, is_format_1: bool
) -> tuple[np.ndarray, int, str]:
    """Which samples the file keeps, how many of its kept keys name none, and the first of those."""
    with database(whole.cache, "--keys", len(whole), _ROW_BYTES) as tables:
        listed_files = _load_listed(tables, wanted, is_format_1)
        if {"file", "bytes", "occurrence"} <= {*wanted.columns}:
            files = _load_described(tables, whole, tokenizer)
            _shorten_urls(tables)
            _by_file(tables, wanted, whole, files, listed_files)
            found = "chosen"
        else:
            _load_keys(tables, whole, tokenizer, wanted.field)
            _shorten_urls(tables)
            _by_occurrence(tables, wanted, is_format_1) if "occurrence" in wanted.columns else _by_key(tables)
            found = "samples"
        unmatched = f"SELECT key, min(row) AS row FROM listed ANTI JOIN {found} USING (key) WHERE keep GROUP BY key"
        ((count, row),) = tables.run(f"SELECT count(key), min(row) FROM ({unmatched}) WHERE key IS NOT NULL")
        example = tables.value("SELECT text FROM listed WHERE row = ?", row)
        return tables.mask("SELECT sample FROM chosen", len(whole)), count, example


def _load_listed(tables: Database, wanted: Keys, is_format_1: bool) -> list[str]:
    """Returns the files that it names, by their numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    files: dict[str, int] = {}

    def batches() -> Iterator[dict[str, Any]]:
        done = 0
        for columns in wanted.batches:
            rows, keys = np.arange(done, done := done + len(columns["key"])), columns["key"]
            short = pa.nulls(len(rows), pa.string())
            if not is_format_1 and pc.any(pc.match_substring_regex(keys, r"://.*[?@]")).as_py():  # whole URLs
                short = pa.array([key and as_key(key) for key in keys.to_pylist()], pa.string())
            others = {
                name: columns.get(name, pa.nulls(len(rows), pa.int64())) for name in ("occurrence", "bytes", "file")
            }
            if "file" in columns:
                names = (paths := columns["file"].fill_null("")).unique()
                numbers = [files.setdefault(name, len(files)) for name in names.to_pylist()]
                others["file"] = pa.array(numbers, pa.int64()).take(pc.index_in(paths, names))
            yield {"row": rows, "key": keys, "short": short, "keep": columns["keep"]} | others

    columns = "row BIGINT, key UHUGEINT, short TEXT, keep BOOL, occurrence BIGINT, bytes BIGINT, file INT, text TEXT"
    tables.load("listed", columns, batches(), f"{HASHED_KEY}, key AS text")
    return list(files)


def _load_keys(tables: Database, whole: Dataset, tokenizer: Tokenizer, field: str | None) -> None:
    import pyarrow.compute as pc

    names = [*filter(None, [field]), KEY]
    batches = (
        {"sample": stretch.numbers, "key": pc.coalesce(*(stretch.columns[name] for name in names))}
        for stretch in metadata_stretches(whole, tokenizer, names)
    )
    tables.load("samples", "sample BIGINT, key UHUGEINT", batches, HASHED_KEY)


def _load_described(tables: Database, whole: Dataset, tokenizer: Tokenizer) -> list[str]:
    """Returns the set's files, by their numbers."""
    files = {path: number for number, path in enumerate(dict.fromkeys(part.file.path for part in whole.parts))}
    batches = (
        {"sample": stretch.numbers, "file": np.full(len(stretch.rows), files[stretch.part.file.path])} | columns
        for stretch, columns in described_samples(whole, tokenizer)
    )
    tables.load(
        "samples", "sample BIGINT, file INT, key UHUGEINT, occurrence BIGINT, bytes BIGINT", batches, HASHED_KEY
    )
    return list(files)


def _shorten_urls(tables: Database) -> None:
    """A sample's key has a digest in place of a URL's secrets."""
    if tables.value("SELECT 1 FROM listed WHERE short IS NOT NULL LIMIT 1"):
        tables.run(
            "CREATE OR REPLACE TABLE listed AS SELECT * REPLACE "
            "(CASE WHEN short IS NULL OR key IN (SELECT key FROM samples) THEN key ELSE md5_number(short) END "
            "AS key) FROM listed"
        )


def _ambiguous(wanted: Keys) -> InputError:
    return InputError(
        f"--keys {wanted.path}: its keys repeat, and it was made from other files than these, so it is not known which "
        "samples they mean. Run `curate` on these files."
    )


def _by_key(tables: Database) -> None:
    tables.run("CREATE VIEW chosen AS FROM samples SEMI JOIN (FROM listed WHERE keep) USING (key)")


def _by_occurrence(tables: Database, wanted: Keys, is_format_1: bool) -> None:
    """Without files, an occurrence counts through the whole set, so the set must have lost none."""
    present = "SELECT key, count(*) AS present FROM samples GROUP BY key"
    if not is_format_1 and tables.value(
        f"SELECT 1 FROM listed JOIN ({present}) USING (key) WHERE occurrence >= present LIMIT 1"
    ):
        raise _ambiguous(wanted)
    counted = "SELECT *, row_number() OVER (PARTITION BY key ORDER BY sample) - 1 AS occurrence FROM samples"
    tables.run(f"CREATE VIEW chosen AS FROM ({counted}) SEMI JOIN (FROM listed WHERE keep) USING (key, occurrence)")


def _by_file(tables: Database, wanted: Keys, whole: Dataset, files: list[str], listed_files: list[str]) -> None:
    """Files may have been moved or renamed, so each goes by the listed one that agrees most in keys and sizes."""
    are_distinct = not tables.value("SELECT 1 FROM listed GROUP BY key HAVING min(file) <> max(file) LIMIT 1")
    has_lasting_keys = bool(whole.options.id_column or _is_packed(whole))
    tables.run("CREATE TABLE same (sample BIGINT, key UHUGEINT, file INT, listed INT, keep BOOL)")
    if not (are_distinct or has_lasting_keys):  # all of 100,000 files may agree in a key and its size
        tables.load("guesses", "file INT, listed INT", [_nearest_names(files, listed_files)])
        _add_same(tables, "samples JOIN guesses USING (file)", "AND guesses.listed = listed.file")
        tables.run(f"CREATE TABLE settled AS SELECT file FROM ({_SHARES}) WHERE share >= 1")
        tables.run("DELETE FROM same WHERE file NOT IN (FROM settled)")
        _add_same(tables, "(FROM samples ANTI JOIN settled USING (file)) samples")
    else:
        _add_same(tables, "samples")
    is_changed = "SELECT 1 FROM samples ANTI JOIN same USING (sample) SEMI JOIN listed USING (key) LIMIT 1"
    if has_lasting_keys and tables.value(is_changed):
        if not are_distinct:  # packing and resizing keep the keys, and nothing else
            raise _ambiguous(wanted)
        _by_key(tables)
    elif are_distinct:
        tables.run("CREATE VIEW chosen AS FROM same WHERE keep")
    else:
        tables.load("best", "file INT, listed INT", [_best_files(tables, files, listed_files)])
        tables.run("CREATE VIEW chosen AS FROM same SEMI JOIN best USING (file, listed) WHERE keep")


def _add_same(tables: Database, samples: str, condition: str = "") -> None:
    """A missing file may be so only for the moment."""
    for sizes in ("samples.bytes = listed.bytes", "samples.bytes = 0 AND listed.bytes > 0"):
        tables.run(
            f"INSERT INTO same SELECT sample, samples.key, samples.file, listed.file, keep FROM {samples} JOIN listed "
            f"ON samples.key = listed.key AND samples.occurrence = listed.occurrence AND {sizes} {condition}"
        )


def _shared_ending(first: str, second: str) -> int:
    return len(os.path.commonprefix([first[::-1], second[::-1]]))


def _nearest_names(files: list[str], listed_files: list[str]) -> dict[str, np.ndarray]:
    """For each file, the listed one that ends most like it, unless two do."""
    backwards, nearest = sorted((name[::-1], number) for number, name in enumerate(listed_files)), dict[int, int]()
    for number, file in enumerate(files):
        at = bisect.bisect(backwards, (file[::-1],))
        around = backwards[max(0, at - 2) : at + 2]
        *_, second, first = sorted([(-1, 0), *((_shared_ending(file, name[::-1]), listed) for name, listed in around)])
        nearest |= {number: first[1]} if first[0] > second[0] else {}
    return {"file": np.array(list(nearest), int), "listed": np.array(list(nearest.values()), int)}


def _best_files(tables: Database, files: list[str], listed_files: list[str]) -> dict[str, np.ndarray]:
    best: dict[int, tuple[float, int, str, int]] = {}
    for file, listed, share in tables.run(f"{_SHARES} WHERE share > 0.5"):
        choice = share, _shared_ending(files[file], listed_files[listed]), listed_files[listed], listed
        best[file] = max(best.get(file, choice), choice)
    return {"file": np.array(list(best), int), "listed": np.array([choice[-1] for choice in best.values()], int)}


def _is_packed(dataset: Dataset) -> bool:
    folders = {posixpath.dirname(part.file.path) for part in dataset.parts}
    return all(fs.stat(f"{folder}/pack.json") for folder in folders)
