"""Accuracy, mean average precision and mean ROC AUC, defined as scikit-learn defines them."""

from collections.abc import Sequence

import numpy as np


def accuracies(places: np.ndarray, truths: Sequence[tuple[int, int]] | np.ndarray) -> dict[str, float]:
    """`places` say how many classes come before each sample's best true one. `truths` are (sample, class)."""
    samples, classes = np.array(truths).T
    hits, counts = np.bincount(classes, places[samples] == 0), np.bincount(classes)
    per_class = (hits[counts > 0] / counts[counts > 0]).mean()
    return {"top1": float((places < 1).mean()), "top5": float((places < 5).mean()), "mean_per_class": float(per_class)}


def _curve(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """True and false positives at each distinct threshold, from the strictest down, starting at none."""
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.append(np.diff(scores[order]) != 0, True)
    hits = np.cumsum(truth[order])[last_of_ties]
    return np.append(0, hits), np.append(0, np.flatnonzero(last_of_ties) + 1 - hits)


def classification_metrics(scores: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Both are [samples, classes]. A class with no positives has AP 0; one with only one kind of label has no AUC.

    Any of a sample's labels is a hit for top-1, which leaves out the samples that have none.
    """
    labelled = targets.any(1)
    places = (np.take_along_axis(targets, np.argsort(-scores, kind="stable"), 1) > 0).argmax(1)[labelled]
    precisions, areas = [], []
    for column, truth in zip(scores.T, targets.T > 0, strict=True):
        hits, misses = _curve(column, truth)
        precisions.append((np.diff(hits) * hits[1:] / (hits + misses)[1:]).sum() / max(1, hits[-1]))
        if hits[-1] and misses[-1]:
            areas.append(np.trapezoid(hits, misses) / (hits[-1] * misses[-1]))
    return {
        "top1": accuracies(places, np.argwhere(targets[labelled]))["top1"] if labelled.any() else float("nan"),
        "map": float(np.mean(precisions)),
        "mauc": float(np.mean(areas)) if areas else float("nan"),
    }
