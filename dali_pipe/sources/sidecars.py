"""The small files beside an image, in a shard or a folder: .txt, .json and .cls."""

import re
from typing import Any, NamedTuple

from dali_pipe.base import format_1
from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources import text
from dali_pipe.sources.columns import caption_columns, label_columns, pair_columns, query_columns, take_captions, texts
from dali_pipe.sources.record import Roles, Sample, Scan
from dali_pipe.sources.roles import grade_of

CAPTION_SUFFIXES = ("txt", "text", "caption")
SIDECAR_SUFFIXES = frozenset((*CAPTION_SUFFIXES, "json", "cls"))
CAPTION_FILE = re.compile(r"caption|token|descri|sentence|annot", re.IGNORECASE)  # by its name
PACK_FIELD = "daliclip"
PACK_VERSION = 1


def describe(scan: Scan, sample: Sample, sidecars: dict[str, bytes | str], caption_per_line: bool = False) -> Sample:
    """Fill in captions and labels. The .txt wins over the JSON, unless that has several or a field was asked for.

    In place of a sidecar's bytes, a string says why there are none.
    """
    fields: dict[str, Any] = {}
    try:
        content = {suffix: _decode(scan, suffix, data) for suffix, data in sidecars.items()}
        written = content.get("txt", content.get("text", content.get("caption", "")))
        sample.captions = texts(written.splitlines() if caption_per_line else written)
        sample.labels = texts(content["cls"]) if "cls" in content else []
        if "json" in content and (fields := _parse_fields(sample, content["json"])):
            fields = _take_fields(scan, sample, fields)
        if "," in (scan.options.caption_column or "") and scan.options.finds_roles:  # files and fields may be mixed
            files = {suffix: content[suffix] for suffix in CAPTION_SUFFIXES if suffix in content}
            cells = fields | {suffix: of.splitlines() if caption_per_line else of for suffix, of in files.items()}
            take_captions(scan, sample, cells, caption_columns(list(cells), scan.options, are_optional=True)[0])
    except Unusable as reason:
        sample.problem = str(reason)
    if scan.options.caption_column == "none":
        sample.captions = []
    if scan.options.caption_column or scan.options.label_column:
        _note_columns(scan, [*fields], [*sidecars])
    fields.pop(PACK_FIELD, None)
    sample.fields = fields
    return sample


def _decode(scan: Scan, suffix: str, data: bytes | str) -> str:
    if isinstance(data, str):
        raise Unusable(f"its .{suffix} is {data}")
    scan.used.add("encoding")
    named = scan.options.encoding or (format_1.sidecar_encoding(data) if scan.options.is_format_1 else None)
    try:
        content = text.decode(data, named)
    except UnicodeError:
        scan.texts["other"] += 1
        raise Unusable("its text is not UTF-8; name the encoding with --encoding") from None
    scan.texts["ascii" if data.isascii() else "unicode"] += 1
    return content


def _parse_fields(sample: Sample, content: str) -> dict[str, Any]:
    try:
        fields = text.parse_json(content)
    except ValueError:
        sample.problem = None if sample.captions else "its .json is not valid JSON"
        return {}
    return fields if isinstance(fields, dict) else {}


def _note_columns(scan: Scan, fields: list[str], suffixes: list[str]) -> None:
    options, present = scan.options, [suffix for suffix in suffixes if suffix != "json"] + fields
    if wanted := options.caption_column:
        is_present = wanted == "none" or (wanted in CAPTION_SUFFIXES and wanted in suffixes)
        names = present if "," in wanted and options.finds_roles else fields
        found = caption_columns(names, options, are_optional=True)[0]
        scan.note_column("caption_column", is_present or bool(found), present)
        scan.caption_fields.update(found)
    if wanted := options.label_column:
        is_present = wanted == "cls" and wanted in suffixes
        scan.note_column("label_column", is_present or bool(label_columns(fields, options)), present)


class _FieldRoles(NamedTuple):
    captions: list[str]
    rivals: list[str]  # where a query is one of several fields that could be the caption
    label: list[str]
    pair: list[str]


def _field_roles(scan: Scan, names: tuple[str, ...]) -> _FieldRoles:
    if (known := scan.field_roles.get(names)) is None:
        candidates, all_meant = caption_columns(names, scan.options)
        are_rivals = len(candidates) > 1 and not all_meant and query_columns(candidates, scan.options)
        others = label_columns(names, scan.options)[:1], pair_columns(names)
        known = _FieldRoles(candidates if all_meant else candidates[:1], candidates if are_rivals else [], *others)
        if len(scan.field_roles) < 256:
            scan.field_roles[names] = known
    return known


def _take_fields(scan: Scan, sample: Sample, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns them, with those that a packed sample had in its source."""
    packed, options = fields.get(PACK_FIELD), scan.options
    everything = fields | packed.get("fields", {}) if isinstance(packed, dict) else fields
    if options.caption_column or options.label_column:
        chosen = {*caption_columns(list(everything), options)[0]} if options.caption_column else set()
        chosen |= {*label_columns(list(everything), options)} if options.label_column else set()
        fields = {name: everything[name] for name in everything if name in chosen} | fields
    roles = _field_roles(scan, tuple(fields))
    if roles.rivals and not sample.captions:
        named = " and ".join(map(repr, roles.rivals))
        raise InputError(f"{scan.path}: the fields {named} could each be the caption. Choose with --caption-column.")
    captions = [text for name in roles.captions for text in texts(fields[name], 1)]
    asked_for = options.caption_column is not None and options.caption_column not in CAPTION_SUFFIXES
    if asked_for or not sample.captions or (len(captions) > 1 and sample.captions[0] in captions):
        sample.captions = captions
    wanted = options.label_column
    if not sample.labels or (wanted and (roles.label or wanted != "cls")):
        sample.labels = texts(fields[roles.label[0]], 1) if roles.label else []
    sample.pair_name = next(iter(texts([fields[name] for name in roles.pair])), None) if roles.pair else None
    if isinstance(packed, dict):
        if packed.get("version") != PACK_VERSION:
            raise InputError(f"{scan.path}: packed by a newer daliclip (format {packed.get('version')}). Upgrade.")
        sample.key, sample.media_name = str(packed["key"]), packed["media_id"]
        if not asked_for:
            sample.captions, sample.shares = texts(fields.get("captions")), list(map(float, packed.get("shares", ())))
            sample.tokens, sample.tokenized_by = packed["tokens"], packed["tokenizer"]
        sample.split, sample.origin = packed.get("split"), packed.get("origin")
        if packed.get("roles"):
            sample.roles = (stored := Roles(**packed["roles"]))._replace(grade=grade_of(stored.grade))
            scan.roles.update(packed["part_has"])
    return everything
