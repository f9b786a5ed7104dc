"""Reading what a sample has for search: a grade, a title, an image as its query, and negatives.

`Scan.roles` says what a part has: "grades", "titles", "query media", "negatives", and "queries" if it is a search log,
whose rows are queries and documents that both repeat.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources.columns import MINED_COLUMNS, NONE, role_columns, texts, unquote_list
from dali_pipe.sources.record import Roles, Sample, Scan, SourceOptions
from dali_pipe.sources.rows import media_in, name_of_bytes
from dali_pipe.storage import fs

_BRINGS = {
    "relevance_column": ("grades", "queries"),
    "title_column": ("titles",),
    "query_media_column": ("query media", "queries"),
    "negative_caption_column": ("negatives",),
    "negative_media_column": ("negatives",),
}
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_DECIMAL_COMMA = re.compile(r"-?\d+,\d{1,2}|0,\d+")  # 1,000 could be either
_NUMBERS = re.compile(r"\[[\d,\s]*]")
_MOST_NEGATIVES = 1000


def grade_of(cell: Any) -> float | str:
    """Or the reason why it is none. TREC's grades below 0, as for spam, count as 0."""
    text = "" if cell is None else str(cell).strip()
    with contextlib.suppress(ValueError):
        grade = float(_TRUTH.get(text.lower(), text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text))
        if math.isfinite(grade) and grade < 1e30 and "_" not in text:
            return max(grade, 0.0)
    return f"its grade is no number: {text[:40]!r}"


def query_name(text: str, media: str = "") -> str:
    """Equal for spellings that a tokenizer may not tell apart, so that --val-split keeps them on one side."""
    return "\0".join([" ".join(re.findall(r"[^\W_]+", text.casefold())) or text, media])


class RoleReader:
    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._given = [option for option in _BRINGS if getattr(scan.options, option)]
        self._named: set[int] = set()  # hashes of the samples' own names
        self._content_name = functools.cache(self._read_content_name)

    def _read_content_name(self, name: str) -> str:
        """So that an image is the same query under any path."""
        with contextlib.suppress(OSError, InputError):
            if name and self._scan.base:
                return name_of_bytes(fs.read(fs.join(self._scan.base, name)))
        return name

    def read(self, sample: Sample) -> Iterable[Sample]:
        """The sample with its roles. A log's row with several queries is a sample for each."""
        scan = self._scan
        return self._read(sample) if scan.roles or sample.roles or scan.role_columns or self._given else (sample,)

    def _read(self, sample: Sample) -> Iterator[Sample]:
        scan, columns = self._scan, self._scan.role_columns
        if columns is None and self._given:
            columns = role_columns(list(sample.fields), dataclasses.replace(scan.options, is_pairs_only=True))
        if not sample.problem and (scan.roles or sample.roles or (columns or {}).keys() - {"id_column"} or self._given):
            try:
                self._fill(sample, columns or {})
            except Unusable as reason:
                sample.problem = str(reason)
        if "queries" not in scan.roles or not sample.roles:
            yield sample
            return
        # The text tower needs a row for every query, and an image alone leaves that row unused.
        for at, caption in enumerate(captions := sample.captions or [""] * bool(sample.roles.query_media)):
            name = query_name(caption, self._content_name(sample.roles.query_media))
            tokens = sample.tokens and [sample.tokens[at]]
            yield dataclasses.replace(sample, captions=[caption], tokens=tokens, pair_name=name)
        if not captions:
            yield sample

    def _fill(self, sample: Sample, columns: dict[str, list[str]]) -> None:
        scan = self._scan
        for option in self._given:
            scan.note_column(option, bool(columns.get(option)) or getattr(scan.options, option) == NONE, sample.fields)
        cells = {option: [sample.fields.get(name) for name in columns.get(option, ())] for option in MINED_COLUMNS}
        scan.roles.update(role for option, roles in _BRINGS.items() if cells[option] for role in roles)
        if not scan.roles:
            return
        found: dict[str, Any] = {}
        if keys := texts(cells["id_column"]):
            sample.key = found["document"] = keys[0]
        elif cells["id_column"] and "queries" in scan.roles:
            raise Unusable(f"column {columns['id_column'][0]!r} does not say which document it is")
        if cells["relevance_column"]:
            found["grade"] = grade_of(cells["relevance_column"][0])
        if cells["title_column"]:
            found["title"] = " ".join(texts(cells["title_column"]))
        if cells["negative_caption_column"]:
            found["negative_captions"] = texts(_items(cells["negative_caption_column"], scan.options))
        if cells["query_media_column"] or cells["negative_media_column"]:
            found["query_media"] = next(iter(self._references(sample, columns.get("query_media_column", []))), "")
            found["negative_media"] = self._references(sample, columns.get("negative_media_column", []))
            self._named |= {hash(sample.key), hash(sample.media_name)}
        sample.roles = (sample.roles or Roles())._replace(**found)

    def _references(self, sample: Sample, columns: list[str]) -> list[str]:
        scan, names = self._scan, []
        for media in filter(
            None, map(media_in, _items([sample.fields.pop(name, None) for name in columns], scan.options))
        ):
            names.append(name := name_of_bytes(media) if isinstance(media, bytes) else scan.resolve(media))
            if name not in scan.further_files and hash(name) not in self._named:
                place = scan.unpack(media) if isinstance(media, bytes) else name
                problem = None if scan.base else "no sample has this key"
                scan.further_files[name] = Sample(name, place, media_name=name, problem=problem)
        return names

    def finish(self) -> None:
        files = self._scan.further_files
        self._scan.further_files = {name: files[name] for name in files if hash(name) not in self._named}


def _items(cells: list[Any], options: SourceOptions) -> list[Any]:
    """Each cell holds one value or a list."""

    def listed(cell: str) -> Any:
        return re.findall(r"\d+", cell) if _NUMBERS.fullmatch(cell) else unquote_list(cell, options)

    cells = [listed(cell) if isinstance(cell, str) else cell for cell in cells]
    return [item for cell in cells for item in (cell if isinstance(cell, list) else [cell])][:_MOST_NEGATIVES]
