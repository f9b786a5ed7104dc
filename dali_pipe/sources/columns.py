"""Which column, or JSON field, holds what."""

import ast
import functools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources.record import Sample, Scan, SourceOptions

# Tiers of usual names, without case, spaces or punctuation. The first tier with a match decides.
_FILES = "filepath filename file path"
_IMAGES = (
    f"image img imagepath imgpath imagefile imagefilename imagename imagebytes jpg jpeg png webp {_FILES}",
    "images photo picture",
    "imagepaths imgname imgfile imageid imgid",
)
_AUDIO = (f"audio audiopath audiofile wav flac {_FILES}", "sound clip")
_CAPTIONS = (
    "caption captions",
    "text texts txt sentence sentences",
    "title description alttext alt prompt comment raw",
    "conversations messages captionstr",
)
_QUERIES = ("query queries querytext searchterm searchquery",)
_GRADES = ("relevance grade relevancegrade relevancescore",)
_PERHAPS_GRADES = ("label escilabel score click clicks clicked rating relevant isrelevant",)
_LABELS = ("label labels", "class classname cls", "category tag tags")
_PAIRS = ("pairid",)
# The columns that `mine` writes. The last two are known anywhere, and the others beside both of them.
MINED_COLUMNS = {
    "relevance_column": "relevance",
    "id_column": "document_id",
    "title_column": "document_title",
    "query_media_column": "query_image",
    "negative_caption_column": "negative_captions",
    "negative_media_column": "negative_images",
}
NONE, NO_MEDIA = "none", "found no image or audio column"
_MAX_DEPTH = 100
_ATTRIBUTE = re.compile(r"alt|title|aria-label|data-[a-z-]+")  # MetaCLIP puts the text's origin before it
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMPY_LIST = re.compile(rf"\[(?:{_QUOTED})(?:\s+(?:{_QUOTED}))+]")
_SHARE, _LEAST_SHARE = re.compile(r"(.+):\s*(-?\d*\.?\d+(?:e-?\d+)?)\s*"), 1e-12
_ANSWERERS = ("gpt", "assistant", "model")


