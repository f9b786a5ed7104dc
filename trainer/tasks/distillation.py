"""Contrastive training that also follows a teacher. The teacher itself never runs in the loop."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from dali_pipe.loading.batch import Batch
from trainer.losses.contrastive import ClipLoss
from trainer.losses.distillation import DistillationLoss
from trainer.losses.loss import Outputs
from trainer.models.encoder import Encoder
from trainer.models.trial_input import feature_width
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.tasks.contrastive import Contrastive


class Distillation(Contrastive):
    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, metadata: dict[str, Any]) -> None:
        super().__init__(config, encoder, ranks, metadata)
        assert isinstance(self.loss, ClipLoss)
        teacher, width = metadata["teacher"], feature_width(encoder)
        self.loss = DistillationLoss(self.loss, teacher["scale"], config.distill_weight, config.distill_feature_weight)
        # One for both towers, or they could each match the teacher and not each other.
        self.to_teacher = nn.Identity() if width == teacher["width"] else nn.Linear(width, teacher["width"], bias=False)

    def forward(self, batch: Batch) -> Outputs:
        outputs = super().forward(batch)
        for tower in ("media", "text"):
            outputs[f"projected_{tower}"] = F.normalize(self.to_teacher(outputs[tower]).float(), dim=-1)
        return outputs
