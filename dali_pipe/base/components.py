"""Connected components of a graph that is given as arrays."""

import numpy as np


def components(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each node, the least node that it is connected with. `left[i]` and `right[i]` are joined."""
    least = np.arange(count)
    while (open_edges := least[left] != least[right]).any():
        left, right = left[open_edges], right[open_edges]
        ends = least[left], least[right]
        np.minimum.at(least, np.maximum(*ends), np.minimum(*ends))
        while not np.array_equal(further := least[least], least):
            least = further
    return least