@functools.lru_cache(4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _best(names: Sequence[str], tiers: Sequence[str]) -> list[str]:
    for tier in tiers:
        if matching := [name for name in names if plain(name) in tier.split()]:
            return matching
    return []


def _named(names: Sequence[str], wanted: str) -> list[str]:
    return [name for name in names if name == wanted] or [name for name in names if plain(name) == plain(wanted)]


def field_named(fields: dict[str, Any], wanted: str) -> str | None:
    return wanted if wanted in fields else next(iter(_named(list(fields), wanted)), None)


def media_columns(names: Sequence[str], options: SourceOptions) -> list[str]:
    if options.media_column:
        return _named(names, options.media_column)
    return _best(names, _AUDIO + _IMAGES if options.prefer_audio else _IMAGES + _AUDIO)


@functools.cache
def _wanted_captions(given: str) -> dict[str, float | None]:
    """From "alt:0.2,long:0.8", or the same without shares."""
    parts = [(part, _SHARE.fullmatch(part)) for part in given.split(",")]
    return dict((match[1], float(match[2])) if match else (part, None) for part, match in parts)


def check_caption_shares(given: str) -> None:
    shares = list(_wanted_captions(given).values())
    stated = [share for share in shares if share is not None]
    if stated and len(shares) > 1 and (len(stated) < len(shares) or min(stated) < 0 or not 0 < sum(stated) < math.inf):
        raise InputError(f"--caption-column {given}: give every column a share, none below 0 and not all 0")


def absent_captions(given: str, seen: list[str]) -> list[str]:
    """A sample may lack one of several fields, but a whole source does so only if the name is misspelt."""
    return [name for name in _wanted_captions(given) if seen and not (_named(seen, name) or _named(seen, given))]


def take_captions(scan: Scan, sample: Sample, fields: dict[str, Any], columns: Sequence[str]) -> None:
    """A column's share is divided among its texts. One of 0 is drawn only where the others are empty."""
    cells = [texts(fields.get(name)) for name in columns]
    sample.captions, sample.tokens, sample.shares = [text for cell in cells for text in cell], None, ()
    if len(columns) < 2:  # nearly every table's rows
        return
    shares = {plain(name): share for name, share in _wanted_captions(scan.options.caption_column or "").items()}
    if len(shares) > 1 and None not in shares.values():
        of_cells = [max(shares.get(plain(name)) or 0, _LEAST_SHARE) for name in columns]
        sample.shares = [share / len(cell) for share, cell in zip(of_cells, cells, strict=True) for _ in cell]


def caption_columns(
    names: Sequence[str], options: SourceOptions, has_grades: bool = False, are_optional: bool = False
) -> tuple[list[str], bool]:
    """The candidates, and whether all of them are meant, as caption_1 and caption_2 are."""
    if options.caption_column:
        if named := _named(names, options.caption_column):
            return named, False
        wanted = _wanted_captions(options.caption_column)
        named = [name for column in wanted for name in _named(names, column)]
        return (named, True) if len(named) == len(wanted) or (are_optional and options.finds_roles) else ([], False)
    numbered = [name for name in names if re.fullmatch(r"(caption|text|sentence)\d+", plain(name))]
    if numbered:
        return _best(names, _CAPTIONS[:1]) + numbered, True
    usual, queries = _best(names, _CAPTIONS), query_columns(names, options)
    is_plain_caption = _best(usual, _CAPTIONS[:2]) and not has_grades
    return usual if is_plain_caption else queries + usual, False


def query_columns(names: Sequence[str], options: SourceOptions) -> list[str]:
    return _best(names, _QUERIES) if options.finds_roles else []


def role_columns(names: Sequence[str], options: SourceOptions) -> dict[str, list[str]]:
    """By option. One that was given has an empty list if no column has its name."""
    named = {plain(name): name for name in names} if options.finds_roles else {}
    usual = {option: [named[plain(name)]] for option, name in MINED_COLUMNS.items() if plain(name) in named}
    negatives = {option: usual[option] for option in usual if option.startswith("negative")}
    chosen = usual if len(negatives) == 2 else negatives
    if query_columns(names, options) and len(grades := _best(names, _GRADES)) == 1:
        chosen["relevance_column"] = grades
    given = {option: wanted for option in MINED_COLUMNS if (wanted := getattr(options, option))}
    for option, wanted in given.items():
        chosen[option] = _named(names, wanted)[:1] or [of for part in wanted.split(",") for of in _named(names, part)]
    return {option: columns for option, columns in chosen.items() if given.get(option) != NONE}


def label_columns(names: Sequence[str], options: SourceOptions) -> list[str]:
    return _named(names, options.label_column) if options.label_column else _best(names, _LABELS)


def pair_columns(names: Sequence[str]) -> list[str]:
    return _best(names, _PAIRS)


@dataclass(frozen=True)
class Columns:
    media: str | None  # None in a table of texts
    captions: list[str]
    label: str | None
    pair: str | None


def _is_search_log(scan: Scan, names: Sequence[str], captions: list[str]) -> bool:
    options, roles = scan.options, scan.role_columns or {}
    is_certain = bool(roles.get("relevance_column") or roles.get("query_media_column"))
    if options.group_column and (groups := _named(names, options.group_column)):
        if is_certain and groups != captions:
            raise InputError(
                f"{scan.path}: is a search log, whose rows are grouped by their queries, so --group-column does not "
                "apply. --id-column makes several rows one document."
            )
        return options.finds_roles and groups == captions
    are_triplets = "negative_media_column" in roles and _named(captions, "anchor")  # Sentence Transformers' name
    return is_certain or bool(query_columns(captions, options) or are_triplets)


def choose_columns(scan: Scan, names: Sequence[str]) -> Columns:
    path, options = scan.path, scan.options
    scan.used |= {"media_column", "caption_column", "label_column"}

    def refuse(what: str, candidates: list[str], flag: str) -> InputError:
        problem = (
            f"{' and '.join(map(repr, candidates))} could each be the {what}" if candidates else f"found no {what}"
        )
        return InputError(f"{path}: {problem}. The columns are {', '.join(map(repr, names))}. Choose with {flag}.")

    scan.role_columns = role_columns(names, options)
    in_roles = [name for option, columns in scan.role_columns.items() if option != "id_column" for name in columns]
    free = [name for name in names if name not in in_roles]
    media = media_columns(names if options.media_column else free, options)
    has_grades = "relevance_column" in scan.role_columns
    captions, all_meant = caption_columns(names if options.caption_column else free, options, has_grades)
    labels = label_columns(names if options.label_column else free, options)
    if len(media) != (options.media_column != NONE):
        raise refuse(
            "image or audio column", media, "--media-column" + " and --caption-column" * (not captions + labels)
        )
    if options.label_column and len(labels) != 1:
        raise refuse("label column", labels, "--label-column")
    explained = options.id_column, options.group_column, "split"
    unexplained = [name for name in free if name and name not in [*media, *labels, *pair_columns(names), *explained]]
    needs_none = labels or {"title_column", "query_media_column"} & scan.role_columns.keys()
    overlooked = not captions and (options.caption_column or (unexplained and not needs_none))
    if options.caption_column == NONE:
        captions = []
    elif overlooked or (len(captions) > 1 and not all_meant):
        raise refuse(
            "caption column", captions, "--caption-column (or give it 'none')" + ", or --label-column" * (not captions)
        )
    columns = Columns(
        next(iter(media), None), captions, *(next(iter(of), None) for of in (labels, pair_columns(names)))
    )
    if media and _is_search_log(scan, names, captions):
        scan.roles.add("queries")
        unsure = [name for name in _best(free, _GRADES + _PERHAPS_GRADES) if name != options.label_column]
        if unsure and not (has_grades or options.relevance_column):
            raise InputError(
                f"{path}: is a search log, and {' or '.join(map(repr, unsure))} may hold its grades. Choose with "
                "--relevance-column (or give it 'none')."
            )
    roles = {"media": media, "captions": captions, "labels": labels[:1]}
    roles |= {option.removesuffix("_column").replace("_", " "): of for option, of in scan.role_columns.items()}
    roles.pop("id", None)
    scan.understood += " of " + ", ".join(
        f"{role} in {'+'.join(map(repr, in_role))}" for role, in_role in roles.items() if in_role
    )
    chosen = {*media, *captions, columns.label, columns.pair, options.id_column, options.group_column}
    chosen.update(*scan.role_columns.values())
    scan.unused.update(f"column {name[:40]!r}" for name in names[:100] if name and name not in chosen)
    return columns


def texts(value: Any, depth: int = 0) -> list[str]:
    """The non-blank texts in a cell or JSON value."""
    if type(value) is str and value.isascii() and depth <= _MAX_DEPTH:  # nearly all
        return [text] if (text := value.replace("\0", "").strip()) else []
    if depth > _MAX_DEPTH:
        raise Unusable(f"a value nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        if depth and len(value) > 1 and isinstance(value[0], str) and _ATTRIBUTE.fullmatch(value[0]):
            return texts(value[1], depth + 1)
        return [text for item in value for text in texts(item, depth + 1)]
    if isinstance(value, dict):
        if value.get("is_rejected") or value.get("is_precanned"):  # VizWiz's marks
            return []
        if "value" in value or "content" in value:  # a turn of a conversation: only the answers describe
            is_answer = value.get("from", value.get("role", _ANSWERERS[0])) in _ANSWERERS
            return texts(value.get("value", value.get("content")), depth + 1) if is_answer else []
        return texts(next((value[name] for name in ("raw", "caption", "text") if name in value), None), depth + 1)
    if value is None or value != value:  # pandas writes a missing value as NaN
        return []
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).replace("\0", "").strip()
    # JSON can hold half a surrogate pair, which no tokenizer can encode.
    return [text if text.isascii() else text.encode(errors="replace").decode()] if text else []


def unquote_list(cell: str, options: SourceOptions) -> Any:
    """A list of strings that pandas, NumPy or json wrote into one cell; any other cell stays as it is."""
    if options.finds_roles and _NUMPY_LIST.fullmatch(cell):  # Python would join its strings
        cell = f"[{','.join(re.findall(_QUOTED, cell))}]"
    if cell.startswith(("['", '["')) and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # the last two: too deep
                continue
    return cell
