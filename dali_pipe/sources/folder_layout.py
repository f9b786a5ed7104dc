"""Which of a folder's files describe its samples: shards, a table, or the media files themselves."""

import lzma
import posixpath
import re
import zlib

from dali_pipe.base.errors import InputError
from dali_pipe.sources import shard_scanner
from dali_pipe.sources.folder import sidecars_of_media
from dali_pipe.sources.record import MEDIA_SUFFIXES, open_plain, suffix
from dali_pipe.sources.rows import BASE64
from dali_pipe.sources.shard_notes import NOTES
from dali_pipe.sources.sidecars import CAPTION_FILE
from dali_pipe.sources.splits import split_of_part, wanted_splits
from dali_pipe.sources.text import encoding_of
from dali_pipe.storage import fs

_ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst", ".rec")
_ARRAYS = (".parquet", ".npz", ".arrow")
_TABLES = ("csv", "tsv", "jsonl", "ndjson", "json")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_NOT_ARCHIVES = MEDIA_SUFFIXES | {*_TABLES, "parquet", "npz", "arrow", "idx", "txt", "md", "cls", "xml"}
PART_SUFFIXES = frozenset([*_TABLES, "tar", "tgz", "gz", "rec", "parquet", "npz", "arrow", "zip", "txt"])
_MAY_HOLD_CAPTIONS = {*_TABLES, "txt", "token", "parquet", "gz", "xlsx", "xls"}
_NO_DATA = re.compile(
    r"(.*/)?(readme|licen[sc]e|citation|changelog|nshards|dataset_infos?|state)(\.\w+)?", re.IGNORECASE
)
_CAPTION_FIELD = re.compile(
    r"""(^|["\t,;|])(captions?|texts?|sentences?|title|description|conversations)["\t,;|\r\n]""", re.I
)
_FILE_THEN_WORDS = re.compile(
    r"\.(jpe?g|png|webp|wav|flac|mp3)(#\d+)?[\W]{1,20}[^\W\d]+ [^\W\d]+ [^\W\d]", re.IGNORECASE
)
_FILES_TRIED = 200


def shards_among(names: list[str], folder: str = "") -> list[str]:
    """img2dataset puts a .parquet and a .json of metadata beside each tar, and RecordIO has its .idx."""
    for kinds in (_ARCHIVES, _ARRAYS):
        if chosen := {name for name in names if name.lower().endswith(kinds)}:
            # `datasets` leaves cache-*.arrow beside its data.
            chosen = {name for name in chosen if not re.fullmatch(r"(.*/)?cache-\w+\.arrow", name)}
            unexplained = (name for name in names if name not in chosen and suffix(name) not in _NOT_ARCHIVES)
            return sorted(chosen | {name for name in unexplained if shard_scanner(_head(folder, name, 512))})
    return []


def _head(folder: str, name: str, size: int) -> bytes:
    try:
        with open_plain(fs.join(folder, name), read_ahead=size) as file:
            return file.read(size)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, InputError):
        return b""


def _has_captions(folder: str, name: str) -> bool:
    """From its name and its beginning, since reading every table would be slow."""
    if CAPTION_FILE.search(posixpath.basename(name)) and "annot" not in posixpath.basename(name).lower():
        return True
    head = _head(folder, name, 1 << 16)
    text = head.decode(encoding_of(head), "ignore")
    names_files = re.search(r"\.(jpe?g|png|webp|wav|flac|mp3)|image_?id|file_?name", text, re.IGNORECASE)
    is_coco = '"annotations"' in text or ('"images"' in text and "annotations/" in name and "instances" not in name)
    is_coco = is_coco and not re.search('"(bbox|segmentation|keypoints|category_id)"', text) and "keypoints" not in name
    return suffix(name) == "parquet" or bool(
        names_files and (is_coco or _CAPTION_FIELD.search(text) or _FILE_THEN_WORDS.search(text))
    )


def choose_parts(folder: str, names: list[str], split: str | None) -> list[str]:
    """None, if the folder is read as loose files."""
    beside = sidecars_of_media(names)
    stems = {posixpath.splitext(name)[0] for name in beside}
    sidecars = {name for files in beside.values() for name in files.values()}
    others = [name for name in names if name not in beside and name not in sidecars and not _NO_DATA.fullmatch(name)]
    # An .npz that is named after a picture holds its latents.
    others = [
        name
        for name in others
        if not (
            suffix(name) == "npz"
            and re.sub(r"(_\w+)?\.npz$", "", name) in stems
            or posixpath.splitext(name)[0] in stems
            and suffix(name) == "npz"
        )
    ]
    metadata = [name for name in others if posixpath.basename(name).lower() in _METADATA]
    shards = shards_among(others, folder)
    if shards and (not beside or len(beside) <= len(shards) + 2 and not sidecars):  # a README may have pictures
        return shards
    if metadata:
        return metadata
    if not beside and (shards := [name for name in others if shard_scanner(_head(folder, name, 512))]):
        return shards
    if any(suffix(name) != "json" for name in sidecars):
        return []
    on_top = [name for name in others if "/" not in name and suffix(name) in _TABLES]
    tables = [name for name in on_top if suffix(name) != "json"] or ([] if beside else on_top)
    if not tables and not sidecars:
        candidates = [name for name in others if suffix(name) in _MAY_HOLD_CAPTIONS]
        candidates = sorted(candidates, key=lambda name: name.count("/"))[:_FILES_TRIED]
        tables = [name for name in candidates if _has_captions(folder, name)]
    if not tables and not beside:
        if packed := [
            name for name in others if re.search(r"\.(zip|7z|rar|zst|h5|hdf5|mdb|mds|tfrecords?(-.*)?)$", name)
        ]:
            return packed  # read, or refused by name
        raise InputError(f"{folder}: holds no shards, tables, images or audio")
    return _one_table(folder, tables, split)


def _one_table(folder: str, tables: list[str], split: str | None) -> list[str]:
    named = [split_of_part(name) for name in tables]
    if split and len(tables) > 1 and all(named):
        wanted = wanted_splits(split) or set(filter(None, named))
        if all(named.count(name) <= 1 for name in wanted):
            return [
                name
                for name, table_split in zip(tables, named, strict=True)
                if table_split in wanted or not wanted <= set(named)
            ]
    if len(tables) > 1:
        encoded = [name for name in tables[:10] if BASE64.search(_head(folder, name, 4096).decode(errors="ignore"))]
        raise InputError(
            f"{folder}: holds several tables ({', '.join(tables[:10])}). Name the one you mean"
            + (
                f", or end the source in '#{'train' if 'train' in named else named[0]}'."
                if all(named) and len(set(named)) == len(named)
                else "."
            )
            + (
                f" {encoded[0]} has pictures as base64: join them with their captions into one table."
                if encoded
                else ""
            )
        )
    return tables


def passed_over(names: list[str], chosen: list[str]) -> list[str]:
    beside = sidecars_of_media(names)
    if chosen:  # a table names media itself, and shards need none
        used = {*chosen, *(beside if not chosen[0].endswith(_ARCHIVES) else ())}
    else:
        used = {*beside, *(name for files in beside.values() for name in files.values())}
    return [name for name in names if name not in used and not _NO_DATA.fullmatch(name) and not name.endswith(NOTES)]
