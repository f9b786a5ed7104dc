"""fp16's loss scale."""

from typing import Any

import torch

from trainer.settings.config import OptimizerSettings


class LossScaler(torch.amp.GradScaler):
    """Bad batches halve the scale too. Far below 1 every gradient would round to zero, so it has a floor."""

    def __init__(self, settings: OptimizerSettings, device: torch.device, enabled: bool) -> None:
        super().__init__(
            device.type, settings.loss_scale, growth_interval=settings.loss_scale_interval, enabled=enabled
        )
        self._floor = min(1.0, settings.loss_scale)

    def update(self, new_scale: Any = None) -> None:
        super().update(new_scale)
        if self.is_enabled() and self._scale is not None:
            self._scale.clamp_(min=self._floor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict and self.is_enabled():  # the checkpoint may have had another precision
            own = {"scale": max(state_dict["scale"], self._floor), "growth_interval": self._growth_interval}
            super().load_state_dict(state_dict | own)
