"""Training two towers to agree: CLIP, SigLIP and multi-positive."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.batch import Batch
from dali_pipe.packing import Packing
from trainer.data.training import TrainData
from trainer.evaluation.pairs import evaluate_pairs
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.tiles import TileWork, contrastive_loss
from trainer.models.encoder import Encoder
from trainer.models.freezing import frozen_names
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.tasks.task import Defaults, Outputs, Task

MAX_LOGIT_SCALE = math.log(100)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Contrastive(Task):
    couples_samples = True
    needs_captions = True
    always_autocasts = True
    normalises_pixels = True  # inside the compiled tower, where it costs no pass of its own

    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, facts: dict[str, Any]) -> None:
        super().__init__(config, encoder, ranks, facts)
        self._tile_work = TileWork()
        self._to_freeze = frozen_names(encoder, config)
        self.begin_step(1)
        if config.loss != "siglip" and encoder.logit_bias is not None:
            encoder.logit_bias.requires_grad_(False)  # a softmax ignores it

    @staticmethod
    def defaults(config: TrainConfig, encoder: Encoder) -> Defaults:
        loss = "clip" if encoder.logit_bias is None else "siglip"
        if config.lora_rank:
            return Defaults(loss, lr=1e-4, weight_decay=0.01)
        return Defaults(loss, lr=1e-5 if encoder.spec.base else 5e-4, weight_decay=0.2)

    @staticmethod
    def learn_facts(config: TrainConfig, data: TrainData) -> dict[str, Any]:
        return {"epoch_size": data.size}

    def forward(self, batch: Batch) -> Outputs:
        return self._embed(batch.media, batch.tokens, self.encoder.packing_for(batch))

    def _embed(self, media: Any, tokens: Tensor, packing: Packing | None) -> Outputs:
        encoder = self.encoder
        features = encoder.encode_media(encoder.normalise(media)), encoder.encode_packed(tokens, packing)
        return *(F.normalize(side.float(), dim=-1) for side in features), *encoder.logit_terms()

    def compile_towers(self, compile: Callable[[Callable], Callable]) -> None:
        self._embed = compile(self._embed)  # type: ignore[method-assign]

    def compile_loss(self, compile: Callable[[Callable], Callable]) -> None:
        self._tile_work = TileWork(*map(compile, TileWork()))

    def loss(self, outputs: list[Outputs], batches: list[Batch]) -> Tensor:
        media, text = (_joined([output[side] for output in outputs]) for side in (0, 1))
        scale, bias = outputs[-1][2:]
        pair_ids = _joined([batch.pair_ids for batch in batches])
        kind = self.config.loss or "clip"
        return contrastive_loss(kind, media, text, scale, bias, pair_ids, self.ranks, self._tile_work)

    def evaluate(self, evaluation: Evaluation) -> Report:
        return evaluate_pairs(self.encoder, evaluation, self.config.loss)

    def begin_step(self, step: int) -> bool:
        seen = (step - 1) * (self.config.global_batch_size or 0)
        if not self._to_freeze or seen < self.config.freeze_after_epochs * self.facts["epoch_size"]:
            return False
        weights = self.encoder.weights()
        for name in self._to_freeze:
            weights[name].requires_grad_(False)
        self._to_freeze = []
        self.train(self.training)
        return True

    def end_step(self) -> None:
        scale = self.encoder.logit_scale
        if scale.requires_grad:
            scale.clamp_(0, MAX_LOGIT_SCALE)

    def observations(self) -> dict[str, float]:
        scale: Any = self.encoder.logit_scale.detach()
        return {"logit_scale": (scale.full_tensor() if hasattr(scale, "full_tensor") else scale).exp().item()}

    def chance_loss(self) -> float | None:
        size = self.config.global_batch_size or 1
        # The best that SigLIP can do blind is to give every pair the chance 1 / size.
        return math.log(size) + ((1 - size) * math.log1p(-1 / size) if self.config.loss == "siglip" and size > 1 else 0)

    def flops(self, batch: Batch) -> float | None:
        return self.encoder.training_flops(batch.lengths)
