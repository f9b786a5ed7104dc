"""A run in progress: what the loop and its callbacks share."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from dali_pipe.loading.batch import Batch
from trainer.data.training import TrainData
from trainer.data.validation import ValidationSet
from trainer.engine.metrics import Metrics
from trainer.engine.state import TrainingState
from trainer.engine.step import Stepper, StepResult
from trainer.evaluation.report import Report
from trainer.models.tower import Flops
from trainer.runtime.outcome import DONE, RUN_AGAIN, Outcome
from trainer.runtime.ranks import Ranks
from trainer.runtime.watchdog import Watchdog
from trainer.settings.config import TrainConfig
from trainer.settings.plan import Plan
from trainer.store.mirror import Mirror
from trainer.store.run_folder import RunFolder
from trainer.tasks.task import Task


class Callback:
    """Hooks run on every rank, in the order of the list, so they may use collectives.

    The loop calls `on_start`, then for each step `on_step`, `on_log`, `on_validation` and `on_checkpoint`.
    """

    def on_start(self, run: "Run") -> None:
        """`run.step` is 0, or the step that was resumed."""

    def on_step(self, run: "Run") -> None:
        """After every step. Reading `run.result` waits for the device, so do that only if `run.is_logging`."""

    def on_log(self, run: "Run", record: dict[str, Any]) -> None:
        """With a line of metrics.jsonl. Numbers added to it under new names reach the loggers."""

    def on_validation(self, run: "Run", name: str, report: Report) -> None:
        """Once for each validation set."""

    def on_checkpoint(self, run: "Run") -> None:
        """Just before a checkpoint is taken: bring files and `run.counts` up to date."""

    def on_end(self, run: "Run") -> None:
        """After the last step, or a stop that the ranks agreed on. The last checkpoint is on disk."""

    def close(self) -> None:
        """Also after an error, so no collectives here."""


def severity(stop: Outcome) -> tuple[bool, int]:
    """Of several reasons to stop the gravest is reported, so that no trouble hides behind a signal or an early end."""
    return (False, -stop.status) if stop.status in (DONE, RUN_AGAIN) else (True, stop.status)


@dataclass
class Run:
    plan: Plan
    ranks: Ranks
    data: TrainData
    validation_sets: list[ValidationSet]
    stepper: Stepper
    step: int = 0
    skipped_batches: int = 0  # how far the data is ahead of the step
    flops: Flops = Flops()
    early_flops: dict[int, Flops] = field(default_factory=dict)  # by --early-image-size
    # Totals that checkpoints carry along. They are logged, unless their name starts with an underscore.
    counts: dict[str, float] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)  # what the closing message of a finished run must add
    metrics: Metrics = field(default_factory=Metrics)
    status: dict[str, Any] = field(default_factory=dict)  # rank 0's goes to status.json
    mirror: Mirror | None = None  # on rank 0, for a run in a bucket
    callbacks: list[Callback] = field(default_factory=list)
    speed: Callback | None = None  # the loop's own `SpeedCallBack`, which it calls before those
    watchdog: Watchdog = field(default_factory=lambda: Watchdog(None, 0, 1, math.inf))  # the job's own replaces it

    batches: list[Batch] = field(default_factory=list)  # of the latest step
    result: StepResult = field(init=False)
    seconds_trained: float = 0.0  # up to the latest record, without start-up and validation
    seconds_waited: float = 0.0  # for data

    # Any one rank may ask, at any time. All ranks learn of it before the next step.
    stop_request: Outcome | None = None
    save_request: bool = False
    save_agreed: bool = False

    def __post_init__(self) -> None:
        self.config: TrainConfig = self.plan.config
        self.steps = self.plan.steps
        self.state: TrainingState = self.stepper.state
        self.task: Task = self.state.task
        self.store = RunFolder(self.config.output)
        self.folder: Path = self.store.path

    @property
    def is_logging(self) -> bool:
        return self.step % self.config.log_every == 0 or self.step in (1, self.steps)

    def log(self, /, **figures: float | Tensor) -> None:
        """Add figures to the next record, or, from `on_validation`, to that set's scores. Rank 0's are written."""
        self.metrics.add(figures)

    def request_stop(self, status: int, message: str, deliberate: bool = False) -> None:
        request = Outcome(status, message, deliberate)
        self.stop_request = max(self.stop_request or request, request, key=severity)
