"""Adding to a batch what its samples are related to: negatives, titles, and images that are queries.

Every batch has the same shape. Where a sample has too few, a stand-in fills the place, and the id
there is `ABSENT`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from dali_pipe.base.errors import Unusable
from dali_pipe.base.hashing import below
from dali_pipe.feed.layout import Layout
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.reader import Draws, Reader
from dali_pipe.index.relations import ABSENT, Relations
from dali_pipe.media.transform import Transform

_NEGATIVE_TEXTS, _NEGATIVE_ROWS = 106, 107


@dataclass(frozen=True)
class RelatedPlan:
    relations: Relations
    # "media" has a row for each of its images, and "text" for each of its texts.
    arrays: Mapping[str, SideArray] = field(default_factory=dict)


class Further(NamedTuple):
    media: list[tuple[Any, int, int]]  # after the samples' own, as the header check gave them
    texts: list[np.ndarray]  # after the samples' captions
    arrays: dict[str, np.ndarray]
    bad: list[tuple[str, str, str]]  # negatives that were left out: the file, the key and the reason


def _some(pool: np.ndarray, count: int, turn: int) -> list[int]:
    chosen = np.roll(pool, -(turn % len(pool)))[:count].tolist() if len(pool) > count else pool.tolist()
    return chosen + [ABSENT] * (count - len(chosen))


class Related:
    def __init__(self, plan: RelatedPlan, layout: Layout, transform: Transform) -> None:
        self._relations, self._arrays, self._layout, self._transform = plan.relations, plan.arrays, layout, transform
        self._reader = Reader(self._relations.rows, with_media="media" not in plan.arrays)

    def _load(self, rows: np.ndarray, is_distrusted: Callable[[int], bool]) -> list[Any]:
        """For each row its cached features, or its checked bytes, or the reason why it has none."""
        if "media" in self._arrays:
            return self._arrays["media"].read(self._relations["images"][rows].tolist())

        def checked(at: int, data: Any) -> Any:
            try:
                return data if isinstance(data, str) else self._transform.check(data, is_distrusted(at))
            except Unusable as reason:
                return str(reason)

        stored = self._reader.read(Draws(rows, rows, rows + 1, np.ones(len(rows), bool)))
        return [checked(at, data) for at, (_, _, data) in enumerate(stored)]

    def problems(self, samples: Sequence[int], is_distrusted: Callable[[int], bool]) -> list[bytes | str]:
        """Why each cannot be trained on, or empty bytes. `is_distrusted` is about its query's image."""
        relations = self._relations
        rows = relations["positives"][list(samples)]
        found: list[bytes | str] = [b""] * len(rows)
        for at, content in enumerate(self._load(rows, is_distrusted) if "media" in self._arrays else ()):
            found[at] = content if isinstance(content, str) else b""
        having = np.flatnonzero((queries := relations["query_rows"][rows]) != ABSENT).tolist()
        for at, content in zip(having, self._load(queries[having], lambda at: is_distrusted(having[at])), strict=True):
            found[at] = f"its query: {content}" if isinstance(content, str) else found[at]
        for at in np.flatnonzero(~relations["is_graded"][rows]).tolist():
            found[at] = cast(str, self._relations.rows.entry(int(rows[at]))[1].roles().grade)
        return found

    def further(
        self, samples: np.ndarray, choices: np.ndarray, keys: np.ndarray, own: list[Any], distrusted: frozenset[int]
    ) -> Further:
        """`choices` are [captions, samples], and `own` the samples' checked media. Further media have further slots."""
        relations, layout, count = self._relations, self._layout, len(samples)
        rows = relations["positives"][samples]
        captions, queries = (
            np.where(choices == ABSENT, ABSENT, relations[name][relations[f"{name}_starts"][rows] + choices.clip(0)])
            for name in ("captions", "queries")
        )
        turns = below(1 << 30, keys[:, None], [_NEGATIVE_TEXTS, _NEGATIVE_ROWS]).tolist()
        negative_texts, negative_rows = [], []
        for row, query, turn in zip(rows.tolist(), queries[0].tolist(), turns, strict=True):
            pool = np.append(relations.listed("negative_rows", row), relations.listed("judged_negatives", query))
            negative_texts.append(_some(relations.listed("negative_texts", row), layout.negative_captions, turn[0]))
            negative_rows.append(_some(pool, layout.negative_media, turn[1]))
        query_rows = relations["query_rows"][rows]
        media_rows = np.vstack([rows, *np.array(negative_rows, np.int64).T, *[query_rows] * layout.has_query_media])
        media, bad = self._media(media_rows.reshape(-1), count, own, distrusted)

        documents = media_rows[: layout.documents]
        titles = np.where(documents == ABSENT, ABSENT, relations["titles"][documents])
        negatives = np.array(negative_texts, np.int64).T
        texts = np.vstack([captions, negatives, *[titles] * layout.has_titles]).ravel()
        arrays = {
            "document_ids": np.where(documents.T[..., None] == ABSENT, ABSENT, relations["documents"][documents.T]),
            "query_ids": np.vstack([queries, negatives]).T[..., None].copy(),
            "has_title": (titles != ABSENT).T.copy(),
            "query_parts": np.stack([relations["has_text"][rows], query_rows != ABSENT], 1),
        }
        for name, array in self._arrays.items():
            arrays[name] = array.stack(
                media if name == "media" else cast(list[bytes], array.read(texts.clip(0).tolist()))
            )
        filler = relations.listed("tokens", 0)[-1:]
        tokens = [filler if text == ABSENT else relations.listed("tokens", text) for text in texts[choices.size :]]
        return Further([] if "media" in self._arrays else media[count:], tokens, arrays, bad)

    def _media(
        self, rows: np.ndarray, count: int, own: list[Any], distrusted: frozenset[int]
    ) -> tuple[list[Any], list[tuple[str, str, str]]]:
        """Makes the rows `ABSENT` that cannot be used."""
        first = 0 if "media" in self._arrays else count
        slots = first + np.flatnonzero(rows[first:] != ABSENT)
        loaded = dict(enumerate(own[:first]))
        loaded |= dict(zip(slots.tolist(), self._load(rows[slots], lambda at: slots[at] in distrusted), strict=True))
        bad = []
        for slot in [slot for slot in slots.tolist() if isinstance(loaded[slot], str)]:
            part, entry = self._relations.rows.entry(int(rows[slot]))
            bad.append((part.file.path, entry.texts().key, f"as a negative: {loaded.pop(slot)}"))
            rows[slot] = ABSENT
        filler = self._transform.check(self._transform.good_file()) if first else loaded[0]
        return [loaded.get(slot, filler) for slot in range(len(rows))], bad
