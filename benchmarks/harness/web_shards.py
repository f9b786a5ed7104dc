"""Made-up shards laid out as img2dataset writes DataComp's, with captions as varied as the web's."""

import functools
import io
import json
import tarfile
import zlib
from pathlib import Path

import numpy as np

from benchmarks.harness.photos import photo
from dali_pipe.index.indexing import files_of, make_indexer
from dali_pipe.sources.discover import discover
from trainer.models.open_clip.files import clip_tokenizer

_FOREIGN = ["café", "Größe", "\u2013", "\u2019s", "новый", "猫", "®", "&amp;"]


@functools.cache
def _words() -> np.ndarray:
    """The most frequent first."""
    return np.array([token[:-4] for token in clip_tokenizer().encoder if token.endswith("</w>") and token.isascii()])


def web_captions(count: int, seed: int) -> list[str]:
    """Ten words on average, by Zipf's law. One word in twenty is new, and one caption in eight is not plain ASCII."""
    chance, words = np.random.default_rng(seed), _words()[190:]
    lengths = 3 + chance.poisson(7, count)
    drawn = words[(len(words) ** chance.random(lengths.sum())).astype(int) - 1].tolist()
    for at in np.flatnonzero(chance.random(len(drawn)) < 0.05):
        drawn[at] = f"{drawn[at].title()}{chance.choice(words)}-{chance.integers(10_000)}"
    for at in np.flatnonzero(chance.random(len(drawn)) < 0.0133):
        drawn[at] = _FOREIGN[at % len(_FOREIGN)]
    return [" ".join(drawn[end - length : end]) for end, length in zip(lengths.cumsum(), lengths, strict=True)]


def write_web_shard(path: Path, number: int, count: int, side: int, with_json: bool = True) -> Path:
    """Each member has an extended header for its time, as the webdataset library writes it."""
    chance, image = np.random.default_rng(number), photo(number, side)
    with tarfile.open(path, "w") as archive:
        for at, caption in enumerate(web_captions(count, number)):
            key, (width, height) = f"{number:08d}{at:04d}", chance.integers(200, 2000, 2).tolist()
            fields: dict[str, object] = {"uid": chance.bytes(16).hex(), "face_bboxes": [], "caption": caption}
            fields |= {"url": f"https://example.com/{chance.bytes(24).hex()}.jpg", "key": key, "status": "success"}
            fields |= {"error_message": None, "width": side, "height": side, "original_width": width}
            fields |= {"original_height": height, "exif": "{}", "sha256": chance.bytes(32).hex()}
            members = {"jpg": image + key.encode(), "json": json.dumps(fields, indent=4).encode() * with_json}
            for suffix, data in (members | {"txt": caption.encode()}).items():
                if data:
                    member = tarfile.TarInfo(f"{key}.{suffix}")
                    member.size, member.mtime = len(data), 1.7e9 + 0.5
                    archive.addfile(member, io.BytesIO(data))
    return path


def write_many_shards(folder: Path, shards: int, count: int) -> None:
    """With tiny images, and quickly: each is the first with another number in its keys, fields and images.

    Ten neighbours share a `group`, and one image in a thousand is in every shard.
    """

    def mark(shard: int) -> bytes:
        return f"{shard:05d}{99_999 - shard:05d}".encode()  # the same sum of digits keeps the headers' checksums

    image, first = photo(0, 8), io.BytesIO()
    with tarfile.open(fileobj=first, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for at, caption in enumerate(web_captions(count, 0)):
            key = f"{mark(0).decode()}{at:05d}"
            fields = {
                "caption": caption,
                "uid": f"{zlib.crc32(key.encode()):08x}{key}".ljust(32, "a"),
                "group": key[:-1],
            }
            members = {"jpg": image + (key if at % 1000 else str(at)).encode(), "json": json.dumps(fields).encode()}
            for suffix, data in members.items():
                (member := tarfile.TarInfo(f"{key}.{suffix}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        if not (path := folder / f"{shard:05d}.tar").exists():
            path.write_bytes(first.getvalue().replace(mark(0), mark(shard)))


def link_indexes(source: str, cache: Path) -> None:
    """For a source whose files are links to one file."""
    indexer, (first, *others) = make_indexer(clip_tokenizer(), None, cache), discover(source).parts
    indexer.build(first, lookup := indexer.look_up(first))
    for part in others:
        for real, link in zip(*(files_of(indexer.path(of, lookup))[1:] for of in (first, part)), strict=True):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(real)
