"""Noticing skipped steps, and a loss that stays at chance. Its state is in `run.counts`, to survive a resume."""

import logging
from typing import Any

import torch
from torch import Tensor

from trainer.engine.run import Callback, Run
from trainer.runtime.outcome import NEEDS_ATTENTION

log = logging.getLogger("daliclip")
_STEPS_AT_CHANCE = 200
_SHORTEST_RUN_JUDGED = 30  # a trial of a few steps is not expected to learn
_SKIPPED_SHARE = 0.1
_SKIPPED = "skipped_steps"
_IN_A_ROW = "_skipped_in_a_row"
_BACKLOG = "_skipped_backlog"  # each skipped step adds one, and each good step takes one off
_AT_CHANCE_SINCE = "_at_chance_since"
_CHECK_THE_PAIRS = "Check the pairs with `daliclip inspect --sheet`, or try a lower --lr or a longer --warmup."


class Health(Callback):
    """Gradient norms wait on the device until a step that logs or saves. Skipped steps harm nothing meanwhile."""

    def on_start(self, run: Run) -> None:
        self._norms: list[Tensor] = []
        self._last_logged = run.step
        self._warned, self._chance = False, 0.0
        for name in (_SKIPPED, _IN_A_ROW, _BACKLOG):
            run.counts.setdefault(name, 0)

    def on_step(self, run: Run) -> None:
        self._norms.append(run.result.grad_norm)
        if run.is_logging:
            self._count_skipped(run)

    def on_checkpoint(self, run: Run) -> None:
        self._count_skipped(run)

    def _count_skipped(self, run: Run) -> None:
        counts = run.counts
        finite = torch.stack(self._norms).isfinite().tolist() if self._norms else []
        self._norms = []
        for step, was_finite in enumerate(finite, run.step - len(finite) + 1):
            if was_finite:
                counts[_IN_A_ROW], counts[_BACKLOG] = 0, max(0, counts[_BACKLOG] - 1)
                continue
            for name in (_SKIPPED, _IN_A_ROW, _BACKLOG):
                counts[name] += 1
            log.warning(f"step {step} was skipped on all ranks: its gradient is not finite")
            _stop_if_too_many(run, step)

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self._chance = chance = run.task.objective.at_chance(run.plan.global_batch, run.ranks) or 0
        before, self._last_logged = self._last_logged, run.step
        if not chance or record["loss"] < 0.98 * chance:
            run.counts.pop(_AT_CHANCE_SINCE, None)
            self._warned = False
        elif run.step - run.counts.setdefault(_AT_CHANCE_SINCE, before) >= _STEPS_AT_CHANCE:
            self._warn_of_chance(run)

    def _warn_of_chance(self, run: Run) -> None:
        if self._chance and not self._warned:
            self._warned = True
            chance, since = self._chance, run.counts[_AT_CHANCE_SINCE]
            log.warning(f"the loss has been at chance ({chance:.2f}) since step {since}. {_CHECK_THE_PAIRS}")

    def on_end(self, run: Run) -> None:
        if run.step < run.steps:
            return
        _stop_if_too_many(run, run.step)  # or the same command would turn a failure on the last step into a success
        if (skipped := run.counts[_SKIPPED]) > _SKIPPED_SHARE * run.steps:
            log.warning(f"{skipped} of {run.steps} steps had a non-finite gradient, and taught the model nothing")
            run.caveats.append(f"{skipped / run.steps:.0%} of the steps were skipped")
        if _AT_CHANCE_SINCE in run.counts and run.steps >= _SHORTEST_RUN_JUDGED:
            self._warn_of_chance(run)
            run.caveats.append("the last loss is no better than guessing")


def _stop_if_too_many(run: Run, step: int) -> None:
    counts, limit = run.counts, run.config.max_skipped_steps
    if counts[_IN_A_ROW] >= limit:
        what = f"{counts[_IN_A_ROW]} steps in a row, up to step {step}, had a non-finite gradient"
    elif counts[_BACKLOG] >= 2 * limit:
        what = (
            f"non-finite gradients keep coming: of the recent steps up to step {step}, {counts[_BACKLOG]} more were "
            "skipped than taken, which is twice --max-skipped-steps"
        )
    else:
        return
    run.request_stop(
        NEEDS_ATTENTION,
        f"{what}. The weights are unharmed. Carry on from a checkpoint with --resume-from, and --skip-batches or a "
        "lower --lr.",
    )
