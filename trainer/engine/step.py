"""One optimizer step, for any task. Nothing here reads from the device."""

import contextlib
import dataclasses
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dali_pipe.base.hashing import mix
from dali_pipe.loading.batch import Batch
from trainer.engine.float8_scales import CALIBRATION_PASSES, Float8Scales
from trainer.engine.state import TrainingState
from trainer.losses.loss import Outputs
from trainer.optim.optimizers import Update
from trainer.optim.schedules import Schedule
from trainer.runtime.stopwatch import Stopwatch
from trainer.settings.plan import Plan

_ALL_RANKS, _LOGIT_TERMS = 2**32, ("logit_scale", "logit_bias")
Done = Callable[[int], None]  # hears the index of each micro-batch that the step has finished with


class StepResult(NamedTuple):
    loss: Tensor  # this rank's; the mean over ranks is the step's loss
    grad_norm: Tensor  # before clipping; the step was skipped if it is not finite
    lr: float


def _joined(parts: list[Outputs]) -> Outputs:
    """The micro-batches' rows together, and their scalars' mean. The logit's scale and bias are the same in each."""

    def join(name: str) -> Tensor:
        tensors = [part[name] for part in parts]
        return torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors).mean()

    return {name: last if len(parts) == 1 or name in _LOGIT_TERMS else join(name) for name, last in parts[-1].items()}


