"""CSV, TSV and their relatives, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from dali_pipe.base.errors import InputError
from dali_pipe.sources.columns import Columns, caption_columns, choose_columns, media_columns, unquote_list
from dali_pipe.sources.paths import is_id_in, locate_files, names_media
from dali_pipe.sources.record import MEDIA_SUFFIXES, Sample, Scan, suffix
from dali_pipe.sources.rows import BASE64, sample_from_row
from dali_pipe.sources.text import MAX_TEXT, lines, open_text

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 50
_SPACED = re.compile(r"([^\t,;|\"]{1,1000}?\.\w{2,5}(?:#\d+)?) +([^\t,;| ].*)")  # a path, a space, and the rest


def scan_delimited(scan: Scan) -> Iterator[Sample]:
    csv.field_size_limit(MAX_TEXT)
    scan.used.add("separator")
    with open_text(scan) as file:
        head = list(itertools.islice(lines(scan.path, file), _HEADER_WITHIN))
        scan.understood = "a table"
        if not scan.options.separator and all(map(_cut_at_space, filled := [line for line in head if line.strip()])):
            names = _invent_header(scan, list(map(_cut_at_space, filled)))
            spaced = ((number, _cut_at_space(line) or [line]) for number, line in enumerate(lines(scan.path, file), 1))
            yield from locate_files(scan, _samples(scan, spaced, names, choose_columns(scan, names), " "))
            return
        lines_before, separator, names = _find_header(scan, head)
        columns = choose_columns(scan, names)

        def body() -> Iterator[str]:
            return itertools.islice(lines(scan.path, file), lines_before, None)

        # Raw TSV dumps quote nothing, so a caption may open with a quotation mark that never closes the field.
        quoted = separator not in "\t|" or _is_well_quoted(body(), separator)
        rows = _rows(scan.path, body(), lines_before, separator, quoted)
        yield from locate_files(scan, _samples(scan, rows, names, columns, separator))


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _cut_at_space(line: str) -> list[str]:
    match = _SPACED.fullmatch(line.strip())
    return [match[1], match[2]] if match and names_media(match[1]) else []


def _is_media(scan: Scan, cell: str) -> bool:
    root = scan.options.media_root
    return names_media(cell) or bool(BASE64.fullmatch(cell)) or bool(root and is_id_in(root, cell))


def _invent_header(scan: Scan, rows: list[list[str]]) -> list[str]:
    """Columns are column1, column2 and so on, except for those whose content shows what they are."""
    if not rows:
        raise InputError(f"{scan.path}: is empty")
    scan.understood = "a table without a header row"
    columns = list(itertools.zip_longest(*(row[: len(rows[0])] for row in rows), fillvalue=""))
    names = [f"column{number}" for number in range(1, len(columns) + 1)]
    chosen = (scan.options.media_column, scan.options.label_column, *(scan.options.caption_column or "").split(","))
    files = [at for at, cell in enumerate(rows[0]) if _is_media(scan, cell)]
    files = [at for at in files if names_media(rows[0][at])] or files[:1]  # a label may look like an id too
    rest = [at for at in range(len(columns)) if at not in files and names[at] not in chosen]
    if len(files) == 1 and names[files[0]] not in chosen:
        names[files[0]] = "image"
    if len(columns) == 2 and rest:
        labels = r"-?\d+( \d+)*|" + ("" if scan.options.is_format_1 else r"n\d{8}|")
        is_label = all(re.fullmatch(labels, cell) for cell in columns[rest[0]])
        names[rest[0]] = "label" if is_label and scan.options.caption_column != "caption" else "caption"
    elif len(worded := [at for at in rest if any(" " in cell for cell in columns[at])]) == 1:
        names[worded[0]] = "caption"
    elif not any(chosen):
        raise InputError(
            f"{scan.path}: has no header row, and its columns do not explain themselves. Add one, or choose among "
            f"{', '.join(names)} with --caption-column, --label-column and --media-column."
        )
    return names


def _start_of_last_row(lines: list[str], separator: str) -> int:
    """Above the last line, where a quoted cell holds a line break."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    try:
        return [0, *(reader.line_num for _ in reader)][-2]
    except csv.Error:
        return len(lines) - 1


def _find_header(scan: Scan, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the data, the separator and the column names."""
    given = {"\\t": "\t", "tab": "\t"}.get(scan.options.separator or "", scan.options.separator)
    if given and len(given) != 1:
        raise InputError(f"--separator takes one character or 'tab', not {given!r}")
    best: tuple[tuple[int, int], int, str, list[str]] | None = None
    for number, line in enumerate(lines):
        if not line.strip() or re.fullmatch(r'"?sep=."?', line.strip()):
            continue
        splits = [(separator, _cells(line, separator)) for separator in given or _SEPARATORS]
        for separator, cells in splits:
            is_file = [_is_media(scan, cell) for cell in cells]
            if any(is_file) and len(cells) > 1:
                if best and best[0][0]:
                    return best[1:]
                if not best and not all(map(names_media, cells)):
                    start = _start_of_last_row(lines[: number + 1], separator)
                    texts = ["".join(lines[start : number + 1]), *lines[number + 1 :]]
                    rows = [_cells(text, separator) for text in texts if text.strip()]
                    return start, separator, _invent_header(scan, rows)
                if best and best[2] == separator:
                    return best[1:]
        for separator, cells in splits:
            known = 2 * bool(media_columns(cells, scan.options)) + bool(caption_columns(cells, scan.options)[0])
            score = (known, sum(map(bool, cells)))
            if (known or score[1] > 1) and (best is None or score > best[0]):
                best = (score, number + 1, separator, cells)
        if best and best[0][0] == 3:
            break
    if best is None:
        raise InputError(
            f"{scan.path}: not a format that daliclip reads. As a table it needs a header row that names its image "
            "and caption columns; --separator and --media-column help with unusual ones."
        )
    return best[1:]


def _is_well_quoted(lines: Iterable[str], separator: str) -> bool:
    try:
        # A cell with further lines that name files is rows swallowed between two stray quotes.
        rows = csv.reader(lines, delimiter=separator, strict=True)
        later_lines = (line for row in rows for cell in row if "\n" in cell for line in cell.splitlines()[1:])
        return not any(suffix(piece) in MEDIA_SUFFIXES for line in later_lines for piece in line.split(separator))
    except csv.Error:
        return False


def _rows(
    path: str, lines: Iterable[str], before: int, separator: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    spaces = re.compile(rf'(?<=[^"{re.escape(separator)}]") +(?=\r?\n?$)')
    trimmed = (spaces.sub("", line) if '" ' in line else line for line in lines)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(trimmed, delimiter=separator, strict=True, quoting=quoting, skipinitialspace=quoted)  # type: ignore[arg-type]
    line = before + 1
    try:
        for cells in reader:
            yield line, cells
            line = before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}: line {line} has broken quoting ({error}). Inside a quoted cell, write " as "".'
        ) from error


def _samples(
    scan: Scan, rows: Iterator[tuple[int, list[str]]], names: list[str], columns: Columns, separator: str
) -> Iterator[Sample]:
    while not names[-1]:
        names = names[:-1]
    for line, cells in rows:
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or [cell.strip() for cell in cells] == names:
            continue
        if len(cells) > len(names):
            raise InputError(
                f"{scan.path}: line {line} has {len(cells)} cells, but the header has {len(names)}. "
                f"Put quotes around cells that contain {separator!r}."
            )
        row = {
            name: unquote_list(cell, scan.options) for name, cell in itertools.zip_longest(names, cells, fillvalue="")
        }
        yield sample_from_row(scan, columns, row, f"line {line}")
