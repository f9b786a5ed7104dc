"""Classifying every sample, labelled or not: predictions, scores for each class, and a confusion picture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.index.identity import SampleNames
from dali_pipe.loading.batch import Batch
from dali_pipe.storage.spreadsheet import write_csv
from dali_pipe.storage.transfer import output_file
from dali_pipe.tools.outputs import PREDICTION_COLUMNS
from dali_pipe.tools.sheet import literally, picture_of_figure
from trainer.evaluation.classification import accuracies
from trainer.evaluation.report import Evaluation

_NAMED_IN_PICTURE = 60


class Prediction(NamedTuple):
    key: str
    labels: list[str]  # as the data has them
    best: list[int]  # five classes at most
    probability: float  # of the first
    is_trained_on: bool


@dataclass
class Classified:
    names: Sequence[str]
    column_of: dict[str, int]  # for each of the data's labels that is among the classes
    predictions: list[Prediction]

    def _labelled(self) -> list[tuple[set[int], list[int]]]:
        truths = (
            {self.column_of[label] for label in prediction.labels if label in self.column_of}
            for prediction in self.predictions
        )
        return [
            (truth, prediction.best)
            for truth, prediction in zip(truths, self.predictions, strict=True)
            if truth and not prediction.is_trained_on
        ]

    @property
    def unscored(self) -> int:
        """Where none has a label, the predictions are all that was asked for."""
        return len(self.predictions) - len(self._labelled() or self.predictions)

    def confusion(self) -> np.ndarray:
        """[true, predicted]. Any of a sample's labels is a hit, and counts as one for each of them."""
        counts = np.zeros((len(self.names),) * 2, np.int32)
        for truth, best in self._labelled():
            for column in truth:
                counts[column, column if best[0] in truth else best[0]] += 1
        return counts

    def metrics(self) -> dict[str, Any]:
        if not (labelled := self._labelled()):
            return {}
        counts = self.confusion()
        hits, samples, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
        per_class = {
            name: {
                "samples": int(samples[at]),
                "recall": float(hits[at] / samples[at]) if samples[at] else None,
                "precision": float(hits[at] / predicted[at]) if predicted[at] else None,
            }
            for at, name in enumerate(self.names)
        }
        places = [next((at for at, column in enumerate(best) if column in truth), 5) for truth, best in labelled]
        truths = [(sample, column) for sample, (truth, _) in enumerate(labelled) for column in truth]
        return {**accuracies(np.array(places), truths), "per_class": per_class}

    def write(self, path: str) -> None:
        with output_file(path) as file:
            write_csv(file, [PREDICTION_COLUMNS])
            rows = (
                [
                    prediction.key,
                    self.names[prediction.best[0]],
                    round(prediction.probability, 6),
                    "; ".join(prediction.labels),
                ]
                for prediction in self.predictions
            )
            write_csv(file, rows)

    def picture(self) -> Image.Image:
        from matplotlib.figure import Figure

        if not (counts := self.confusion()).any():
            raise InputError("--confusion: no sample has one of the classes as its label")
        side = 4 + 0.16 * min(len(counts), _NAMED_IN_PICTURE)
        figure = Figure((side + 1, side), layout="constrained")
        axes = figure.subplots()
        shown = axes.imshow(counts / counts.sum(1, keepdims=True).clip(1), cmap="Greens", vmin=0, vmax=1)
        figure.colorbar(shown, label="share of the true class", shrink=0.7)
        axes.set(xlabel="predicted", ylabel="true")
        if len(counts) <= _NAMED_IN_PICTURE:
            names = [literally(name[:30]) for name in self.names]
            axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8)
            axes.set_yticks(range(len(names)), names, fontsize=8)
            for row, column in zip(*counts.nonzero(), strict=True):
                colour = "white" if 2 * counts[row, column] > counts[row].sum() else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=7, color=colour)
        return picture_of_figure(figure)


def match_labels(labels: Sequence[str], classes: dict[str, str]) -> dict[str, int]:
    """`classes` maps labels to names. A label may also be a name, or, failing both, a class's place in the list."""

    def plain(text: str) -> str:
        return text.replace("_", " ").casefold()

    columns = {
        spelling: at for at, pair in enumerate(classes.items()) for text in pair for spelling in (text, plain(text))
    }
    columns |= {label: at for at, label in enumerate(classes)}
    matched = {label: at for label in labels if (at := columns.get(label, columns.get(plain(label)))) is not None}
    if not matched and all(label.isdecimal() and int(label) < len(classes) for label in labels):
        return {label: int(label) for label in labels}
    return matched


@torch.no_grad()
def classify(logits_of: Callable[[Batch], Tensor], classes: dict[str, str], evaluation: Evaluation) -> Classified:
    labels = evaluation.dataset.labels()
    column_of, names, of_rank = match_labels(labels, classes), SampleNames(evaluation.dataset), []
    if unknown := [label for label in labels if label not in column_of]:
        evaluation.remark(
            f"{len(unknown):,} label(s) are not among the classes and are not scored, such as {unknown[0]!r}"
        )
    for batch in evaluation.batches():
        chances, best = logits_of(batch).float().softmax(1).topk(min(5, len(classes)))
        rows = zip(batch.info, best.tolist(), chances[:, 0].tolist(), strict=True)
        of_rank += [
            Prediction(
                names.of_number(evaluation.dataset, info.number),
                info.labels,
                best,
                chance,
                info.number in evaluation.trained_on,
            )
            for info, best, chance in rows
        ]
    return Classified(
        list(classes.values()), column_of, [row for part in evaluation.ranks.gather(of_rank) for row in part]
    )
