"""A request with every open choice settled. Durations become steps here and nowhere else."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError
from trainer.settings.config import TrainConfig

DEFAULT_BATCH = 64
DEFAULT_EPOCHS = 32


class Defaults(NamedTuple):
    """What a task would have for the settings that the user left open."""

    loss: str | None = None
    lr: float = 5e-4
    weight_decay: float = 0.2
    new_lr: float | None = None
    caption_loss: float | None = None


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
    sample_offset: int = 0  # what the steps before a fork saw beyond this global batch, or fell short of it

    @property
    def early_stages(self) -> list[tuple[int, int]]:
        """The last step of each, and its image size."""
        length = self.steps - self.schedule_start
        return [(self.schedule_start + int(end * length + 1e-9), size) for size, end in self.config.early_stages]

    def image_size_at(self, step: int) -> int | None:
        """None is the model's own."""
        return next((size for last, size in self.early_stages if step <= last), None)

    def samples_seen(self, step: int) -> int:
        return step * self.global_batch + self.sample_offset


def make_plan(
    config: TrainConfig,
    defaults: Defaults,
    ranks: int,
    samples: int,
    epoch_size: int,
    saved: dict[str, Any] | None = None,
    fitting: int | None = None,
    step: int = 0,
    seen: int = 0,
) -> Plan:
    """`saved`, `step` and the samples `seen` are a checkpoint's. Its run began with `epoch_size` samples."""
    global_batch, micro_batch = batch_sizes(config, ranks, saved, fitting)
    offset, length = seen - step * global_batch, int(config.samples or 0) or (config.epochs or DEFAULT_EPOCHS) * samples
    steps = config.steps or math.ceil((length - offset) / global_batch)
    lr, decay = config.lr or defaults.lr, defaults.weight_decay if config.optimizer not in ("adam", "sgd") else 0.0
    intervals: dict[str, Any] = {}
    for name in ("val", "checkpoint", "keep"):
        if epochs := getattr(config, f"{name}_epochs"):
            intervals |= {f"{name}_every": math.ceil(epochs * samples / global_batch), f"{name}_epochs": None}
    settled = dataclasses.replace(
        config,
        loss=config.loss or defaults.loss,  # type: ignore[arg-type]
        caption_loss=defaults.caption_loss if config.caption_loss is None else config.caption_loss,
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
    freeze_step = 1 + max(0, math.ceil((config.freeze_after_epochs * epoch_size - offset) / global_batch))
    freeze_step, accumulation = freeze_step if config.freeze_after_epochs else 1, global_batch // (ranks * micro_batch)
    return Plan(settled, steps, global_batch, micro_batch, accumulation, lr, freeze_step, sample_offset=offset)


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
