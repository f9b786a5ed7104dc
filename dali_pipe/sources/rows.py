"""From the rows of any table to samples."""

import base64
import binascii
import hashlib
import re
from typing import Any

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources.columns import Columns, take_captions, texts
from dali_pipe.sources.record import Declared, Sample, Scan

# How JPEG, PNG, WebP and GIF begin
BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,|b')?((?:[/_]9j[/_]|iVBORw0K|UklGR|R0lGOD)[\w+/=-]{40,})'?")
_NUMBERS = re.compile(r"\d+(\.0)?( +\d+(\.0)?)+|\[\d+(\.0?)?(,? +\d+(\.0?)?|,\d+)*\]")
_BOXES = re.compile(r"(n\d{8}( -?\d+){4} *)+")  # Kaggle's ImageNet: a synset and a box for each object


def _labels_in(cell: str) -> list[str]:
    """'Atelectasis|Effusion' are two labels, and so are '3 7' and '[3, 7]'. 'Men | Shoes' is one."""
    if _BOXES.fullmatch(cell):
        return list(dict.fromkeys(cell.split()[::5]))
    return re.findall(r"[\d.]+", cell) if _NUMBERS.fullmatch(cell) else re.split(r"(?<=\S)\|(?=\S)", cell)


def _unless_marks(scan: Scan, labels: list[str], place: str) -> list[str]:
    """Three or more zeros and ones mark the classes by their places."""
    are_marks = len(labels) > 2 and {*labels} <= {"0", "1", "0.", "1.", "0.0", "1.0"}
    if are_marks and not scan.declared.names:
        scan.declare(Declared(list(map(str, range(len(labels)))), is_multilabel=True))
    if not (labels and scan.declared.is_multilabel):
        return labels
    if not are_marks or len(labels) != len(scan.declared.names):
        raise InputError(
            f"{scan.path}: {place} does not mark {len(scan.declared.names)} classes by 0 and 1, as others do"
        )
    return [str(at) for at, mark in enumerate(labels) if float(mark)]


def sample_from_row(scan: Scan, columns: Columns, row: dict[str, Any], place: str) -> Sample:
    try:
        return _sample_from_row(scan, columns, row, place)
    except Unusable as reason:
        return Sample(place, None, problem=str(reason))


def _sample_from_row(scan: Scan, columns: Columns, row: dict[str, Any], place: str) -> Sample:
    take_captions(scan, sample := Sample(place, None), row, columns.captions)
    sample.labels = texts(row.get(columns.label)) if columns.label else []
    if not scan.options.is_format_1:
        sample.labels = _unless_marks(scan, [label for cell in sample.labels for label in _labels_in(cell)], place)
    sample.pair_name = next(iter(texts(row.get(columns.pair))), None) if columns.pair else None
    sample.fields = row
    if columns.media is None:
        return sample
    media = row.get(columns.media)
    if isinstance(media, list):
        if len(media) > 1:
            raise Unusable(f"column {columns.media!r} names several files")
        media = next(iter(media), None)
    if isinstance(media, dict) and isinstance(name := media.get("path"), str) and name:
        sample.key = name
    media = row[columns.media] = media_in(media)
    if isinstance(media, bytes):
        sample.key = next(iter(texts(row.get("key", row.get("__key__")))), sample.key)
        sample.media, sample.media_name = scan.unpack(media), name_of_bytes(media)
    elif media:
        sample.key = sample.media = media
    else:
        sample.problem = f"column {columns.media!r} names no file"
    return sample


def media_in(cell: Any) -> bytes | str | None:
    """A file's content, or its path."""
    if isinstance(cell, dict):  # Hugging Face's layout
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str) and len(cell) > 48 and (encoded := BASE64.fullmatch(cell.strip())):
        try:
            return base64.b64decode(encoded[1].rstrip("=") + "==", b"-_")
        except binascii.Error as error:
            raise Unusable("damaged base64") from error
    if type(cell) is int:  # an id, which names a file without its extension
        return str(cell)
    return cell.strip().replace("\\", "/") if isinstance(cell, str) else cell if isinstance(cell, bytes) else None


def name_of_bytes(media: bytes) -> str:
    return hashlib.blake2b(media, digest_size=12).hexdigest()
