"""A classifier on an image or audio encoder's features, with the encoder frozen or fine-tuned."""

import logging
import weakref
from collections.abc import Generator
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.batch import Batch, to_device
from dali_pipe.dataset import Dataset
from dali_pipe.errors import InputError
from trainer.data.training import TrainData
from trainer.evaluation.classification import classification_metrics
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.classification import PROBE_LOSSES
from trainer.losses.loss import Outputs
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec
from trainer.models.trial_input import feature_width
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.plan import Defaults
from trainer.tasks.classes import multi_hot, read_classes
from trainer.tasks.features import Features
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
        self._training_features: Features | None = None
        # By the opened set itself: its fingerprint leaves out the media, and two sets may share it.
        self._validation_features: weakref.WeakKeyDictionary[Dataset, Features] = weakref.WeakKeyDictionary()
        self.loss = PROBE_LOSSES[config.loss or "bce"]()
        for name, tensor in encoder.weights().items():
            if encoder.tower_of(name) != "media":
                tensor.requires_grad_(False)
        self.head = _head(config, feature_width(encoder), len(self._columns))

    @staticmethod
    def defaults(config: TrainConfig, spec: ModelSpec) -> Defaults:
        lr = 1e-3 if "media" in config.freeze else 1e-5 if spec.base else 5e-4
        return Defaults("bce", lr, weight_decay=0.01 if "media" in config.freeze else 0.2)

    @staticmethod
    def learn_metadata(config: TrainConfig, dataset: Dataset | None) -> dict[str, Any]:
        found = dataset.labels() if dataset else []
        classes = read_classes(config.classes) if config.classes else found
        if len(classes) < 2 or not set(classes) & set(found):
            raise InputError(
                f"{config.train_data[0]}: a probe needs samples labelled with at least two classes. "
                "The data's labels are "
                f"{found[:5]} and the classes are {classes[:5]}. See --label-column and --classes."
            )
        if unknown := sorted(set(found) - set(classes)):
            log.warning(f"{len(unknown)} label(s) are not in {config.classes} and are ignored, such as {unknown[0]!r}")
        return {"classes": classes}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.train(mode and not self._is_frozen)
        return self

    def prepare(self, data: TrainData, precision: Precision) -> None:
        config = self.config
        if self._is_frozen and not config.augment and not config.mixup:
            assert data.dataset
            log.info(f"computing the features of {len(data.dataset):,} samples, once")
            # A fixed batch size, because a feature's last bits depend on it and a resumed run may choose another.
            evaluation = Evaluation(data.dataset, data.spec, data.tokenizer, config, self.ranks, precision, 32)
            evaluation.threads, evaluation.augmentation = config.decode_threads, config
            self._training_features = Features.of(self.encoder, evaluation)

    def _features(self, evaluation: Evaluation) -> Features:
        features = self._validation_features.get(evaluation.dataset) or Features.of(self.encoder, evaluation)
        if self._is_frozen:
            self._validation_features[evaluation.dataset] = features
        return features

    def batches(self, data: TrainData, start: int) -> Generator[Batch, None, None]:
        if self._training_features is None:
            return super().batches(data, start)
        plan = data.loader(start, needs_captions=False).plan
        assert plan.order
        return self._training_features.batches(plan.order, plan.span, plan.batch_size, start, self.ranks.device)

    def _classify(self, features: Tensor) -> Tensor:
        return self.head(F.normalize(features.float(), dim=-1) if self.config.normalize_features else features).float()

    def forward(self, batch: Batch) -> Outputs:
        device, labels = self.ranks.device, [info.labels for info in batch.info]
        outputs = {"targets": to_device(multi_hot(labels, self._columns), device)}
        if isinstance(batch.media, dict) and "features" in batch.media:
            features = batch.media["features"]
        elif self.config.mixup:
            drawn = torch.distributions.Beta(self.config.mixup, self.config.mixup).sample((len(batch),))
            outputs["shares"] = to_device(drawn.numpy(), device)
            features = self.encoder.encode_mixed(batch.media, outputs["shares"])
        else:
            features = self.encoder.encode_media(batch.media)
        return outputs | {"scores": self._classify(features)}

    def flops(self, batch: Batch) -> float | None:
        is_cached = self._training_features is not None
        return 4 * len(batch) * sum(tensor.numel() for tensor in self.head.parameters()) if is_cached else None

    @torch.no_grad()
    def evaluate(self, evaluation: Evaluation) -> Report:
        if not set(evaluation.dataset.labels()) & set(self._columns):
            raise InputError(
                f"{evaluation.dataset.sources[0]}: has none of this probe's classes, "
                f"such as {self.metadata['classes'][0]!r}"
            )
        features = self._features(evaluation)
        scores = torch.cat([self._classify(part.to(self.ranks.device)).cpu() for part in features.vectors.split(4096)])
        targets = multi_hot([info.labels for info in features.info], self._columns)
        if unlabelled := int((~targets.any(1)).sum()):
            evaluation.remark(
                f"top1 leaves out {unlabelled:,} of {len(targets):,} samples, which have none of the probe's classes"
            )
        metrics: dict[str, Any] = classification_metrics(scores.numpy(), targets)
        metrics["loss"] = self.loss({"scores": scores, "targets": torch.from_numpy(targets)}, [], self.ranks).item()
        length = "unit-length" if self.config.normalize_features else "unnormalised"
        metrics["features"] = (
            f"{'frozen' if self._is_frozen else 'fine-tuned'} {length} projected {self.encoder.spec.modality} embedding"
        )
        return Report(metrics | evaluation.counts(len(targets)))
