"""One JSON document: COCO's captions, Karpathy's splits, or rows in a list or an object."""

import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TextIO

from dali_pipe.base.errors import InputError
from dali_pipe.sources.columns import media_columns, texts
from dali_pipe.sources.jsonl import samples_from_objects, scan_jsonl
from dali_pipe.sources.paths import locate_files, names_media
from dali_pipe.sources.record import Declared, Sample, Scan
from dali_pipe.sources.splits import how_to_choose, split_of_media
from dali_pipe.sources.text import open_text, parse_json
from dali_pipe.storage import fs

COMMENTS = re.compile(r"\A(?:\s*(?://|#)[^\n]*\n)*")


def scan_json(scan: Scan) -> Iterator[Sample]:
    with open_text(scan) as file:
        # Two objects that each begin a line are JSON Lines, which must not be loaded whole.
        starts = [first for first in itertools.islice(_first_characters(file), 20) if first not in "/#"]
        if starts[:1] == ["{"] and starts.count("{") > 1 and not set(starts) & set(" \t]"):
            return scan_jsonl(scan)
        file.seek(0)
        try:
            document = parse_json(COMMENTS.sub(lambda comment: "\n" * comment[0].count("\n"), file.read()))
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return scan_jsonl(scan)
            raise InputError(f"{scan.path}: line {error.lineno} is not valid JSON: {error.msg}") from error
        except UnicodeError:
            raise
        except ValueError as error:
            raise InputError(f"{scan.path}: cannot be read as JSON: {error}") from error
    images: Any = document.get("images") if isinstance(document, dict) else None
    is_listed = isinstance(images, list) and images and isinstance(images[0], dict)
    if not (is_listed and ("annotations" in document or "sentences" in images[0])):
        scan.understood = "a JSON document"
        rows = ((f"item {number}", row) for number, row in enumerate(_rows(scan, document), 1))
        return samples_from_objects(scan, rows, usual_folders(scan.path))
    scan.understood = "COCO's captions" if "annotations" in document else "Karpathy's splits"
    try:
        samples = _coco(scan, document) if "annotations" in document else _karpathy(scan, images)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{scan.path}: looks like COCO or Karpathy captions, but an entry lacks {error}") from error
    return locate_files(scan, samples, usual_folders(scan.path))


def _rows(scan: Scan, document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if _is_coop(document):
        classes = sorted({(number, name) for rows in document.values() for _, number, name in rows})
        labels = dict(zip(classes, scan.declare(Declared([name for _, name in classes])), strict=True))
        return [
            {"image": path, "label": labels[number, name], "split": split}
            for split, rows in document.items()
            for path, number, name in rows
        ]
    lists = {
        name: value
        for name, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if media_columns(list(document), scan.options):  # one row, or one column under each name
        kinds, lengths = (
            {type(value) for value in document.values()},
            {len(value) for value in document.values() if isinstance(value, list | dict)},
        )
        if kinds in ({list}, {dict}) and len(lengths) == 1 and not lists:
            columns = (list(value.values()) if isinstance(value, dict) else value for value in document.values())
            return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
        if not lists.keys() & media_columns(list(document), scan.options):
            return [document]
    is_by_file = any(map(names_media, itertools.islice(document, 20)))
    if lists and not is_by_file:
        if all(map(split_of_media, lists)):
            return [{"split": name} | row if isinstance(row, dict) else row for name in lists for row in lists[name]]
        usable = [name for name in lists if media_columns(list(lists[name][0]), scan.options)] or list(lists)
        if len(usable) == 1:
            return lists[usable[0]]
        if len(usable) <= 20:
            raise InputError(f"{scan.path}: has rows under {' and '.join(map(repr, usable))}. Keep one of them.")
    return [_keyed_row(scan, name, value) for name, value in document.items()]


def _is_coop(document: dict[str, Any]) -> bool:
    """CoOp's split_zhou files have a path, a class's number and its name in each row."""
    if not document or not all(split_of_media(name) and isinstance(rows, list) for name, rows in document.items()):
        return False
    return all(
        isinstance(row, list) and [*map(type, row)] == [str, int, str] for rows in document.values() for row in rows
    )


def _keyed_row(scan: Scan, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"image": name, "label" if type(value) is int else "caption": value}
    return {"id": name} | value if media_columns(list(value), scan.options) else {"image": name} | value


def _first_characters(file: TextIO) -> Iterator[str]:
    """Of each line that is not blank, without holding a long one."""
    at_start = True
    while piece := file.readline(1 << 20):
        if at_start and piece.strip():
            yield piece[0]
        at_start = piece.endswith(("\n", "\r"))


def _coco(scan: Scan, document: dict[str, Any]) -> list[Sample]:
    captions: dict[str, list[str]] = defaultdict(list)
    for annotation in document["annotations"]:
        annotated = texts(annotation) if texts(annotation["caption"]) else []
        captions[str(annotation["image_id"])] += annotated
        scan.unused.update([] if annotated else ["rejected or empty caption(s)"])
    samples = [_image(image["file_name"], captions.get(str(image["id"]), []), image) for image in document["images"]]
    orphans = captions.keys() - {str(image["id"]) for image in document["images"]}
    scan.unused.update("caption(s) of unlisted images" for name in orphans for _ in captions[name])
    return samples


def _karpathy(scan: Scan, images: list[dict[str, Any]]) -> list[Sample]:
    splits = {str(image.get("split", "")) for image in images}
    if len(splits) > 1 and not scan.split:
        raise InputError(how_to_choose(scan.path, splits))
    paths = (posixpath.join(image.get("filepath", ""), image["filename"]) for image in images)
    return [_image(path, texts(image["sentences"]), image) for path, image in zip(paths, images, strict=True)]


def _image(path: str, captions: list[str], fields: dict[str, Any]) -> Sample:
    return Sample(path, path.replace("\\", "/"), captions, fields=fields | {"caption": captions})


def usual_folders(path: str) -> list[str]:
    """COCO keeps annotations/captions_val2017.json beside val2017/ or images/val2017/."""
    here, name = posixpath.split(path)
    split = posixpath.splitext(name)[0].rpartition("_")[2]
    above = posixpath.dirname(here)
    return [fs.join(parent, child) for parent in (above, here) for child in (split, f"images/{split}", "images", "")]
