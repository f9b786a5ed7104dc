"""The small files beside an image, in a shard or a folder: .txt, .json and .cls."""

import json
from typing import Any

from dali_pipe.errors import InputError
from dali_pipe.sources import text
from dali_pipe.sources.columns import caption_columns, label_columns, pair_columns, texts
from dali_pipe.sources.record import Sample, Scan

CAPTION_SUFFIXES = ("txt", "text", "caption")
SIDECAR_SUFFIXES = frozenset((*CAPTION_SUFFIXES, "json", "cls"))
PACK_FIELD = "daliclip"
PACK_VERSION = 1


def describe(scan: Scan, sample: Sample, sidecars: dict[str, bytes], caption_per_line: bool = False) -> Sample:
    """Fill in captions and labels. The .txt wins over the JSON, unless that has several or a field was asked for."""
    try:
        content = {suffix: text.decode(data, scan.options.encoding) for suffix, data in sidecars.items()}
    except UnicodeError:
        sample.problem = "its text is not UTF-8; name the encoding with --encoding"
        return sample
    written = next((content[suffix] for suffix in CAPTION_SUFFIXES if suffix in content), "")
    sample.captions = texts(written.splitlines() if caption_per_line else written)
    sample.labels = texts(content.get("cls"))
    try:
        fields = json.loads(content.get("json", "{}"), parse_float=str, strict=False)
    except ValueError:
        sample.problem = None if sample.captions else "its .json is not valid JSON"
        return sample
    if isinstance(fields, dict) and fields:
        _take_fields(scan, sample, fields)
    return sample


def _take_fields(scan: Scan, sample: Sample, fields: dict[str, Any]) -> None:
    names = list(fields)
    candidates, all_meant = caption_columns(names, scan.options)
    captions = texts([fields[name] for name in (candidates if all_meant else candidates[:1])])
    asked_for = scan.options.caption_column not in (None, *CAPTION_SUFFIXES)
    if asked_for or not sample.captions or (len(captions) > 1 and sample.captions[0] in captions):
        sample.captions = captions
    if scan.options.label_column or not sample.labels:
        sample.labels = texts([fields[name] for name in label_columns(names, scan.options)[:1]])
    sample.pair_name = next(iter(texts([fields[name] for name in pair_columns(names)])), None)
    if isinstance(packed := fields.get(PACK_FIELD), dict):
        if packed.get("version") != PACK_VERSION:
            raise InputError(f"{scan.path}: packed by a newer daliclip (format {packed.get('version')}). Upgrade.")
        sample.key, sample.media_name = packed["key"], packed["media_id"]
        if not asked_for:
            sample.captions, sample.tokens, sample.tokenized_by = captions, packed["tokens"], packed["tokenizer"]
