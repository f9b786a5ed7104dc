"""Ranking candidates for queries in chunks, so that the whole score matrix never exists."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.evaluation.standard_errors import with_error
from trainer.runtime.ranks import Ranks

RECALL_DEPTHS = (1, 5, 10)
_SCORES_AT_ONCE = 1 << 24


class Items(NamedTuple):
    """Item i has the embedding `vectors[rows[i]]`. Equal captions share a row, so they tie exactly."""

    vectors: Tensor
    rows: Tensor
    pair_ids: Tensor


class Links:
    """Positives that equal ids cannot express, because a query may match several groups of candidates.

    Query i matches candidate j if `(queries[i], candidates[j])` is one of the `pairs`.
    """

    def __init__(self, queries: Sequence[int], candidates: Sequence[int], pairs: Iterable[tuple[int, int]]) -> None:
        self._queries = queries
        groups, self._group_of = np.unique(candidates, return_inverse=True)
        left, right = np.array(sorted(pairs)).T
        keys, starts = np.unique(left, return_index=True)
        self._groups = len(groups)
        self._linked = dict(zip(keys.tolist(), np.split(groups.searchsorted(right), starts[1:]), strict=True))

    def mask(self, chunk: slice) -> np.ndarray:
        keys = self._queries[chunk]
        by_group = np.zeros((len(keys), self._groups), bool)
        for row, key in zip(by_group, keys, strict=True):
            row[self._linked[key]] = True
        return by_group.take(self._group_of, 1)


def rank_of_first_match(
    queries: Items,
    candidates: Items,
    ranks: Ranks,
    beat: Callable[[], None] = lambda: None,
    links: Links | None = None,
) -> np.ndarray:
    """For each query, how many candidates come before its best positive. Ties go by position, as in a stable sort.

    The positives are those with the query's pair id, unless `links` name them.
    """
    count, device = len(queries.rows), queries.vectors.device
    of_rank = range(count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size)
    size = max(1, _SCORES_AT_ONCE // len(candidates.rows))
    positions = torch.arange(len(candidates.rows), device=device)
    shares_rows = len(candidates.rows) != len(candidates.vectors) or not torch.equal(candidates.rows, positions)
    places = torch.zeros(len(of_rank), dtype=torch.int64, device=device)
    for start in range(of_rank.start, of_rank.stop, size):
        beat()
        chunk = slice(start, min(start + size, of_rank.stop))
        scores = (queries.vectors[queries.rows[chunk]] @ candidates.vectors.T).nan_to_num_(0.0)
        scores = scores[:, candidates.rows] if shares_rows else scores
        if links:
            positive = torch.from_numpy(links.mask(chunk)).to(device)
        else:
            positive = queries.pair_ids[chunk, None] == candidates.pair_ids
        best, where = torch.where(positive, scores, -torch.inf).max(1, keepdim=True)
        ahead = (scores > best).logical_or_((scores == best).logical_and_(positions < where))
        places[start - of_rank.start : chunk.stop - of_rank.start] = ahead.sum(1, dtype=torch.int32)
    return np.concatenate(ranks.gather(places.cpu().numpy()))


def recalls(name: str, places: np.ndarray, images: np.ndarray, suffix: str = "") -> dict[str, float]:
    """`images` says which image or group each query belongs to."""
    scores = (with_error(f"{name}_r{k}{suffix}", places < k, images) for k in RECALL_DEPTHS)
    return {metric: value for score in scores for metric, value in score.items()}
