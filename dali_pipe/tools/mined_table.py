"""Writing what `mine` found as a table that needs no column flags."""

import functools
import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import file_of
from dali_pipe.index.identity import rows_of, stretches
from dali_pipe.index.metadata import OURS
from dali_pipe.index.reader import Reader
from dali_pipe.index.relations import ABSENT, Relations
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.sources.columns import MINED_COLUMNS, caption_columns, media_columns, query_columns
from dali_pipe.sources.record import SourceOptions
from dali_pipe.sources.rows import name_of_bytes
from dali_pipe.storage import fs
from dali_pipe.storage.credentials import redacted, without_secrets
from dali_pipe.storage.transfer import output_file
from dali_pipe.tools.outputs import MINED_MARK
from dali_pipe.tools.pack import usual_suffix


class Mined(NamedTuple):
    score: float | None = None
    media: list[int] = []  # rows
    captions: list[list[int]] = []  # each a row, and which of its captions


def write_mined(
    output: str, relations: Relations, rows: np.ndarray, mined: Mapping[int, Mined], tokenizer: Tokenizer
) -> None:
    records = _records(fs.absolute(output), relations, rows, mined, tokenizer)
    with output_file(output) as file:
        if output.endswith(".jsonl"):
            file.writelines(json.dumps(record).encode() + b"\n" for record in records)
            return
        import pyarrow.parquet

        listed = list(records)
        columns = {name: [row.get(name) for row in listed] for name in {name: None for row in listed for name in row}}
        if any(isinstance(cell, list) for cell in columns["caption"]):
            columns["caption"] = [cell if isinstance(cell, list) else [cell] for cell in columns["caption"]]
        pyarrow.parquet.write_table(pyarrow.table(columns), file)


def _records(
    output: str, relations: Relations, rows: np.ndarray, mined: Mapping[int, Mined], tokenizer: Tokenizer
) -> Iterator[dict[str, Any]]:
    dataset, folder, reader = relations.rows, posixpath.dirname(output), Reader(relations.rows)

    @functools.cache
    def path_of(image: int) -> str:
        """Media that are no files of their own are written beside the table, under the names of their content."""
        part, entry = dataset.entry(row := int(relations["image_rows"][image]))
        if part.summary.pixel_shape:
            raise InputError(f"{part.file.path}: holds ready-made floats, which a table cannot name. Pack it first.")
        if not (path := file_of(part, entry)):
            data = bytes(reader.read_range(row, row + 1)[0][2])  # type: ignore[arg-type]
            name = name_of_bytes(data)
            path = f"{posixpath.splitext(output)[0]}-media/{name[:2]}/{name}.{usual_suffix(data)}"
            if not fs.stat(path):
                with output_file(path) as file:
                    file.write(data)
        return without_secrets(path).removeprefix(f"{folder}/")

    whole = relations.samples.view(None)
    whole.metadata_files(tokenizer)
    has = whole.roles
    has_ids = any(entry.roles().document for _, entry in whole.spread(1000))
    has_pairs = "queries" not in has and any(entry.pair_id for of in stretches(whole) for _, entry in of)
    for row, fields in zip(rows.tolist(), rows_of(whole, rows), strict=True):
        (part, entry), found = dataset.entry(row), mined.get(row, Mined())
        texts, roles, query = entry.texts(), entry.roles(), relations["query_rows"][row]
        record: dict[str, Any] = {
            "image": path_of(relations["images"][row]),
            "caption": texts.captions[0] if len(texts.captions) == 1 else texts.captions,
            "negative_images": [path_of(relations["images"][other]) for other in found.media],
            "negative_captions": [dataset.entry(other)[1].texts().captions[at] for other, at in found.captions],
            MINED_MARK: found.score and round(found.score, 4),
        }
        # Every row has every column, since readers take their names from the first rows.
        if "queries" in has:
            record["relevance"] = None if isinstance(roles.grade, str) else roles.grade
        if has_ids:
            record["document_id"] = roles.document or record["image"]
        if "titles" in has:
            record["document_title"] = roles.title
        if "query media" in has:
            record["query_image"] = "" if query == ABSENT else path_of(relations["images"][query])
        if has_pairs:
            record["pair_id"] = str(dataset.identities(row, part, entry)[1])
        kept = _other_columns(tuple(fields), dataset.source_options[part.source])
        yield record | {
            name: redacted(fields[name]) for name in kept if fields[name] is not None and name not in record
        }


@functools.lru_cache(64)
def _other_columns(names: tuple[str, ...], options: SourceOptions) -> list[str]:
    """Those to select by later. None may be taken for the media or the caption."""
    usual = SourceOptions(prefer_audio=options.prefer_audio)
    taken = {*OURS, *MINED_COLUMNS.values(), *query_columns(names, options), *caption_columns(names, options)[0]}
    taken |= {*media_columns(names, options)}
    return [
        name
        for name in names
        if name not in taken
        and media_columns([name, "image"], usual) == ["image"]
        and caption_columns([name, "caption"], usual)[0] == ["caption"]
    ]
