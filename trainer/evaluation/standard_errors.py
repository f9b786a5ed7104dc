"""How much a score would vary over other samples of the same kind. NAME's standard error is reported as NAME_se."""

from collections.abc import Mapping
from typing import Any

import numpy as np

SUFFIX = "_se"


def with_error(name: str, hits: np.ndarray, clusters: np.ndarray | None = None) -> dict[str, float]:
    """The mean. Hits of one cluster, as the captions of one image are, do not count as independent."""
    deviations = hits - hits.mean()
    if clusters is not None:
        deviations = np.bincount(np.unique(clusters, return_inverse=True)[1], deviations)
    return {name: float(hits.mean()), name + SUFFIX: float(np.linalg.norm(deviations) / len(hits))}


def without_errors(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not is_error(name, metrics)}


def is_error(name: str, metrics: Mapping[str, Any]) -> bool:
    return name.endswith(SUFFIX) and name.removesuffix(SUFFIX) in metrics
