"""AnyAttack: training a generator of bounded noise that makes any image look like a chosen one to a frozen encoder."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.loading.batch import Batch
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.robustness import Pixels, evaluate_robustness
from trainer.losses.loss import Outputs, Term, Weighted
from trainer.losses.perturbation import PerturbationLoss
from trainer.models.encoder import Encoder
from trainer.models.noise_decoder import UPSCALING, NoiseDecoder
from trainer.models.spec import ModelSpec
from trainer.models.trial_input import feature_width
from trainer.models.weights import fit_weights, read_weights
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.plan import Defaults
from trainer.tasks.task import Task


class Perturbation(Task):
    kind = "perturbation"
    needs_captions = False

    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, metadata: dict[str, Any]) -> None:
        super().__init__(config, encoder, ranks, metadata)
        if encoder.spec.preprocess.get("max_patches"):
            raise InputError("--task perturbation needs square images, and this model keeps aspect ratios")
        size = encoder.spec.preprocess.get("size")
        if not isinstance(size, int) or size % UPSCALING:
            raise InputError(
                f"--task perturbation needs square images whose side is a multiple of {UPSCALING}, not {size}"
            )
        encoder.requires_grad_(False)
        self.pixels = Pixels(encoder.spec)
        self.generator = NoiseDecoder(feature_width(encoder), size)
        self.terms = [Weighted("perturbation", PerturbationLoss(config.temperature, config.temperature_steps))]

    @staticmethod
    def defaults(config: TrainConfig, spec: ModelSpec) -> Defaults:
        return Defaults(lr=1e-4, weight_decay=0.01)

    def initialise(self) -> None:
        if path := self.config.generator:
            self.generator.load_state_dict(fit_weights(read_weights(path), self.generator.state_dict(), path))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def noise_for(self, embeddings: Tensor) -> Tensor:
        bound = self.config.noise_bound / 255
        return self.generator(embeddings).float().clamp(-bound, bound)

    def forward(self, batch: Batch) -> Outputs:
        device = self.ranks.device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            targets = self.encoder.encode_media(batch.media)
        noise, images = self.noise_for(targets), self.pixels.restore(batch.media)
        hosts = (images[torch.randperm(len(batch), device=device)] for _ in range(self.config.noise_hosts))
        seen = [self.encoder.encode_media(self.pixels.normalise((host + noise).clamp(0, 1))).float() for host in hosts]
        return {"targets": targets, "seen": torch.stack(seen).mean(0)}

    def layers(self) -> list[nn.Module]:
        return list(self.encoder.layers("media").values())

    def evaluate(self, evaluation: Evaluation, victim: Encoder | None = None, loss: Term | None = None) -> Report:
        victim, bound = victim or self.encoder, self.config.noise_bound / 255
        return evaluate_robustness(victim, self.encoder, self.noise_for, bound, evaluation, loss)
