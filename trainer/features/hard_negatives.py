"""Choosing the candidates that a model likes best, of those that are surely wrong."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 24


def hardest(
    anchors: Tensor,
    ceilings: Tensor,
    candidates: Tensor,
    names: np.ndarray,
    is_true: Callable[[int, np.ndarray], np.ndarray],
    count: int,
) -> Iterator[np.ndarray]:
    """For each anchor, candidates of distinct `names` that score below its ceiling and are not known to be true."""
    height = max(1, _SCORES_AT_ONCE // len(candidates))
    for start in range(0, len(anchors), height):
        scores = anchors[start : start + height] @ candidates.T
        scores.masked_fill_(scores >= ceilings[start : start + height, None], -torch.inf)
        tops = (part.cpu().numpy() for part in scores.topk(min(len(candidates), 4 * count + 16)))
        for at, (best, places) in enumerate(zip(*tops, strict=True)):
            while True:
                found = places[best > -np.inf]
                found = found[~is_true(start + at, found)]
                found = found[np.sort(np.unique(names[found], return_index=True)[1])]
                if len(found) >= count or best[-1] == -np.inf or len(places) == len(candidates):
                    break
                best, places = (part.cpu().numpy() for part in scores[at].topk(min(len(candidates), 8 * len(places))))
            yield found[:count]
