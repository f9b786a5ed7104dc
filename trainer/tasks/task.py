"""What the loop needs from a job: a model, and a function from batches to a loss."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dali_pipe.batch import Batch
from trainer.data.training import TrainData
from trainer.evaluation.report import Evaluation, Report
from trainer.models.encoder import Encoder
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig

Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Defaults:
    """What a task would have for the settings that the user left open."""

    loss: str | None
    lr: float
    weight_decay: float


class Task(nn.Module):
    # Whether a sample's loss depends on the rest of the global batch. If so, accumulation replays micro-batches.
    couples_samples = False
    needs_captions = False
    always_autocasts = False  # whether every product in the blocks runs under the step's autocast
    normalises_pixels = False  # whether `forward` takes the loader's 8-bit pixels, and not floats

    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, facts: dict[str, Any]) -> None:
        """`facts` are what `learn_facts` found when the run began; checkpoints keep them."""
        super().__init__()
        self.config, self.encoder, self.facts = config, encoder, facts
        self.ranks = ranks

    @staticmethod
    def defaults(config: TrainConfig, encoder: Encoder) -> Defaults:
        raise NotImplementedError

    @staticmethod
    def learn_facts(config: TrainConfig, data: TrainData) -> dict[str, Any]:
        return {}

    def initialise(self) -> None:
        """Called once, when a run begins afresh."""

    def prepare(self, data: TrainData, precision: Precision) -> None:
        """Long work that each start needs, done before the loop and its watchdog begin."""

    def forward(self, batch: Batch) -> Outputs:
        """Runs under autocast, and holds every use of a parameter."""
        raise NotImplementedError

    def loss(self, outputs: list[Outputs], batches: list[Batch]) -> Tensor:
        """This rank's loss, in float32, from its micro-batches. The mean over ranks is the step's loss."""
        raise NotImplementedError

    def evaluate(self, evaluation: Evaluation) -> Report:
        raise NotImplementedError

    def batches(self, data: TrainData, start: int) -> Generator[Batch, None, None]:
        """This rank's micro-batches, from global batch `start` on."""
        packer = self.encoder.row_packer(self.ranks.device, training=True) if self.needs_captions else None
        return data.batches(start, needs_captions=self.needs_captions, packer=packer)

    def begin_step(self, step: int) -> bool:
        """Returns whether this changed which parameters train."""
        return False

    def end_step(self) -> None:
        """Called after each update, without gradient."""

    def observations(self) -> dict[str, float]:
        """Figures to log beside the loss."""
        return {}

    def chance_loss(self) -> float | None:
        """The loss of a model that has learned nothing."""
        return None

    def flops(self, batch: Batch) -> float | None:
        """The arithmetic really done for a batch, forward and backward, where the task can count it."""
        return None

    def weights(self) -> dict[str, Tensor]:
        """All parameters and buffers, live, under the names that checkpoints use."""
        own = {
            name: tensor for name, tensor in self.state_dict(keep_vars=True).items() if not name.startswith("encoder.")
        }
        return self.encoder.weights() | own

    def is_saved(self, name: str) -> bool:
        return self.encoder.spec.lora is None or self.encoder.is_new(name)

    def roles(self, name: str) -> list[str]:
        """The prefixes of the settings that may give this parameter its learning rate and decay, in order."""
        if name.partition(".")[0] in self._modules:
            return ["new"]
        tower = self.encoder.tower_of(name)
        return ["new"] * self.encoder.is_new(name) + ([tower] if tower else [])

    def is_undecayed(self, name: str) -> bool:
        return name in self.encoder.undecayed()

    def blocks(self) -> Iterable[nn.Module]:
        """The repeated units, which FSDP shards one by one."""
        return self.encoder.blocks("media") + self.encoder.blocks("text")

    def compile_towers(self, compile: Callable[[Callable], Callable]) -> None:
        self.encoder.encode_media = compile(self.encoder.encode_media)  # type: ignore[method-assign]

    def compile_loss(self, compile: Callable[[Callable], Callable]) -> None:
        """For a loss with enough arithmetic to gain from it."""
