"""One optimizer step, for any task. Nothing here reads from the device."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dali_pipe.batch import Batch
from dali_pipe.errors import InputError
from dali_pipe.hashing import mix
from trainer.engine.compiling import compile_task, compiler, compiles
from trainer.engine.parallel import Replicated, Sharded
from trainer.optim.groups import build_optimizer
from trainer.optim.optimizers import Update
from trainer.optim.schedules import Schedule
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.runtime.stopwatch import Stopwatch
from trainer.settings.config import TrainConfig
from trainer.tasks.task import Outputs, Task


class StepResult(NamedTuple):
    loss: Tensor  # this rank's; the mean over ranks is the step's loss
    grad_norm: Tensor  # before clipping; the step was skipped if it is not finite
    lr: float


class Stepper:
    def __init__(self, config: TrainConfig, task: Task, ranks: Ranks, schedule: Schedule, precision: Precision) -> None:
        self.config, self.task, self.ranks, self.schedule, self.precision = config, task, ranks, schedule, precision
        sharded = config.fsdp and ranks.size > 1
        if sharded and self.precision.name == "fp16":
            raise InputError("--fsdp does not work with fp16. Use --precision bf16.")
        self._spare = copy.deepcopy(task).cpu() if config.val_data and (sharded or config.ema_decay) else None
        if compiles(config, ranks.device):
            compile_task(task, config.cuda_graphs, sharded)
        self.parallel = (
            Sharded(task, ranks, config.bf16_gradients, precision.name == "bf16")
            if sharded
            else Replicated(task, ranks, config.bf16_gradients)
        )
        self.weights = task.weights()
        self.trained = {name: self.parallel.own_part(w) for name, w in self.weights.items() if w.requires_grad}
        self.optimizer = build_optimizer(config, task, self.trained)
        if compiles(config, ranks.device):
            self.optimizer.compile(compiler())
        self._pairs = [(self.weights[name], own) for name, own in self.trained.items()]
        self.scaler = torch.amp.GradScaler(
            ranks.device.type,
            init_scale=config.loss_scale,
            growth_interval=config.loss_scale_interval,
            enabled=self.precision.name == "fp16",
        )
        self.average = {name: own.detach().clone() for name, own in self.trained.items()} if config.ema_decay else {}
        self.first_forward = Stopwatch(ranks.device)  # free of collectives, so it tells a slow rank from a waiting one
        self._statistics = [
            buffer for name, buffer in task.named_buffers() if "running_" in name or "num_batches" in name
        ]

    def step(self, batches: list[Batch], step: int) -> StepResult:
        if self.task.begin_step(step):
            self.parallel.wrap()
        statistics = [buffer.clone() for buffer in self._statistics]
        loss = self.backward(batches, step)
        self.scaler.unscale_(self.optimizer)  # type: ignore[arg-type]
        norm = self.parallel.gradient_norm(self._pairs)
        # The norm is the same on all ranks, so they all skip together.
        skipped = ~norm.isfinite()
        lr = self._update(step, norm, skipped)
        for buffer, before in zip(self._statistics, statistics, strict=True):
            buffer.copy_(torch.where(skipped, before, buffer))
        return StepResult(loss, norm, lr)

    def backward(self, batches: list[Batch], step: int) -> Tensor:
        """Leave the gradient of the global batch's loss, times the loss scale, on `trained`."""
        if self.config.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        accumulate = self._replay if self.task.couples_samples and len(batches) > 1 else self._add_up
        # A rank has one device, so handing the backward pass to another thread would only cost.
        with torch.autograd.set_multithreading_enabled(False):
            loss = accumulate(batches, step)
        self.parallel.finish_backward(self._pairs)
        return loss

    def _forward(self, batches: list[Batch], index: int, step: int) -> Outputs:
        seed = int(mix(self.config.seed, step, self.ranks.rank * len(batches) + index)[0] >> 1)
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        batch = batches[index]
        if not self.task.normalises_pixels:
            batch = dataclasses.replace(batch, media=self.task.encoder.normalise(batch.media))
        with self.precision.autocast(), self.first_forward.running() if index == 0 else contextlib.nullcontext():
            return self.parallel.module(batch)

    def _add_up(self, batches: list[Batch], step: int) -> Tensor:
        total = torch.zeros((), device=self.ranks.device)
        for index, batch in enumerate(batches):
            with self.parallel.exchanging(index == len(batches) - 1):
                loss = self.task.loss([self._forward(batches, index, step)], [batch]) / len(batches)
                self.scaler.scale(loss).backward()
            total = total + loss.detach()
        return total

    def _replay(self, batches: list[Batch], step: int) -> Tensor:
        """Take the loss once, on cached outputs, and push its gradient back through each micro-batch in turn."""
        last = len(batches) - 1
        with self.parallel.exchanging(False):
            with torch.no_grad():
                cached = [self._forward(batches, index, step) for index in range(last)]
            cached = [tuple(output.clone().requires_grad_() for output in outputs) for outputs in cached]
            # The last micro-batch keeps its graph, and needs no replay.
            loss = self.task.loss([*cached, self._forward(batches, last, step)], batches)
            self.scaler.scale(loss).backward()
        statistics = [buffer.clone() for buffer in self._statistics]
        for index, leaves in enumerate(cached):
            with self.parallel.exchanging(index == last - 1):
                live = [
                    pair
                    for pair in zip(self._forward(batches, index, step), leaves, strict=True)
                    if pair[0].requires_grad
                ]
                # An output that the loss ignored gets zeros, because DDP waits to hear from every parameter.
                gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for _, leaf in live]
                torch.autograd.backward([output for output, _ in live], gradients)
        for buffer, seen_once in zip(self._statistics, statistics, strict=True):
            buffer.copy_(seen_once)
        return loss.detach()

    @torch.no_grad()
    def _update(self, step: int, norm: Tensor, skipped: Tensor) -> float:
        config, factor = self.config, self.schedule.factor(step)
        # The fused kernel divides as it goes, so clipping needs no pass of its own.
        divisor = ((norm + 1e-6) / config.grad_clip).clamp_min(1).float() if config.grad_clip else None
        self.optimizer.step(Update(factor, self.schedule.momentum(step), divisor, skipped.float()))
        self.optimizer.zero_grad()
        if self.scaler.is_enabled():
            self.scaler.update()
            # Bad batches halve it too. Far below 1 every gradient rounds to zero, and the steps only look healthy.
            self.scaler._scale.clamp_(min=min(1.0, config.loss_scale))  # type: ignore[union-attr]
        self.task.end_step()
        if self.average:
            # A young average follows closely, or the initial weights would haunt a short run.
            decay = min(config.ema_decay, step / (step + 9))
            torch._foreach_lerp_(list(self.average.values()), list(self.trained.values()), 1 - decay)
        return (config.lr or 0.0) * factor

    def _state(self) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        """Every tensor that a checkpoint holds: its file, its name, this rank's part, and the weight it follows."""
        for name, weight in self.weights.items():
            if self.task.is_saved(name):
                yield "model", name, self.parallel.own_part(weight).detach(), weight
        for name, kind, tensor in self.optimizer.tensors():
            yield "optimizer", f"{name}/{kind}", tensor, self.weights[name]
        for name, tensor in self.average.items():
            yield "ema", name, tensor, self.weights[name]

    def whole_state(self) -> Iterator[tuple[str, str, Tensor]]:
        """The state, one whole tensor at a time. All ranks must walk through it."""
        for file, name, own, weight in self._state():
            yield file, name, self.parallel.whole(own, weight)

    def load_state(self, files: Mapping[str, Mapping[str, Tensor]], scaler: dict) -> None:
        """What the checkpoint lacks, after an allowed change of settings, starts afresh."""
        for file, name, own, weight in self._state():
            stored = files.get(file, {}).get(name, files["model"].get(name) if file == "ema" else None)
            if stored is not None:
                own.copy_(self.parallel.divide(stored, weight))
        if scaler and self.scaler.is_enabled():
            scale = max(scaler["scale"], min(1.0, self.config.loss_scale))
            self.scaler.load_state_dict(scaler | {"scale": scale, "growth_interval": self.config.loss_scale_interval})

    @contextlib.contextmanager
    def evaluated_task(self) -> Iterator[Task]:
        """The task in evaluation mode, whole, the same on all ranks, and with averaged weights if there are any."""
        task = self._spare or self.task
        with torch.no_grad():
            if self.ranks.size > 1:
                for buffer in self._statistics:
                    torch.distributed.broadcast(buffer, 0)
            if self._spare:
                for name, tensor in self._spare.to(self.ranks.device).weights().items():
                    own = self.average.get(name, self.parallel.own_part(self.weights[name]))
                    tensor.copy_(self.parallel.whole(own, self.weights[name]))
        try:
            with torch.compiler.set_stance("force_eager"):  # evaluation's ragged batches would each compile anew
                yield task.eval()
        finally:
            task.train()
            if self._spare:
                self._spare.cpu()
