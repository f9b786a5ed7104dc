"""Everything that a step changes, as the ranks hold it and as a checkpoint does."""

import contextlib
import copy
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from trainer.engine.buffers import Buffers
from trainer.engine.compiling import compile_task, compiler, compiles
from trainer.engine.float8_scales import Float8Scales
from trainer.engine.fsdp import Sharded
from trainer.engine.parallel import OneRank
from trainer.engine.replicated import Replicated
from trainer.models.tower import lineage
from trainer.models.use_order import depths
from trainer.optim.average import MovingAverage
from trainer.optim.groups import Trained, build_optimizer
from trainer.optim.loss_scale import LossScaler
from trainer.runtime.precision import Precision
from trainer.settings.config import TrainConfig
from trainer.tasks.task import Task

_FLOAT8_PEAKS = "float8/peaks"


def _whole_copy(task: Task) -> Task:
    # An activation that a module has kept cannot be copied with its graph.
    kept = (value for module in task.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return copy.deepcopy(task, {id(value): value.detach() for value in kept if not value.is_leaf}).cpu()


def _spread(config: TrainConfig, task: Task, precision: Precision) -> OneRank:
    if task.ranks.size == 1:
        return OneRank(task)
    if config.fsdp:
        return Sharded(task, config.bf16_gradients, precision.name == "bf16")
    return Replicated(task, config.bf16_gradients)


class TrainingState:
    def __init__(self, config: TrainConfig, task: Task, precision: Precision, activation_budget: float = 1.0) -> None:
        self.task, self.ranks, self.precision = task, task.ranks, precision
        sharded, compiled = config.fsdp and self.ranks.size > 1, compiles(config, self.ranks.device)
        depth_of = depths(task.encoder) if config.layer_decay < 1 else {}
        self._spare = _whole_copy(task) if (config.val_data or config.val_split) and sharded else None
        self.float8 = Float8Scales(task) if config.float8 else None
        if compiled:
            compile_task(task, config.cuda_graphs, sharded, activation_budget)
        self.parallel = parallel = _spread(config, task, precision)
        self.weights, self.trained = parallel.weights, parallel.trained
        decayed, blocks = task.decayed(), set(task.encoder.layers())
        self.parameters = [
            Trained(
                name,
                shard,
                task.roles(name),
                name in decayed,
                depth_of.get(name, 0),
                bool(blocks & {*lineage(name)}),
                parallel.shardings.get(name),
            )
            for name, shard in self.trained.items()
        ]
        self.optimizer = build_optimizer(config, self.parameters, parallel.group)
        if compiled:
            self.optimizer.compile(compiler())
        self.scaler = LossScaler(config, self.ranks.device, precision.name == "fp16")
        self.average = MovingAverage(self.trained, config.ema_decay)
        self.buffers = Buffers(task)

    def _beside_weights(self) -> Iterator[tuple[str, str, Tensor, str]]:
        """Each tensor's file and name, this rank's part of it, and the weight that it is divided like."""
        for name, kind, tensor in self.optimizer.tensors():
            yield "optimizer", f"{name}/{kind}", tensor, name
        for name, tensor in self.average.tensors.items():
            yield "ema", name, tensor, name

    def whole_tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """What a checkpoint holds, one whole tensor at a time, after its file and name. All ranks must walk through."""
        for name in self.weights:
            if self.task.is_saved(name):
                yield "model", name, self.parallel.whole_weight(name)
        for file, name, shard, weight in self._beside_weights():
            yield file, name, self.parallel.whole(shard, weight)
        if self.float8:
            yield "optimizer", _FLOAT8_PEAKS, self.float8.peaks

    def load(self, files: Mapping[str, Mapping[str, Tensor]], scaler: dict) -> None:
        """All but the weights, which the task came with. What is missing after an allowed change starts afresh."""
        for file, name, shard, weight in self._beside_weights():
            if name in files[file]:
                self.parallel.load(shard, files[file][name], weight)
        self.scaler.load_state_dict(scaler)
        if self.float8:
            self.float8.load(files["optimizer"].get(_FLOAT8_PEAKS))

    @contextlib.contextmanager
    def evaluated_task(self) -> Iterator[Task]:
        """The task in evaluation mode, whole, the same on all ranks, and with averaged weights if there are any."""
        if self.ranks.size > 1:
            self.buffers.share(statistics=True)
        parallel, averages = self.parallel, self.average.tensors
        with contextlib.ExitStack() as stack, torch.no_grad():
            if (task := self._spare) is not None:
                stack.callback(task.cpu)
                for name, tensor in task.to(self.ranks.device).weights().items():
                    tensor.copy_(
                        parallel.whole(averages[name], name) if name in averages else parallel.whole_weight(name)
                    )
            else:
                task = self.task
                if averages:
                    stack.enter_context(self._averaged_weights())
            stack.callback(task.train)
            with torch.compiler.set_stance("force_eager"):  # evaluation's ragged batches would each compile anew
                yield task.eval()

    @contextlib.contextmanager
    def _averaged_weights(self) -> Iterator[None]:
        """The weights come back from a copy, because a rank that leaves with an error can wait for no other."""
        held = {name: self.weights[name].detach().clone() for name in self.trained}
        self.parallel.adopt_weights()
        self.average.overwrite_weights()
        self.parallel.gather_weights(frozen_too=True)
        try:
            yield
        finally:
            for name, value in held.items():
                self.weights[name].detach().copy_(value)