class Stepper:
    def __init__(self, plan: Plan, state: TrainingState) -> None:
        self.plan, self.state, self.task, self.ranks = plan, state, state.task, state.ranks
        self.schedule = Schedule(plan.config, plan.steps, plan.schedule_start)
        # Free of collectives, so it tells a slow rank from a waiting one.
        self.first_forward = Stopwatch(self.ranks.device)
        self.metrics: dict[str, Any] = {}  # that the loss gave in the latest step
        self._objective = self.task.objective
        self._is_own = self.task.has_own_forward or self._objective.is_own

    def step(self, batches: list[Batch], step: int, done: Done = lambda index: None) -> StepResult:
        state = self.state
        if step >= self.plan.freeze_step and self.task.freeze():
            state.parallel.note_freezing()
        self.task.begin_step(step)
        buffers = state.buffers.snapshot()
        if state.float8 and not state.float8.is_calibrated:
            self._calibrate(state.float8, batches, step)
        loss = self.backward(batches, step, done)
        norm = state.scaler.unscale(state.parallel.gradient_norm())
        # The norm is the same on all ranks, so they all skip together.
        skipped = ~norm.isfinite()
        lr = self._update(step, norm, skipped)
        state.buffers.end_step(buffers, skipped)
        if state.float8:
            state.float8.update(skipped)
        if self.ranks.size > 1:
            state.buffers.share(statistics=False)
        return StepResult(loss, norm, lr)

    def _calibrate(self, scales: Float8Scales, batches: list[Batch], step: int) -> None:
        """A first step has no earlier one to take its scales from."""
        state, buffers = self.state, self.state.buffers.snapshot()
        for _ in range(CALIBRATION_PASSES):
            self.backward(batches, step)
            scales.update(torch.zeros((), dtype=torch.bool, device=self.ranks.device))
            state.optimizer.zero_grad()
            state.buffers.restore(buffers)
        scales.is_calibrated = True

    def backward(self, batches: list[Batch], step: int, done: Done = lambda index: None) -> Tensor:
        """Leave the gradient of the global batch's loss, times the loss scale, on `state.trained`."""
        if self.plan.config.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self.metrics = {}
        self._objective.begin_step(step)
        accumulate = self._replay if self._objective.whole_batch and len(batches) > 1 else self._add_up

        def passed_back(index: int) -> None:
            if self.state.float8:
                self.state.float8.collect()
            done(index)

        # A rank has one device, so handing the backward pass to another thread would only cost.
        with torch.autograd.set_multithreading_enabled(False):
            loss = accumulate(batches, step, passed_back)
        self.state.parallel.finish_backward()
        return loss

    def _seed(self, step: int, number: int) -> None:
        """So that a replayed or resumed pass draws the same."""
        seed = int(mix(self.plan.config.seed, step, number)[0] >> 1)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        if self._is_own:
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def _forward(self, batches: list[Batch], index: int, step: int) -> Outputs:
        self._seed(step, self.ranks.rank * len(batches) + index)
        batch = batches[index]
        if not self.task.normalises_pixels:
            batch = dataclasses.replace(batch, media=self.task.encoder.normalise(batch.media))
        with self.state.precision.autocast(), self.first_forward.running() if index == 0 else contextlib.nullcontext():
            return self.state.parallel.forward(batch)

    def _loss(self, parts: list[Outputs], batches: list[Batch], step: int) -> Tensor:
        if self._objective.is_own and self._objective.whole_batch:  # every rank takes it whole, so all must draw alike
            self._seed(step, _ALL_RANKS)
        value, metrics = self._objective(_joined(parts), batches, self.ranks)
        share = len(batches) / self.plan.accumulation
        for name, metric in metrics.items():
            metric = metric.detach() if isinstance(metric, Tensor) else metric
            self.metrics[name] = metric if share == 1 else self.metrics.get(name, 0) + share * metric
        return value

    def _add_up(self, batches: list[Batch], step: int, done: Done) -> Tensor:
        total = torch.zeros((), device=self.ranks.device)
        for index, batch in enumerate(batches):
            with self.state.parallel.exchanging(index == len(batches) - 1):
                loss = self._loss([self._forward(batches, index, step)], [batch], step) / len(batches)
                self.state.scaler.scale(loss).backward()
            total = total + loss.detach()
            done(index)
        return total

    def _replay(self, batches: list[Batch], step: int, done: Done) -> Tensor:
        """Take the loss once, on cached outputs, and push its gradient back through each micro-batch in turn."""
        state, last = self.state, len(batches) - 1
        cached: list[Outputs] = []
        buffers: list[list[Tensor]] = []  # as each cached pass found them
        with state.parallel.exchanging(False):
            for index in range(last):
                buffers += [state.buffers.snapshot()] if state.buffers.shape_outputs else []
                with torch.no_grad():
                    outputs = self._forward(batches, index, step)
                cached.append({name: x.clone().requires_grad_(x.is_floating_point()) for name, x in outputs.items()})
            # The last micro-batch keeps its graph, and needs no replay.
            loss = self._loss([*cached, self._forward(batches, last, step)], batches, step)
            state.scaler.scale(loss).backward()
        done(last)
        seen_once = state.buffers.snapshot()
        for index, leaves in enumerate(cached):
            with state.parallel.exchanging(index == last - 1):
                if buffers:
                    state.buffers.restore(buffers[index])
                outputs = self._forward(batches, index, step)
                live = [(output, leaves[name]) for name, output in outputs.items() if output.requires_grad]
                # An output that the loss ignored gets zeros, because a bucket waits to hear from all its parameters.
                gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for _, leaf in live]
                torch.autograd.backward([output for output, _ in live], gradients)
            done(index)
        state.buffers.restore(seen_once)
        return loss.detach()

    @torch.no_grad()
    def _update(self, step: int, norm: Tensor, skipped: Tensor) -> float:
        state, limit, factor = self.state, self.plan.config.grad_clip, self.schedule.factor(step)
        # The fused kernel divides as it goes, so clipping and the loss scale need no pass of their own.
        divisor = state.scaler.scale(((norm + 1e-6) / limit).clamp_min(1).float()) if limit else state.scaler.factor
        update = Update(factor, self.schedule.momentum(step), divisor, skipped.float())
        state.parallel.adopt_weights()
        state.optimizer.step(update)
        state.parallel.gather_weights()
        state.optimizer.zero_grad()
        state.scaler.update(update.skip)
        self.task.end_step()
        state.parallel.adopt_weights()
        state.average.update(step)
        return self.plan.lr * factor
