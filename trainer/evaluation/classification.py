"""Accuracy, mean average precision and mean ROC AUC, defined as scikit-learn defines them."""

from collections.abc import Iterable, Sequence

import numpy as np

from trainer.evaluation.standard_errors import SUFFIX, with_error

_RESAMPLES = 40


def accuracies(places: np.ndarray, truths: Sequence[tuple[int, int]] | np.ndarray) -> dict[str, float]:
    """`places` say how many classes come before each sample's best true one. `truths` are (sample, class)."""
    samples, classes = np.array(truths).T
    hits, counts = np.bincount(classes, places[samples] == 0), np.bincount(classes)
    recalls, counts = hits[counts > 0] / counts[counts > 0], counts[counts > 0]
    error = np.sqrt((recalls * (1 - recalls) / counts).sum()) / len(counts)
    per_class = {"mean_per_class": float(recalls.mean()), f"mean_per_class{SUFFIX}": float(error)}
    return with_error("top1", places < 1) | with_error("top5", places < 5) | per_class


def _curves(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of weights: true and false positives at each threshold, strictest first, starting at none."""
    order = np.argsort(-scores, kind="stable")
    last_of_ties, weights = np.append(np.diff(scores[order]) != 0, True), weights[:, order]
    hits, taken = (np.cumsum(each, 1)[:, last_of_ties] for each in (weights * truth[order], weights))
    return np.pad(hits, ((0, 0), (1, 0))), np.pad(taken - hits, ((0, 0), (1, 0)))


def ranking_metrics(columns: Iterable[tuple[np.ndarray, np.ndarray]], samples: int) -> dict[str, float]:
    """`columns` are each class's scores and truths. One with no positives has AP 0; with one kind of label, no AUC."""
    # The Bayesian bootstrap, which unlike the usual one never leaves a rare class without its positives.
    weights = np.vstack([np.ones(samples), np.random.default_rng(0).exponential(size=(_RESAMPLES, samples))])
    precisions, areas = [], []
    for scores, truth in columns:
        hits, misses = _curves(scores, truth, weights)
        gains = np.diff(hits) * hits[:, 1:] / (hits + misses)[:, 1:]
        precisions.append(gains.sum(1) / (hits[:, -1] if truth.any() else 1))
        if truth.any() and not truth.all():
            areas.append(np.trapezoid(hits, misses) / (hits[:, -1] * misses[:, -1]))
    metrics: dict[str, float] = {}
    for name, of_classes in (("map", precisions), ("mauc", areas or [np.full(3, np.nan)])):
        whole, *resampled = np.mean(of_classes, 0)
        metrics |= {name: float(whole), name + SUFFIX: float(np.std(resampled, ddof=1))}
    return metrics


def classification_metrics(scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Both are [samples, classes]. Any of a sample's labels is a hit for top-1, which leaves out those with none."""
    labelled = targets.any(1)
    hits = np.take_along_axis(targets, scores.argmax(1)[:, None], 1)[labelled, 0] > 0
    top1 = with_error("top1", hits) if labelled.any() else {"top1": float("nan")}
    return top1 | ranking_metrics(zip(scores.T, targets.T > 0, strict=True), len(scores))
