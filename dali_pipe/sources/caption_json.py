"""One JSON document: COCO's captions, Karpathy's splits, or a plain list of objects."""

import itertools
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TextIO

from dali_pipe import storage
from dali_pipe.errors import InputError
from dali_pipe.sources.columns import texts
from dali_pipe.sources.jsonl import samples_from_objects, scan_jsonl
from dali_pipe.sources.record import Sample, Scan
from dali_pipe.sources.rows import locate_files
from dali_pipe.sources.text import open_text, parse_json


def scan_json(scan: Scan) -> Iterator[Sample]:
    with open_text(scan) as file:
        # Two objects that each begin a line are JSON Lines, which must not be loaded whole.
        starts = list(itertools.islice(_first_characters(file), 20))
        if starts[:1] == ["{"] and starts.count("{") > 1 and not set(starts) & set(" \t]"):
            return scan_jsonl(scan)
        file.seek(0)
        try:
            document = parse_json(file.read())
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":
                return scan_jsonl(scan)
            raise InputError(f"{scan.path}: line {error.lineno} is not valid JSON: {error.msg}") from error
        except UnicodeError:
            raise
        except ValueError as error:
            raise InputError(f"{scan.path}: cannot be read as JSON: {error}") from error
    images = document.get("images") if isinstance(document, dict) else None
    if not (isinstance(images, list) and images and isinstance(images[0], dict)):
        rows = document if isinstance(document, list) else [document]
        return samples_from_objects(scan, ((f"item {number}", row) for number, row in enumerate(rows, 1)))
    try:
        samples = _coco(document) if "annotations" in document else _karpathy(scan, images)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{scan.path}: looks like COCO or Karpathy captions, but an entry lacks {error}") from error
    return locate_files(scan, samples, usual_folders(scan.path))


def _first_characters(file: TextIO) -> Iterator[str]:
    """Of each line that is not blank, without holding a long one."""
    at_start = True
    while piece := file.readline(1 << 20):
        if at_start and piece.strip():
            yield piece[0]
        at_start = piece.endswith(("\n", "\r"))


def _coco(document: dict[str, Any]) -> list[Sample]:
    captions: dict[Any, list[str]] = defaultdict(list)
    for annotation in document["annotations"]:
        captions[annotation["image_id"]] += texts(annotation["caption"])
    return [Sample(image["file_name"], image["file_name"], captions[image["id"]]) for image in document["images"]]


def _karpathy(scan: Scan, images: list[dict[str, Any]]) -> list[Sample]:
    splits = {image.get("split", "") for image in images}
    wanted = set(scan.split.split(",")) if scan.split else splits
    if wanted - splits or (len(splits) > 1 and not scan.split):
        raise InputError(
            f"{scan.path}: holds the splits {', '.join(sorted(splits))}. Choose by ending the source in "
            f"'#{min(splits)}'; commas join several."
        )
    samples = []
    for image in images:
        if image.get("split", "") in wanted:
            path = posixpath.join(image.get("filepath", ""), image["filename"])
            samples.append(Sample(path, path, texts(image["sentences"])))
    return samples


def usual_folders(path: str) -> list[str]:
    """COCO keeps annotations/captions_val2017.json beside val2017/ or images/val2017/."""
    here, name = posixpath.split(path)
    split = posixpath.splitext(name)[0].rpartition("_")[2]
    above = posixpath.dirname(here)
    return [
        storage.join(parent, child) for parent in (above, here) for child in (split, f"images/{split}", "images", "")
    ]
