"""Searching an NPZ of embeddings, a piece at a time."""

import json
import zipfile
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.npz import read_header, stored_at
from trainer.features.embedding_file import VERSION

_SAME_SCORE = 2e-3  # one image in two batches, in bf16
_PIECE = 1 << 20  # bytes, which stay in the processor's cache between the read and the product


class _Array(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Embeddings:
    def __init__(self, path: str, file: BinaryIO, modality: str) -> None:
        self._file = file
        try:
            with zipfile.ZipFile(file) as archive:
                ranked = "text" if {*archive.namelist()} == {"key.npy", "text.npy"} else modality
                self._keys, self._rows = (self._locate(archive, name) for name in ("key", ranked))
                self.about: dict[str, Any] = json.loads(archive.comment or b"{}")
            (count, self.width), kinds = self._rows.shape, (self._keys.dtype.kind, self._rows.dtype)
            if self._keys.shape != (count,) or kinds != ("U", np.float32):
                raise ValueError("its arrays have other shapes or types")
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            cause = str(error).strip("\"'")
            raise InputError(
                f"{path}: is not what `daliclip embed` writes for a model of {modality} ({cause})"
            ) from error
        if self.about.get("version", VERSION) > VERSION:
            raise InputError(
                f"{path}: written by a newer daliclip (format {self.about['version']}). Upgrade to open it."
            )

    def _locate(self, archive: zipfile.ZipFile, name: str) -> _Array:
        member = archive.getinfo(f"{name}.npy")
        self._file.seek(stored_at(self._file, member))
        if member.compress_type != zipfile.ZIP_STORED or (header := read_header(self._file, member))[1]:
            raise ValueError("it has been compressed or transposed")
        return _Array(self._file.tell(), header[0], header[2])

    def _key(self, row: int) -> str:
        self._file.seek(self._keys.offset + row * self._keys.dtype.itemsize)
        return str(np.frombuffer(self._file.read(self._keys.dtype.itemsize), self._keys.dtype)[0])

    def nearest(self, query: np.ndarray, top: int) -> list[tuple[str, float]]:
        """Rows of one image count once, though an older file may give several one key. A short query cuts the rows."""
        scores = np.empty(self._rows.shape[0], np.float32)
        piece = np.empty((_PIECE // (4 * self.width) + 1, self.width), np.float32)
        self._file.seek(self._rows.offset)
        for start in range(0, len(scores), len(piece)):
            rows = piece[: len(scores) - start]
            self._file.readinto(rows)  # type: ignore[attr-defined]
            np.matmul(rows[:, : len(query)], query, out=scores[start : start + len(rows)])
            if len(query) < self.width:
                scores[start : start + len(rows)] /= np.linalg.norm(rows[:, : len(query)], axis=1).clip(1e-12)
        np.nan_to_num(scores, copy=False, nan=-1)
        hits: list[tuple[str, float]] = []
        seen: dict[str, list[float]] = {}
        is_by_key, count = bool(self.about.get("options", {}).get("id_column")), 0
        while len(hits) < top and count < len(scores):
            count = min(len(scores), 8 * max(top, count))
            best = np.sort(np.argpartition(-scores, count - 1)[:count])
            for row in best[np.argsort(-scores[best], kind="stable")].tolist():
                key, score = self._key(row), float(scores[row])
                if not any(is_by_key or abs(score - other) < _SAME_SCORE for other in seen.setdefault(key, [])):
                    seen[key].append(score)
                    hits.append((key, score))
        return hits[:top]
