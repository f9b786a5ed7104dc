"""Writing any source as validated, pre-tokenized WebDataset shards."""

import functools
import io
import itertools
import json
import logging
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import forked_pool, on_inherited, usable_cores
from dali_pipe.base.progress import check_room, in_bytes, progress
from dali_pipe.base.team import ALONE
from dali_pipe.feed.feed import BadSample, describe_sample
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import rows_of
from dali_pipe.index.metadata import CONTENT, IMAGE, OURS, SPLIT
from dali_pipe.index.reader import Reader, Stored
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.media.header_check import plain_size
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.sources.record import Declared, content_id
from dali_pipe.sources.shard_notes import PACKED_CLASSES
from dali_pipe.sources.sidecars import PACK_FIELD, PACK_VERSION
from dali_pipe.sources.splits import NONE, split_of_part
from dali_pipe.sources.text import MAX_TEXT, parse_json
from dali_pipe.storage import fs
from dali_pipe.storage.credentials import redacted
from dali_pipe.storage.fs import read_whole
from dali_pipe.storage.transfer import output_file, remove
from dali_pipe.tools.verify import Verified, verify

log = logging.getLogger("daliclip")
_CHUNK = 64
_AUDIO_SUFFIXES = {b"fLaC": "flac", b"OggS": "ogg", b"RIFF": "wav", b"RF64": "wav"}
_SUFFIXES = {b"\xff": "jpg", b"\x89": "png", b"R": "webp"}


def usual_suffix(data: bytes) -> str:
    """A guess. Files are decoded by their content."""
    is_webp = data[8:12] == b"WEBP"
    return "webp" if is_webp else _AUDIO_SUFFIXES.get(data[:4]) or _SUFFIXES.get(data[:1], "img")


