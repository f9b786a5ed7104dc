"""Settling batch sizes and the run's length. Durations become steps here and nowhere else."""

import math
from typing import Any

from dali_pipe.errors import InputError
from trainer.settings.config import TrainConfig

DEFAULT_BATCH = 64
DEFAULT_EPOCHS = 32


def global_batch_size(config: TrainConfig, ranks: int, saved: dict[str, Any] | None, fitting: int | None) -> int:
    size = config.global_batch_size or (saved and saved["global_batch_size"])
    size = size or ranks * (config.batch_size if isinstance(config.batch_size, int) else fitting or DEFAULT_BATCH)
    if size % ranks:
        raise InputError(
            f"the global batch of {size} does not divide among {ranks} ranks. Use a number of ranks that divides it"
            + ("." if saved else f", or --global-batch-size {-(-size // ranks) * ranks}.")
        )
    return size


def micro_batch_size(config: TrainConfig, share: int, saved: dict[str, Any] | None, fitting: int | None) -> int:
    """Samples on a device at a time, when each rank has `share` of the global batch."""
    if isinstance(config.batch_size, int):
        if share > config.batch_size and share % config.batch_size:
            raise InputError(
                f"--batch-size {config.batch_size} does not divide the {share} samples that each rank has of the "
                f"global batch. {_largest_divisor(share, config.batch_size)} would."
            )
        return min(share, config.batch_size)
    return _largest_divisor(share, fitting or (saved["batch_size"] if saved else share))


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0)


def total_steps(config: TrainConfig, samples: int, global_batch: int) -> int:
    return config.steps or math.ceil((config.epochs or DEFAULT_EPOCHS) * samples / global_batch)
