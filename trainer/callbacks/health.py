"""Noticing skipped steps, and a loss that stays at chance."""

import logging
from typing import Any

import torch
from torch import Tensor

from trainer.outcome import NEEDS_ATTENTION
from trainer.run import Callback, Run

log = logging.getLogger("daliclip")
_STEPS_AT_CHANCE = 200


class Health(Callback):
    """Gradient norms wait on the device until a step that logs or saves. Skipped steps harm nothing meanwhile."""

    def on_start(self, run: Run) -> None:
        self._norms: list[Tensor] = []
        self._in_a_row = 0
        self._last_learning = run.step
        self._warned = False
        run.counts.setdefault("skipped_steps", 0)

    def on_step(self, run: Run) -> None:
        self._norms.append(run.result.grad_norm)
        if run.is_logging:
            self.on_checkpoint(run)

    def on_checkpoint(self, run: Run) -> None:
        finite = torch.stack(self._norms).isfinite().tolist() if self._norms else []
        self._norms = []
        for step, was_finite in enumerate(finite, run.step - len(finite) + 1):
            self._in_a_row = 0 if was_finite else self._in_a_row + 1
            if not was_finite:
                run.counts["skipped_steps"] += 1
                log.warning(f"step {step} was skipped on all ranks: its gradient is not finite")
            if self._in_a_row >= run.config.max_skipped_steps:
                run.request_stop(
                    NEEDS_ATTENTION,
                    f"{self._in_a_row} steps in a row, up to step {step}, had a non-finite gradient. The weights are "
                    "unharmed. Carry on from a checkpoint with --resume-from, and --skip-batches or a lower --lr.",
                )

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        chance = run.stepper.task.chance_loss()
        if not chance or record["loss"] < 0.98 * chance:
            self._last_learning, self._warned = run.step, False
        elif run.step - self._last_learning >= _STEPS_AT_CHANCE and not self._warned:
            self._warned = True
            log.warning(
                f"the loss has been at chance ({chance:.2f}) since step {self._last_learning}. Check the pairs with "
                "`daliclip inspect --sheet`, or try a lower --lr or a longer --warmup."
            )
