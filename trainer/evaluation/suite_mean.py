"""One score for a suite: the weighted mean of each set's main score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainer.evaluation.standard_errors import SUFFIX
from trainer.settings.validation_names import MEAN


class MainScore(NamedTuple):
    name: str
    value: float
    error: float


def main_score(metrics: Mapping[str, Any], lead: str | None) -> MainScore | None:
    """mAP for a multi-label set, top1 for another that has labels, and else the mean recall at 1 of both directions."""
    names = [name for name in (lead, "top1") if name in metrics and not name.endswith("loss")][:1]  # type: ignore[union-attr]
    names = names or [name for name in metrics if name.endswith("_r1")]
    if not names:
        return None
    # The two directions rise and fall together, so their errors do not cancel.
    value, error = (sum(metrics.get(f"{name}{end}", math.nan) for name in names) / len(names) for end in ("", SUFFIX))
    return MainScore(str(names[0]) if len(names) == 1 else "r1", value, error)


def suite_mean(scores: Sequence[MainScore | None], weights: Sequence[float | None]) -> dict[str, float]:
    weighted = [(score, weight or 1.0) for score, weight in zip(scores, weights, strict=True) if score]
    if not (total := sum(weight for _, weight in weighted)):
        return {}
    error = math.hypot(*(score.error * weight for score, weight in weighted))
    return {MEAN: sum(score.value * weight for score, weight in weighted) / total, MEAN + SUFFIX: error / total}
