"""Searching stored embeddings a piece at a time, in memory that does not grow with them."""

import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs
from dali_pipe.storage.cache import local_copy
from trainer.features.embedding_file import VERSION, StoredArray, files_in, read_archive

_SAME_SCORE = 2e-3  # one image in two batches, in bf16
_PIECE = 1 << 20  # bytes, which stay in the processor's cache between the read and the product
_SCORES_AT_ONCE = 1 << 16
_LEAST_CANDIDATES, _MOST_CANDIDATES = 1 << 12, 1 << 21  # that one pass keeps


class _Part(NamedTuple):
    path: str
    keys: StoredArray
    rows: StoredArray
    about: dict[str, Any]


def _open(path: str, name: str, modality: str) -> _Part:
    try:
        with fs.open_file(path) as file:
            arrays, about = read_archive(file)
        part = _Part(path, arrays["key"], arrays["text" if arrays.keys() == {"key", "text"} else modality], about)
        (count, _), kinds = part.rows.shape, (part.keys.dtype.kind, part.rows.dtype)
        if part.keys.shape != (count,) or kinds != ("U", np.float32):
            raise ValueError("its arrays have other shapes or types")
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        cause = f"it has no array {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{name}: is not what `daliclip embed` writes for a model of {modality} ({cause})") from error
    if about.get("version", VERSION) > VERSION:
        raise InputError(f"{name}: written by a newer daliclip (format {about['version']}). Upgrade to open it.")
    return part


class Embeddings:
    def __init__(self, given: str, modality: str) -> None:
        place, self._parts = local_copy(given.rstrip("/")), list[_Part]()
        for path in files_in(place, given):
            part = _open(path, name := given.rstrip("/") + path[len(place) :], modality)
            if not self._parts:
                self.about, self.width = part.about, part.rows.shape[1]
            if (part.about.get("model"), part.rows.shape[1]) != (self.about.get("model"), self.width):
                raise InputError(f"{name}: was embedded by another model than the parts before it")
            self._parts.append(part._replace(about={}))
        self._firsts = np.cumsum([0, *(part.rows.shape[0] for part in self._parts)])

    def _key(self, row: int) -> str:
        path, keys, _, _ = self._parts[at := int(self._firsts.searchsorted(row, "right")) - 1]
        size = keys.dtype.itemsize
        return str(
            np.frombuffer(fs.read_range(path, keys.offset + (row - self._firsts[at]) * size, size), keys.dtype)[0]
        )

    def _scores(self, query: np.ndarray) -> Iterator[np.ndarray]:
        piece = np.empty((_PIECE // (4 * self.width) + 1, self.width), np.float32)
        for part in self._parts:
            with fs.open_file(part.path) as file:
                file.seek(part.rows.offset)
                for left in range(part.rows.shape[0], 0, -_SCORES_AT_ONCE):
                    scores = np.empty(min(left, _SCORES_AT_ONCE), np.float32)
                    for start in range(0, len(scores), len(piece)):
                        file.readinto(rows := piece[: len(scores) - start])  # type: ignore[attr-defined]
                        np.matmul(rows[:, : len(query)], query, out=scores[start : start + len(rows)])
                        if len(query) < self.width:
                            lengths = np.linalg.norm(rows[:, : len(query)], axis=1)
                            scores[start : start + len(rows)] /= lengths.clip(1e-12)
                    yield np.nan_to_num(scores, copy=False, nan=-1)

    def _ranked(self, query: np.ndarray, count: int) -> Iterator[tuple[int, float]]:
        """All rows, the best first. A further pass begins where the candidates of the last have run out."""
        last_row, last_score = -1, np.inf
        while True:
            rows, scores, done, least = np.zeros(0, np.int64), np.zeros(0, np.float32), 0, -np.inf
            for more in self._scores(query):
                at = np.flatnonzero((more > least) & (more <= last_score))
                at, done = at[(more[at] < last_score) | (done + at > last_row)], done + len(more)
                rows, scores = np.append(rows, done - len(more) + at), np.append(scores, more[at])
                if len(rows) > 2 * count:
                    best = np.lexsort((rows, -scores))[:count]
                    rows, scores, least = rows[best], scores[best], scores[best[-1]]
            for at in np.lexsort((rows, -scores))[:count]:
                last_row, last_score = int(rows[at]), float(scores[at])
                yield last_row, last_score
            if len(rows) < count:
                return
            count = max(count, min(8 * count, _MOST_CANDIDATES))

    def nearest(self, query: np.ndarray, top: int) -> list[tuple[str, float]]:
        """Rows of one image count once, though an older file may give several one key. A short query cuts the rows."""
        hits: list[tuple[str, float]] = []
        seen: dict[str, list[float]] = {}
        is_by_key = bool(self.about.get("options", {}).get("id_column"))
        for row, score in self._ranked(query, max(_LEAST_CANDIDATES, 8 * top)):
            key = self._key(row)
            if not any(is_by_key or abs(score - other) < _SAME_SCORE for other in seen.setdefault(key, [])):
                seen[key].append(score)
                hits.append((key, score))
                if len(hits) == top:
                    break
        return hits
