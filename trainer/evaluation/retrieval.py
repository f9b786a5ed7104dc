"""Ranking candidates for queries in chunks, so that the whole score matrix never exists."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.ranks import Ranks

_SCORES_AT_ONCE = 1 << 24


class Items(NamedTuple):
    """Item i has the embedding `vectors[rows[i]]`. Equal captions share a row, so they tie exactly."""

    vectors: Tensor
    rows: Tensor
    pair_ids: Tensor


def rank_of_first_match(
    queries: Items, candidates: Items, ranks: Ranks, beat: Callable[[], None] = lambda: None
) -> np.ndarray:
    """For each query, how many candidates come before its best positive. Ties go by position, as in a stable sort."""
    count, device = len(queries.rows), queries.vectors.device
    own = range(count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size)
    size = max(1, _SCORES_AT_ONCE // len(candidates.rows))
    positions = torch.arange(len(candidates.rows), device=device)
    shares_rows = len(candidates.rows) != len(candidates.vectors) or not torch.equal(candidates.rows, positions)
    found = torch.zeros(len(own), dtype=torch.int64, device=device)
    for start in range(own.start, own.stop, size):
        beat()
        chunk = slice(start, min(start + size, own.stop))
        scores = (queries.vectors[queries.rows[chunk]] @ candidates.vectors.T).nan_to_num_(0.0)
        scores = scores[:, candidates.rows] if shares_rows else scores
        positive = queries.pair_ids[chunk, None] == candidates.pair_ids
        best, where = torch.where(positive, scores, -torch.inf).max(1, keepdim=True)
        ahead = (scores > best).logical_or_((scores == best).logical_and_(positions < where))
        found[start - own.start : chunk.stop - own.start] = ahead.sum(1, dtype=torch.int32)
    return np.concatenate(ranks.gather(found.cpu().numpy()))


def recalls(name: str, places: np.ndarray) -> dict[str, float]:
    return {f"{name}_r{k}": float((places < k).mean()) for k in (1, 5, 10)}
