"""AnyAttack: training a generator of bounded noise that makes any image look like a chosen one to a frozen encoder."""

from collections.abc import Iterable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.batch import Batch
from dali_pipe.errors import InputError
from trainer.data.synthetic import feature_width
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.robustness import Pixels, evaluate_robustness
from trainer.models.encoder import Encoder
from trainer.models.noise_decoder import UPSCALING, NoiseDecoder
from trainer.models.weights import fit_weights, read_weights
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.tasks.task import Defaults, Outputs, Task


class Perturbation(Task):
    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, facts: dict[str, Any]) -> None:
        super().__init__(config, encoder, ranks, facts)
        size = encoder.spec.preprocess.get("size")
        if not isinstance(size, int) or size % UPSCALING:
            raise InputError(
                f"--task perturbation needs square images whose side is a multiple of {UPSCALING}, not {size}"
            )
        encoder.requires_grad_(False)
        self.pixels = Pixels(encoder.spec)
        self.generator = NoiseDecoder(feature_width(encoder), size)
        self._temperature = config.temperature[0]

    @staticmethod
    def defaults(config: TrainConfig, encoder: Encoder) -> Defaults:
        return Defaults(None, lr=1e-4, weight_decay=0.01)

    def initialise(self) -> None:
        if path := self.config.generator:
            self.generator.load_state_dict(fit_weights(read_weights(path), self.generator.state_dict(), path))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def begin_step(self, step: int) -> bool:
        (first, last), length = self.config.temperature, self.config.temperature_steps
        # The original sets it after each step, so it lags by one.
        self._temperature = first * (last / first) ** (min(max(step - 2, 0), length) / length)
        return False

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
        return targets, torch.stack(seen).mean(0)

    def loss(self, outputs: list[Outputs], batches: list[Batch]) -> Tensor:
        targets, seen = (F.normalize(features, dim=-1) for features in outputs[0])
        return F.cross_entropy(targets @ seen.T / self._temperature, torch.arange(len(seen), device=seen.device))

    def observations(self) -> dict[str, float]:
        return {"temperature": self._temperature}

    def blocks(self) -> Iterable[nn.Module]:
        return self.encoder.blocks("media")

    def evaluate(self, evaluation: Evaluation, victim: Encoder | None = None, loss: str | None = None) -> Report:
        return evaluate_robustness(
            victim or self.encoder, self.encoder, self.noise_for, self.config.noise_bound / 255, evaluation, loss
        )
