"""What the loop needs from a job: a model, and a function from batches to a loss."""

import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.loading.batch import Batch
from trainer.data.training import TrainData
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.loss import Outputs, Weighted, WeightedSum
from trainer.losses.own import Loss, OwnTerm, refuse_parameters
from trainer.models.encoder import Encoder
from trainer.models.freezing import frozen_names
from trainer.models.spec import ModelSpec
from trainer.models.tower import Flops
from trainer.models.weights import fit_weights
from trainer.optim.groups import is_matrix
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import Defaults


class Task(nn.Module):
    kind = "contrastive"  # the built-in task whose settings apply
    needs_captions = True
    needs_labels = False  # whether `forward` or the loss reads `batch.info`
    always_autocasts = False  # whether every product in the blocks runs under the step's autocast
    normalises_pixels = False  # whether `forward` takes the loader's 8-bit pixels, and not floats
    terms: Sequence[Weighted] = ()  # unless a user's task has a `loss`

    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, metadata: dict[str, Any]) -> None:
        """`metadata` is what `learn_metadata` found when the run began; checkpoints keep it."""
        super().__init__()
        self.config, self.encoder, self.ranks, self.metadata = config, encoder, ranks, metadata
        self._to_freeze = frozen_names(encoder, config)
        # They come in `batch.arrays`. "media" and "text" stand in for a frozen tower.
        self.arrays: dict[str, SideArray] = {}
        self._added_terms: list[Weighted] = []

    @staticmethod
    def defaults(config: TrainConfig, spec: ModelSpec) -> Defaults:
        if config.lora_rank:
            return Defaults(lr=1e-4, weight_decay=0.01)
        return Defaults(lr=1e-5) if spec.base else Defaults()

    @staticmethod
    def learn_metadata(config: TrainConfig, dataset: Dataset | None) -> dict[str, Any]:
        return {"epoch_size": len(dataset or ())}

    @functools.cached_property
    def objective(self) -> WeightedSum:
        loss = getattr(self, "loss", None)
        return WeightedSum([*(self.terms if loss is None else [Weighted("own", OwnTerm(loss))]), *self._added_terms])

    def add_loss(self, name: str, loss: Loss, weight: float = 1.0) -> None:
        """For a subclass's `__init__`."""
        refuse_parameters(loss, name)
        self._added_terms.append(Weighted(name, OwnTerm(loss), weight))

    def initialise(self) -> None:
        """Called once, when a run begins afresh."""

    def keep_format_1_rules(self) -> None:
        """For a run that began under them, so that it goes on as it would have."""

    def adapt_to(self, data: TrainData) -> None:
        """Before the first forward pass: `data.layout` says what a batch will hold."""

    @classmethod
    def takes_further_inputs(cls, config: TrainConfig) -> bool:
        """Whether it can use grades, titles and negatives."""
        return False

    def prepare(self, data: TrainData, precision: Precision) -> None:
        """Long work that each start needs, done before the loop and its watchdog begin."""

    def forward(self, batch: Batch) -> Outputs:
        """Runs under autocast, and holds every use of a parameter. Gives tensors by name, for the loss."""
        raise NotImplementedError

    def evaluate(self, evaluation: Evaluation) -> Report:
        raise NotImplementedError

    def batches(self, data: TrainData, start: int) -> Generator[Batch, None, None]:
        """This rank's micro-batches, from global batch `start` on."""
        runs_text = self.needs_captions and "text" not in self.arrays
        return data.batches(
            start,
            needs_captions=self.needs_captions,
            describe=self.needs_labels,
            packer=self.encoder.text.row_packer(self.ranks.device, training=True) if runs_text else None,
            arrays=self.arrays,
            needs_media="media" not in self.arrays,
        )

    def freeze(self) -> bool:
        """Apply the --freeze flags. Returns whether that changed which parameters train."""
        names, self._to_freeze = self._to_freeze, []
        if names:
            weights = self.encoder.weights()
            for name in names:
                weights[name].requires_grad_(False)
            self.train(self.training)
        return bool(names)

    def begin_step(self, step: int) -> None:
        """Steps count from 1."""

    def end_step(self) -> None:
        """Called after each update, without gradient."""

    def observations(self) -> dict[str, float]:
        """Metrics to log beside the loss."""
        return {}

    def flops(self, spec: ModelSpec) -> Flops | None:
        """For the images that `spec` describes, where the task can count them. Else a trial does."""
        return None

    @property
    def is_own(self) -> bool:
        return isinstance(self.config.task, OwnCode)

    @property
    def has_own_forward(self) -> bool:
        """Whether a user's code runs in the forward pass, which may then do what ours never does."""
        return self.is_own or self.encoder.spec.own is not None

    def own_weights(self) -> dict[str, Tensor]:
        """The parameters and buffers that the task adds to its encoder."""
        added, seen = {}, {id(tensor) for tensor in self.encoder.state_dict(keep_vars=True).values()}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if id(tensor) not in seen:  # a second name must not get it a second update
                added[name] = tensor
            seen.add(id(tensor))
        return added

    def weights(self) -> dict[str, Tensor]:
        """All parameters and buffers, live, under the names that checkpoints use."""
        return self.encoder.weights() | self.own_weights()

    @torch.no_grad()
    def load(self, stored: Mapping[str, Tensor], origin: str) -> None:
        """The task's own weights, and any adapters, from a checkpoint."""
        weights = self.weights()
        wanted = self.own_weights() | {name: weights[name] for name in stored if name in weights}
        for name, tensor in fit_weights(stored, wanted, origin).items():
            weights[name].copy_(tensor)

    def is_saved(self, name: str) -> bool:
        return self.encoder.spec.lora is None or self.encoder.is_new(name) or name in self._own_names

    def roles(self, name: str) -> list[str]:
        """The prefixes of the settings that may give this parameter its learning rate and decay, in order."""
        if name in self._own_names:
            return ["new"]
        tower = self.encoder.tower_of(name)
        return ["new"] * self.encoder.is_new(name) + ([tower] if tower else [])

    @functools.cached_property
    def _own_names(self) -> set[str]:
        return set(self.own_weights())

    def decayed(self) -> set[str]:
        weights = self.weights()
        matrices = {name for name, w in weights.items() if w.ndim == 2 or is_matrix(w)}
        return set(weights) if self.config.decay_all else matrices - self.encoder.undecayed()

    def layers(self) -> list[nn.Module]:
        """The blocks that this task runs, which FSDP shards one by one."""
        return list(self.encoder.layers().values())

    def compile_towers(self, compile: Callable[[Callable], Callable]) -> None:
        self.encoder.media.trunk = compile(self.encoder.media.trunk)  # type: ignore[method-assign]
