"""fp16's loss scale. Gradients stay scaled, and the optimizer's kernels divide as they go."""

from typing import Any

import torch
from torch import Tensor

from trainer.settings.config import OptimizerSettings

_GROWTH, _BACKOFF = 2.0, 0.5


class LossScaler:
    """Bad batches halve the scale too. Far below 1 every gradient would round to zero, so it has a floor."""

    def __init__(self, settings: OptimizerSettings, device: torch.device, enabled: bool) -> None:
        self.factor = torch.full((), settings.loss_scale, dtype=torch.float32, device=device) if enabled else None
        self._good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self._interval, self._floor = settings.loss_scale_interval, min(1.0, settings.loss_scale)

    def is_enabled(self) -> bool:
        return self.factor is not None

    def get_scale(self) -> float:
        return 1.0 if self.factor is None else self.factor.item()

    def scale(self, loss: Tensor) -> Tensor:
        return loss if self.factor is None else loss * self.factor

    def unscale(self, value: Tensor) -> Tensor:
        return value if self.factor is None else value / self.factor

    def update(self, skipped: Tensor) -> None:
        if self.factor is not None:
            torch._amp_update_scale_(self.factor, self._good_steps, skipped, _GROWTH, _BACKOFF, self._interval)
            self.factor.clamp_(min=self._floor)

    def state_dict(self) -> dict[str, Any]:
        """As torch's `GradScaler` has it."""
        if self.factor is None:
            return {}
        rule = {"growth_factor": _GROWTH, "backoff_factor": _BACKOFF, "growth_interval": self._interval}
        return {"scale": self.get_scale(), **rule, "_growth_tracker": self._good_steps.item()}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored and self.factor is not None:  # the checkpoint may have had another precision
            self.factor.fill_(max(stored["scale"], self._floor))
            self._good_steps.fill_(stored["_growth_tracker"])
