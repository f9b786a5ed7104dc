"""A classifier on an image or audio encoder's features, with the encoder frozen or fine-tuned."""

import logging
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.base.device import to_device
from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.loading.batch import Batch
from trainer.evaluation.classification import classification_metrics
from trainer.evaluation.embedding import gather_rows
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.classification import PROBE_LOSSES
from trainer.losses.loss import Outputs, Weighted
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec
from trainer.models.trial_input import feature_width
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.plan import Defaults
from trainer.tasks.classes import multi_hot, read_classes
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")


def _head(config: TrainConfig, width: int, classes: int) -> nn.Sequential:
    hidden = [nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(0.1)] if config.head == "mlp" else []
    activations = {
        "relu": nn.ReLU(),
        "elu": nn.ELU(),
        "prelu": nn.PReLU(classes),
        "softmax": nn.Softmax(-1),
        "sigmoid": nn.Sigmoid(),
    }
    last = [activations[config.head_activation]] if config.head_activation else []
    return nn.Sequential(*hidden, nn.Linear(2 * width if hidden else width, classes), *last)


class Probe(Task):
    kind = "probe"
    needs_captions = False
    needs_labels = True

    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, metadata: dict[str, Any]) -> None:
        super().__init__(config, encoder, ranks, metadata)
        self._columns = {name: column for column, name in enumerate(metadata["classes"])}
        self._is_frozen = "media" in config.freeze
        self.terms = [Weighted("probe", PROBE_LOSSES[config.loss or "bce"]())]
        for name, tensor in encoder.weights().items():
            if encoder.tower_of(name) != "media" or (self._is_frozen and name in encoder.projections):
                tensor.requires_grad_(False)
        self.head = _head(config, feature_width(encoder), len(self._columns))

    @staticmethod
    def defaults(config: TrainConfig, spec: ModelSpec) -> Defaults:
        lr = 1e-3 if "media" in config.freeze else 1e-5 if spec.base else 5e-4
        return Defaults("bce", lr, weight_decay=0.01 if "media" in config.freeze else 0.2)

    @staticmethod
    def learn_metadata(config: TrainConfig, dataset: Dataset | None) -> dict[str, Any]:
        # --where and --keys may choose classes, which a cap or a split does not.
        labels = (dataset if config.where or config.keys else dataset.view(None)).labels() if dataset else []
        classes = read_classes(config.classes, config.encoding, labels) if config.classes else labels
        if len(classes) < 2 or not set(classes) & set(labels):
            raise InputError(
                f"{config.train_data[0]}: a probe needs samples labelled with at least two classes. "
                "The data's labels are "
                f"{labels[:5]} and the classes are {classes[:5]}. See --label-column and --classes."
            )
        if unknown := sorted(set(labels) - set(classes)):
            log.warning(f"{len(unknown)} label(s) are not in {config.classes} and are ignored, such as {unknown[0]!r}")
        return {"classes": classes}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self._is_frozen)
        return self

    def _classify(self, features: Tensor) -> Tensor:
        return self.head(F.normalize(features.float(), dim=-1) if self.config.normalize_features else features).float()

    def forward(self, batch: Batch) -> Outputs:
        device, labels = self.ranks.device, [info.labels for info in batch.info]
        outputs = {"targets": to_device(multi_hot(labels, self._columns), device)}
        if self.config.mixup:
            drawn = torch.distributions.Beta(self.config.mixup, self.config.mixup).sample((len(batch),))
            outputs["shares"] = to_device(drawn.numpy(), device)
            features = self.encoder.media.mixed(batch.media, outputs["shares"])
        else:
            features = self.encoder.media.of_batch(batch)
        return outputs | {"scores": self._classify(features)}

    def scores(self, batch: Batch, evaluation: Evaluation) -> Tensor:
        with evaluation.precision.autocast():
            features = self.encoder.media.of_batch(batch)
        return self._classify(features.float())

    @torch.no_grad()
    def evaluate(self, evaluation: Evaluation) -> Report:
        if not set(evaluation.dataset.labels()) & set(self._columns):
            raise InputError(
                f"{evaluation.dataset.sources[0]}: has none of this probe's classes, "
                f"such as {self.metadata['classes'][0]!r}"
            )
        parts, labels = [], []
        for batch in evaluation.batches():
            parts.append(self.scores(batch, evaluation))
            labels += [info.labels for info in batch.info]
        scores = gather_rows(parts, evaluation).cpu()
        targets = multi_hot([row for part in self.ranks.gather(labels) for row in part], self._columns)
        if unlabelled := int((~targets.any(1)).sum()):
            evaluation.remark(
                f"top1 leaves out {unlabelled:,} of {len(targets):,} samples, which have none of the probe's classes"
            )
        metrics: dict[str, Any] = classification_metrics(scores.numpy(), targets)
        metrics["loss"] = (
            self.terms[0].term({"scores": scores, "targets": torch.from_numpy(targets)}, [], self.ranks)[0].item()
        )
        length = "unit-length" if self.config.normalize_features else "unnormalised"
        metrics["features"] = (
            f"{'frozen' if self._is_frozen else 'fine-tuned'} {length} projected {self.encoder.spec.modality} embedding"
        )
        return Report(
            metrics | evaluation.counts(len(targets), unlabelled),
            lead="map" if evaluation.classes.is_multilabel else None,
        )
