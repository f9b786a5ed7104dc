"""--val-split: whole families of samples are held out, by a hash of their names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dali_pipe.base.hashing import uniform
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import marks_of_sizes, read_contents
from dali_pipe.index.metadata import CONTENT, GROUP, IMAGE
from dali_pipe.index.stretches import Stretch, metadata_stretches
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.storage.database import Database, database

# The rest of the share is not trained on either. If it were, a sample's side would depend on the size of its set, and a
# later stage or score on a part of that set would hold out samples that the model has seen.
MOST_HELD_OUT = 50_000
_HELD_OUT, _ROW_BYTES = 105, 130


def _links(stretch: Stretch, by_name_only: bool) -> dict[str, Any]:
    """A content that is not known is minus the mark of its size."""
    import pyarrow as pa

    images, contents, groups = (stretch.columns[name].to_numpy() for name in (IMAGE, CONTENT, GROUP))
    if by_name_only:
        contents = contents * 0
    elif not contents.all():
        contents = np.where(contents, contents, -marks_of_sizes(stretch.media_sizes()))
    # A family is named by a group, or else by a name, so it stays where it is when an image is added or repaired.
    columns = {
        "sample": stretch.numbers,
        "image": images,
        "content": contents,
        "name": np.where(groups, -groups, images),
    }
    is_log = "queries" in stretch.part.summary.findings.roles
    return columns | {"query": pa.array(groups) if is_log else pa.nulls(len(groups), pa.int64())}


def _read_copies(tables: Database, whole: Dataset) -> None:
    """A loose file is read only if a file of another name has its size."""
    mark = "CASE WHEN content < 0 THEN -content ELSE content >> 32 END"
    shared = f"SELECT {mark} FROM samples GROUP BY ALL HAVING min(image) <> max(image)"
    suspects = tables.batches(
        f"SELECT sample FROM samples WHERE content < 0 AND -content IN ({shared}) ORDER BY sample"
    )
    contents = ({"sample": samples, "content": read_contents(whole, samples)} for (samples,) in suspects)
    tables.load("copies", "sample BIGINT, content BIGINT", contents)
    tables.run(
        "CREATE OR REPLACE TABLE samples AS SELECT samples.* REPLACE "
        "(coalesce(copies.content, samples.content) AS content) "
        "FROM samples LEFT JOIN copies USING (sample)"
    )


def _families(tables: Database, whole: Dataset, tokenizer: Tokenizer, by_name_only: bool) -> Iterator[list[np.ndarray]]:
    """Samples, each with a name that all share that have its image or its group, and those that have theirs.

    In a search log, all are connected in that way, and a family is a query.
    """
    stretches = metadata_stretches(whole, tokenizer, [CONTENT, GROUP])
    if all("queries" in part.summary.findings.roles for part in whole.parts):
        return ([stretch.numbers, stretch.columns[GROUP].to_numpy()] for stretch in stretches)
    columns = "sample BIGINT, image BIGINT, content BIGINT, name BIGINT, query BIGINT"
    tables.load("samples", columns, (_links(stretch, by_name_only) for stretch in stretches))
    if tables.value("SELECT 1 FROM samples WHERE content < 0 LIMIT 1"):
        _read_copies(tables, whole)
    tables.run("CREATE TABLE links (name BIGINT, other BIGINT)")
    for column in ["content"] + ["image"] * bool(tables.value("SELECT 1 FROM samples WHERE name < 0 LIMIT 1")):
        shared = f"SELECT {column}, min(name) AS other FROM samples WHERE {column} > 0 GROUP BY ALL"
        tables.run(f"CREATE OR REPLACE TABLE shared AS {shared} HAVING min(name) <> max(name)")
        tables.run(
            f"INSERT INTO links SELECT name, other FROM samples JOIN shared USING ({column}) WHERE name <> other"
        )
    tables.connect("FROM links")
    return tables.batches("SELECT sample, coalesce(query, root, name) FROM samples LEFT JOIN roots ON name = node")


class Split(NamedTuple):
    in_share: np.ndarray  # for each sample
    held_out: np.ndarray  # the numbers of those with the lowest draws
    least_share: float | None  # that would hold out the same, if they are not all


def split(whole: Dataset, tokenizer: Tokenizer, chosen: np.ndarray, share: float, by_name_only: bool) -> Split:
    with database(whole.cache, "--val-split", len(whole), _ROW_BYTES) as tables:
        families = _families(tables, whole, tokenizer, by_name_only)

        def drawn() -> Iterator[dict[str, np.ndarray]]:
            for samples, names in families:
                is_drawn = ((draws := uniform(_HELD_OUT, names)) < share) & chosen[samples]
                yield {"sample": samples[is_drawn], "draw": draws[is_drawn]}

        tables.load("drawn", "sample BIGINT, draw DOUBLE", drawn())
        lowest = tables.run(f"FROM drawn ORDER BY draw, sample LIMIT {MOST_HELD_OUT + 1}")
        cut = lowest.pop()[1] if len(lowest) > MOST_HELD_OUT else None
        samples = [sample for sample, draw in lowest if draw != cut] or [
            sample for sample, _ in lowest
        ]  # whole families
        return Split(tables.mask("SELECT sample FROM drawn", len(whole)), np.sort(np.array(samples, np.int64)), cut)