@dataclass(frozen=True)
class Packer:
    """Shard n holds the usable samples of the nth stretch of the source, so shards are independent of each other."""

    dataset: Dataset
    folder: Path | str  # or a URL
    transform: ImageTransform  # for its pixel limit, and to undo the normalisation of ready-made floats
    shard_size: int
    shorter_side: int | None
    quality: int
    tokenizer: Tokenizer

    def run(self, workers: int | None = None) -> tuple[int, int]:
        """Write the shards that are missing. Returns how many samples were packed, and how many left out."""
        shards = range(-(-len(self.dataset) // self.shard_size))
        self.dataset.metadata_files(self.tokenizer)
        self._claim_folder(shards, workers)
        self._write_classes()
        reports = fs.stat_all(list(map(self._report_path, shards)))
        missing = [number for number in shards if not reports[number]]
        self._for_each(Packer.write_shard, missing, "packing", workers, lambda: self._check_room(missing))
        bad = sum(len(read_whole(self._report_path(number)).splitlines()) for number in shards)
        return len(self.dataset) - bad, bad

    def _write_classes(self) -> None:
        """Which the packed samples' labels alone may not tell."""
        classes = self.dataset.classes()
        if classes.column_of and not classes.is_pooled and not classes.are_unnamed:
            labels = {column: label for label, column in classes.column_of.items()}
            names = [labels.get(column, name) for column, name in enumerate(classes.names)]
            declared = Declared(names, classes.templates, classes.is_multilabel, classes.words)
            if len(content := json.dumps(declared._asdict()).encode()) <= MAX_TEXT:
                with output_file(f"{self.folder}/{PACKED_CLASSES}") as file:
                    file.write(content)

    def _for_each(
        self,
        work: Callable[["Packer", int], None],
        shards: list[int],
        title: str,
        workers: int | None,
        after_first: Callable[[], None] = lambda: None,
    ) -> None:
        with forked_pool(workers or usable_cores(), self) as pool:
            done = pool.map(on_inherited, itertools.repeat(work), shards)
            with progress(ALONE, title, len(shards), " shards") as advance:
                for at, _ in enumerate(done):
                    advance(1)
                    if not at:
                        after_first()

    def _check_room(self, shards: list[int]) -> None:
        """Only the first shard tells how large they come out."""
        stats = fs.stat_all(list(map(self._shard_path, shards)))
        if stats[0] and (needed := stats[0].size * stats.count(None)):
            doing = f"packing {stats.count(None):,} more shards"
            log.info(f"{doing} takes about {in_bytes(needed)} in {self.folder}")
            if not fs.is_remote(str(self.folder)):
                check_room(Path(self.folder).expanduser(), needed, doing, "Make room, or choose another --output.")

    @functools.cached_property
    def _keeps_fields(self) -> bool:
        """A folder that was begun without them is finished so, unless that would lose the splits."""
        earlier = _read_plan(f"{self.folder}/pack.json")
        return earlier is None or "fields" in earlier or bool(self.dataset.mixed_splits())

    @functools.cached_property
    def _splits_by_name(self) -> dict[str, str | None]:
        paths = [part.file.path for part in self.dataset.parts]
        root = posixpath.commonprefix(paths).rpartition("/")[0]
        return {path: split_of_part(path[len(root) :]) for path in paths}

    def _shard_path(self, number: int) -> str:
        return f"{self.folder}/{number:06d}.tar"

    def _report_path(self, number: int) -> str:
        return f"{self.folder}/left-out/{number:06d}.jsonl"

    def _claim_folder(self, shards: range, workers: int | None) -> None:
        settings = {"shard_size": self.shard_size, "shorter_side": self.shorter_side, "quality": self.quality}
        plan = {
            "version": PACK_VERSION,
            "source": self.dataset.fingerprint,
            "max_pixels": self.transform.max_pixels,
            **settings,
            **({"pixel_range": list(self.transform.pixel_range)} if self.transform.pixel_range else {}),
            **({"fields": True} if self._keeps_fields else {}),
        }
        path, present = f"{self.folder}/pack.json", set(fs.children(str(self.folder)))
        earlier = _read_plan(path)
        media = digest(self.dataset.media_stamp(), self.transform.mean, self.transform.std)
        same_media = earlier is not None and earlier.pop("media", None) == media
        if earlier is not None and earlier != plan:
            raise self._refusal()
        if earlier is None and present:
            raise InputError(f"{self.folder}: is not empty. Choose another --output.")
        if earlier is not None and not same_media:  # copied, touched or rewritten: only the content can tell
            done = [number for number in shards if f"{number:06d}.tar" in present]
            self._for_each(Packer.check_shard, done, "comparing", workers)
        with output_file(path) as file:
            file.write(json.dumps(plan | {"media": media}).encode())
        for report in fs.children(f"{self.folder}/left-out"):  # a shard that was deleted is packed again
            if report.endswith(".jsonl") and report.replace(".jsonl", ".tar") not in present:
                remove(f"{self.folder}/left-out/{report}")

    def _refusal(self) -> InputError:
        return InputError(f"{self.folder}: was packed from other data or with other settings. Choose another --output.")

    def check_shard(self, number: int) -> None:
        path = self._shard_path(number)
        try:
            with fs.open_file(path) as content, tarfile.open(fileobj=content) as archive:
                packed = ((member.name, file.read()) for member in archive if (file := archive.extractfile(member)))
                if any(old != new for old, new in itertools.zip_longest(packed, self._shard_members(number, []))):
                    raise self._refusal()
        except tarfile.TarError as error:
            raise InputError(f"{path}: damaged or cut short: {error}. Delete it, and it is packed again.") from error

    def write_shard(self, number: int) -> None:
        bad: list[BadSample] = []
        path = self._shard_path(number)
        with output_file(path) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
            for name, data in self._shard_members(number, bad):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
            is_empty = not archive.offset
        if is_empty:
            remove(path)
        with output_file(self._report_path(number)) as file:  # last, because it marks the shard as done
            file.writelines(json.dumps(item._asdict()).encode() + b"\n" for item in bad)

    def _shard_members(self, number: int, bad: list[BadSample]) -> Iterator[tuple[str, bytes]]:
        samples = range(len(self.dataset))[number * self.shard_size : (number + 1) * self.shard_size]
        reader, needs_captions = Reader(self.dataset), self.dataset.total("captioned") > 0
        rows = rows_of(self.dataset, self.dataset.in_whole(samples.start, samples.stop))
        for start in samples[::_CHUNK]:
            for sample, stored in enumerate(reader.read_range(start, min(start + _CHUNK, samples.stop)), start):
                result, row = verify(stored, self.transform, needs_captions), next(rows)
                if isinstance(result, BadSample):
                    bad.append(result)
                    continue
                for suffix, data in self._members(sample, stored, result, row).items():
                    yield f"{sample:012d}.{suffix}", data
        if 10 * len(unranged := [left_out for left_out in bad if "--pixel-range" in left_out.reason]) >= len(samples):
            raise InputError(": ".join(unranged[0]))

    def _members(self, sample: int, stored: Stored, verified: Verified, row: dict[str, Any]) -> dict[str, bytes]:
        part, entry, data = stored
        assert not isinstance(data, str)
        info = describe_sample(self.dataset, sample, part, entry)
        notes = {"version": PACK_VERSION, "key": info.key, "media_id": str(info.media_id) if entry.media_id else None}
        notes |= {"tokenizer": self.dataset.tokenizer_fingerprint, "tokens": info.tokens}
        notes |= {"shares": shares} if (shares := entry.texts().shares) else {}
        if self._keeps_fields:
            split = row[SPLIT] if row[SPLIT] not in ("", NONE) else self._splits_by_name.get(part.file.path)
            notes |= {"split": split, "origin": [row[IMAGE], row[CONTENT] or content_id(data)]}
            notes["fields"] = {
                name: redacted(cell) for name, cell in row.items() if name not in OURS and cell is not None
            }
        if part.summary.findings.roles:
            if (roles := entry.roles()).query_media or roles.negative_media:
                raise InputError(
                    f"{part.file.path}: a packed sample has one image, so its negative or query images would be lost. "
                    "Train on this table, or pack it with --negative-media-column none."
                )
            notes |= {"roles": roles._replace(tokens=())._asdict(), "part_has": part.summary.findings.roles}
        fields = {"captions": info.captions, "labels": info.labels, PACK_FIELD: notes}
        fields |= {"pair_id": str(info.pair_id)} if entry.pair_id else {}
        members = self._media(bytes(data), verified, part.file.path) | {"json": json.dumps(fields).encode()}
        return members | ({"txt": info.captions[0].encode()} if info.captions else {})

    def _media(self, data: bytes, verified: Verified, origin: str) -> dict[str, bytes]:
        image = verified.content
        if image is None:
            return {_AUDIO_SUFFIXES.get(data[:4], "mp3"): data}
        if isinstance(image, np.ndarray):
            pixels = image.transpose(1, 2, 0) * self.transform.std + self.transform.mean
            if pixels.min() < -0.01 or pixels.max() > 1.01:
                raise InputError(
                    f"{origin}: its floats are not normalised as --model's are, so they cannot become images"
                )
            image, data = Image.fromarray(np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)), b""
        encoded = io.BytesIO()
        if self.shorter_side and min(image.size) > self.shorter_side:
            width, height = (round(side * self.shorter_side / min(image.size)) for side in image.size)
            image.resize((width, height), Image.Resampling.BICUBIC).save(encoded, "JPEG", quality=self.quality)
            return {"jpg": encoded.getvalue()}
        if plain_size(data):
            return {_SUFFIXES[data[:1]]: data}
        image.save(encoded, "PNG")
        return {"png": encoded.getvalue()}


def _read_plan(path: str) -> dict[str, object] | None:
    """None if there is none, or if the file is not ours."""
    try:
        plan = parse_json(read_whole(path, MAX_TEXT).decode())
    except (FileNotFoundError, ValueError, Unusable):
        return None
    return plan if isinstance(plan, dict) else None
