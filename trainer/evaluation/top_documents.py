"""Each query's best documents, from a corpus that passes by once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 23


class Hits(NamedTuple):
    """By query, and then best first."""

    queries: np.ndarray
    scores: np.ndarray
    documents: np.ndarray
    keys: np.ndarray

    def take(self, rows: np.ndarray) -> "Hits":
        return Hits(*(column[rows] for column in self))

    def places(self) -> np.ndarray:
        return np.arange(len(self.queries)) - self.queries.searchsorted(self.queries)


def best_of(parts: Sequence[Hits], depth: int) -> Hits:
    """A document counts once, with its best row. As in trec_eval, of equal scores the greater key comes first."""
    hits = Hits(*map(np.concatenate, zip(*parts, strict=True)))
    hits = hits.take(np.lexsort((-np.unique(hits.keys, return_inverse=True)[1], -hits.scores, hits.queries)))
    documents, numbers = np.unique(hits.documents, return_inverse=True)
    hits = hits.take(np.sort(np.unique(hits.queries * len(documents) + numbers, return_index=True)[1]))
    return hits.take(hits.places() < depth)


class TopDocuments:
    def __init__(self, queries: Tensor, depth: int) -> None:
        self._queries, self._depth = queries, depth
        self._least = torch.full((len(queries),), -torch.inf, device=queries.device)  # that can still get in
        self.hits = Hits(*(np.empty(0, kind) for kind in (np.int64, np.float32, np.int64, object)))

    def add(self, vectors: Tensor, documents: np.ndarray, keys: np.ndarray) -> None:
        parts, height = [self.hits], max(1, _SCORES_AT_ONCE // len(vectors))
        enough = min(
            len(vectors), self._depth + len(documents) - len(np.unique(documents))
        )  # rows, for so many documents
        for start in range(0, len(self._queries), height):
            scores = (self._queries[start : start + height] @ vectors.T).nan_to_num_(-1.0)
            least = torch.maximum(self._least[start : start + height], scores.topk(enough).values[:, -1])
            rows, columns = (scores >= least[:, None]).nonzero().T
            found, rows, columns = (part.cpu().numpy() for part in (scores[rows, columns], rows, columns))
            parts.append(best_of([Hits(start + rows, found, documents[columns], keys[columns])], self._depth))
        self.hits = best_of(parts, self._depth)
        last = self.hits.take(self.hits.places() == self._depth - 1)
        self._least[torch.from_numpy(last.queries)] = torch.from_numpy(last.scores).to(self._least)
