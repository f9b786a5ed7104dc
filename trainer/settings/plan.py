"""A request with every open choice settled. Durations become steps here and nowhere else."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError
from trainer.settings.config import TrainConfig

DEFAULT_BATCH = 64
DEFAULT_EPOCHS = 32
EARLY_SHARE = 0.8


class Defaults(NamedTuple):
    """What a task would have for the settings that the user left open."""

    loss: str | None = None
    lr: float = 5e-4
    weight_decay: float = 0.2
    new_lr: float | None = None


@dataclass(frozen=True)
class Plan:
    config: TrainConfig  # the settled settings, which `run.config` shows and checkpoints store
    steps: int
    global_batch: int
    micro_batch: int  # on one device at a time
    accumulation: int  # micro-batches in a rank's step
    lr: float  # at its peak
    freeze_step: int  # the first at which the --freeze flags hold
    schedule_start: int = 0  # the step after which the schedule begins

    @property
    def last_early_step(self) -> int:
        """The last at --early-image-size, or 0."""
        early = int(EARLY_SHARE * (self.steps - self.schedule_start))
        return self.schedule_start + early if self.config.early_image_size else 0


def make_plan(
    config: TrainConfig,
    defaults: Defaults,
    ranks: int,
    samples: int,
    epoch_size: int,
    saved: dict[str, Any] | None = None,
    fitting: int | None = None,
) -> Plan:
    """`saved` are a checkpoint's settings, and `epoch_size` the samples that its run began with."""
    global_batch, micro_batch = batch_sizes(config, ranks, saved, fitting)
    steps = config.steps or math.ceil(
        (int(config.samples or 0) or (config.epochs or DEFAULT_EPOCHS) * samples) / global_batch
    )
    lr, decay = config.lr or defaults.lr, defaults.weight_decay if config.optimizer not in ("adam", "sgd") else 0.0
    intervals: dict[str, Any] = {}
    for name in ("val", "checkpoint", "keep"):
        if epochs := getattr(config, f"{name}_epochs"):
            intervals |= {f"{name}_every": math.ceil(epochs * samples / global_batch), f"{name}_epochs": None}
    settled = dataclasses.replace(
        config,
        loss=config.loss or defaults.loss,  # type: ignore[arg-type]
        lr=lr,
        new_lr=config.new_lr or (None if config.lr else defaults.new_lr),
        weight_decay=decay if config.weight_decay is None else config.weight_decay,
        global_batch_size=global_batch,
        batch_size=micro_batch,
        steps=steps,
        epochs=None,
        samples=None,
        **intervals,
    )
    freeze_step = 1 + math.ceil(config.freeze_after_epochs * epoch_size / global_batch)
    return Plan(settled, steps, global_batch, micro_batch, global_batch // (ranks * micro_batch), lr, freeze_step)


def batch_sizes(
    config: TrainConfig, ranks: int, saved: dict[str, Any] | None, fitting: int | None = None
) -> tuple[int, int]:
    """The global batch, and the samples on a device at a time. `fitting` is what --batch-size auto found."""
    given = config.batch_size if isinstance(config.batch_size, int) else None
    size = config.global_batch_size or (saved and saved["global_batch_size"])
    size = size or ranks * (given or fitting or DEFAULT_BATCH)
    if size % ranks:
        raise InputError(
            f"the global batch of {size} does not divide among {ranks} ranks. Use a number of ranks that divides it"
            + ("." if saved else f", or --global-batch-size {-(-size // ranks) * ranks}.")
        )
    share = size // ranks
    limit = min(share, given or fitting or (saved["batch_size"] if saved else share))
    divisor = max(number for number in range(1, limit + 1) if share % number == 0)
    if given and divisor != limit:
        raise InputError(
            f"--batch-size {given} does not divide the {share} samples that each rank has of the global batch. "
            f"{divisor} would."
        )
    return size, divisor
