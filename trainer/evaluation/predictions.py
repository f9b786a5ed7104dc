"""Classifying every sample, labelled or not: predictions, scores for each class, and a confusion picture."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.index.names import SampleNames
from dali_pipe.loading.batch import Batch
from dali_pipe.sources.classes import Classes
from dali_pipe.storage.spreadsheet import write_csv
from dali_pipe.storage.transfer import output_file
from dali_pipe.tools.outputs import PREDICTION_COLUMNS
from dali_pipe.tools.sheet import literally, picture_of_figure
from trainer.evaluation.classification import accuracies
from trainer.evaluation.embedding import gather_rows
from trainer.evaluation.report import Evaluation
from trainer.evaluation.zero_shot import mean_precision, remark_on_classes

_NAMED_IN_PICTURE = 60
_LOOKED_AT = 100_000  # samples, for one with several labels


class Prediction(NamedTuple):
    key: str
    labels: list[str]  # as the data has them
    best: list[int]  # five classes at most
    probability: float  # of the first
    is_trained_on: bool


@dataclass
class Classified:
    classes: Classes
    predictions: list[Prediction]
    scores: np.ndarray | None  # [samples, classes], where a sample may have several labels

    @property
    def names(self) -> Sequence[str]:
        return self.classes.names

    def _truths(self) -> dict[int, set[int]]:
        """For the samples that are scored."""
        column_of, is_multilabel = self.classes.column_of, self.classes.is_multilabel
        truths = ({column_of[label] for label in row.labels if label in column_of} for row in self.predictions)
        return {
            at: truth
            for at, truth in enumerate(truths)
            if (truth or is_multilabel) and not self.predictions[at].is_trained_on
        }

    def _labelled(self) -> list[tuple[set[int], list[int]]]:
        return [(truth, self.predictions[at].best) for at, truth in self._truths().items() if truth]

    @property
    def unscored(self) -> int:
        """Where none has a label, the predictions are all that was asked for."""
        return len(self.predictions) - len(self._truths() or self.predictions)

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
        metrics: dict[str, Any] = accuracies(np.array(places), truths)
        if self.scores is not None:
            scores = self.scores[list(judged := self._truths())]
            metrics |= mean_precision(lambda at: scores[:, at], list(judged.values()), self.classes)
        return metrics | {"per_class": per_class}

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


def _prediction_rows(batch: Batch, logits: Tensor, names: SampleNames, evaluation: Evaluation) -> Iterator[Prediction]:
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
    chances = logits.softmax(1).amax(1).tolist()
    for info, columns, chance in zip(batch.info, best.tolist(), chances, strict=True):
        key = names.of_number(info.number)
        yield Prediction(key, info.labels, columns, chance, info.number in evaluation.trained_on)


@torch.no_grad()
def classify(logits_of: Callable[[Batch], Tensor], classes: Classes, evaluation: Evaluation) -> Classified:
    names, of_rank, parts = (
        SampleNames(evaluation.dataset, evaluation.tokenizer, evaluation.ranks),
        list[Prediction](),
        [],
    )
    remark_on_classes(classes, evaluation)
    some_entries = evaluation.dataset.spread(_LOOKED_AT)
    keeps_scores = classes.is_multilabel or any(len(entry.texts().labels) > 1 for _, entry in some_entries)
    for batch in evaluation.batches():
        of_rank += _prediction_rows(batch, logits := logits_of(batch).float(), names, evaluation)
        parts += [logits] if keeps_scores else []
    predictions = [row for part in evaluation.ranks.gather(of_rank) for row in part]
    return Classified(classes, predictions, gather_rows(parts, evaluation).cpu().numpy() if keeps_scores else None)
