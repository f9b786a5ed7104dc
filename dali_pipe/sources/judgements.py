"""Queries and their judgements in files of their own, as BEIR, TREC and MS MARCO have them."""

import csv
import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources.columns import plain, texts
from dali_pipe.sources.record import Scan, SourceOptions, open_plain
from dali_pipe.sources.roles import grade_of
from dali_pipe.sources.text import NOT_UNICODE, lines, open_text, parse_json
from dali_pipe.storage import fs

_QUERY_IDS = ("queryid", "qid", "topicid", "topic")
_QUERY_COLUMNS = {
    "id": (*_QUERY_IDS, "id"),
    "text": ("query", "querytext", "text", "caption", "title"),
    "media": ("queryimage", "image", "imagepath", "path", "audio"),
}
_JUDGEMENT_COLUMNS = {
    "query": (*_QUERY_IDS, "query"),
    "document": ("corpusid", "docid", "documentid", "docno", "productid", "itemid", "pid", "sku", "document", "image"),
    "grade": ("relevance", "grade", "score", "rel", "label"),
}
# Without a header, the number of cells tells. TREC's second is unused.
_QUERY_PLACES = {2: ("id", "text")}
_JUDGEMENT_PLACES = {2: ("query", "document"), 3: ("query", "document", "grade"), 4: ("query", "", "document", "grade")}


class Query(NamedTuple):
    text: str
    media: str | int | None = None  # a file's path, or a sample's number


@dataclass
class Judged:
    queries: dict[Any, Query] = field(default_factory=dict)
    grades: dict[Any, dict[Any, float]] = field(default_factory=lambda: defaultdict(dict))  # by query and document
    bad: list[tuple[str, str, str]] = field(default_factory=list)  # the file, the key and the reason
    rows: int = 0

    def add(self, query: Any, document: str | int, grade: float) -> None:
        """A pair that is judged twice keeps its higher grade."""
        self.grades[query][document] = max(grade, self.grades[query].get(document, 0))


def _cells(path: str, encoding: str | None, columns: Mapping[str, tuple[str, ...]]) -> list[Any]:
    """Rows as dicts, or as lists where there is no header."""
    import pyarrow.parquet

    with open_plain(path) as raw:
        if raw.read(4) == b"PAR1":
            return pyarrow.parquet.read_table(raw).to_pylist()
    with tempfile.TemporaryFile() as unused, open_text(Scan(path, SourceOptions(encoding=encoding), unused)) as file:
        filled = [line for line in lines(path, file) if line.strip("\ufeff\x1a \t\r\n,;") and line[:4] != "sep="]
    if (first := "".join(filled[:1]).strip()).startswith("["):
        return parse_json("".join(filled))
    if first.startswith("{"):
        return list(map(parse_json, filled))
    separator = "\t" if "\t" in first else max(",;", key=first.count) if {",", ";"} & {*first} else None
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and not first.startswith('"') else csv.QUOTE_MINIMAL
    rows = list(csv.reader(filled, delimiter=separator, quoting=quoting) if separator else map(str.split, filled))
    has_header = any(plain(cell) in next(iter(columns.values())) for row in rows[:1] for cell in row)
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:]] if has_header else rows


def _read(
    path: str, encoding: str | None, columns: Mapping[str, tuple[str, ...]], places: Mapping[int, tuple[str, ...]]
) -> list[dict[str, str]]:
    try:
        rows = _cells(path, encoding, columns)
        if not rows:
            raise ValueError("it has no rows")
        if isinstance(rows[0], list):
            if len(rows[0]) not in places or any(len(row) > len(rows[0]) for row in rows):
                raise ValueError(f"its first line names no column {next(iter(columns.values()))[0]!r}")
            named = dict(zip(places[len(rows[0])], range(4), strict=False))
            rows = [dict(enumerate(row)) for row in rows]
        else:
            names: dict[str, Any] = {plain(name): name for row in rows[:1000] for name in row}
            named = {role: names[of] for role, usual in columns.items() for of in reversed(usual) if of in names}
            if len(named) < 2 or not named.keys() >= {*list(columns)[: 1 + ("grade" in columns)]}:
                wanted = "; ".join(f"{role}: {', '.join(usual[:3])}" for role, usual in columns.items())
                raise ValueError(f"its columns are {', '.join(map(repr, names.values()))}, and should be like {wanted}")
            if "grade" in columns and "grade" not in named and (others := {*names.values()} - {*named.values()}):
                raise ValueError(f"if {min(others)!r} has the grades, name it 'relevance'. Else remove it")
        return [{role: " ".join(texts(row.get(name))) for role, name in named.items()} for row in rows]
    except UnicodeError as error:
        raise InputError(f"{path}: {NOT_UNICODE}") from error
    except (ValueError, csv.Error, AttributeError, TypeError, EOFError, Unusable) as error:
        raise InputError(f"{path}: cannot be read as a table: {error}") from error


def read_judged(queries: str, judgements: str, encoding: str | None) -> Judged:
    """Queries that nobody judged are passed over: BEIR keeps those of all splits in one file."""
    judged, listed = Judged(), dict[str, Query]()
    for row in _read(queries, encoding, _QUERY_COLUMNS, _QUERY_PLACES):
        query = Query(
            row.get("text", ""), fs.join(posixpath.dirname(queries), row["media"]) if row.get("media") else None
        )
        if any(query) and listed.setdefault(row["id"], query) != query:
            raise InputError(f"{queries}: has two queries with the id {row['id'][:40]!r}")
    for row in _read(judgements, encoding, _JUDGEMENT_COLUMNS, _JUDGEMENT_PLACES):
        grade, judged.rows = grade_of(row.get("grade", 1)), judged.rows + 1
        grade = grade if row["query"] in listed else f"its query is not in {posixpath.basename(queries)}"
        if isinstance(grade, str):
            judged.bad.append((judgements, f"{row['query']} {row['document']}", grade))
        else:
            judged.queries[row["query"]] = listed[row["query"]]
            judged.add(row["query"], row["document"], grade)
    return judged
