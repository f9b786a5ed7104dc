"""Writing records to the console, JSON Lines, TensorBoard and Weights & Biases. These run on rank 0 only."""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dali_pipe.base.hashing import digest
from dali_pipe.storage.fs import atomic_write
from trainer.engine.run import Callback, Run
from trainer.engine.speed import describe_rates
from trainer.evaluation.report import Report
from trainer.runtime.extras import import_extra
from trainer.runtime.outcome import NEEDS_ATTENTION
from trainer.runtime.rendezvous import finish_within
from trainer.settings.stored import settings_of
from trainer.store.lines import json_line, read_lines

log = logging.getLogger("daliclip")
_WANDB_SECONDS = 60.0


class Console(Callback):
    """A progress bar on a terminal, and plain lines elsewhere. train.log gets the lines either way."""

    _bar: tqdm | None = None

    def on_start(self, run: Run) -> None:
        layout = "{percentage:3.0f}% {bar:12} {n}/{total} {desc}"
        self._bar = tqdm(total=run.steps, initial=run.step, disable=None, dynamic_ncols=True, bar_format=layout)

    def on_step(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        reserved = record["reserved_gb"]
        parts = [
            f"loss {record['loss']:.4f}",
            describe_rates(record["samples_per_s_rank"]),
            f"{timedelta(seconds=round(record['seconds_left']))} left",
            f"lr {record['lr']:.2e}",
            f"data wait {record['data_wait']:.0%}",
            f"{record['memory_gb']:.1f} GB" + (f" ({reserved:.1f} reserved)" if reserved else ""),
            f"{record['tflops']:.3g} TFLOP/s" if record["mfu"] is None else f"MFU {record['mfu']:.1%}",
        ]
        parts += [f"loss scale {record['loss_scale']:g}"] if run.state.scaler.is_enabled() else []
        parts += [f"slow rank {record['slow_rank']}"] if record["slow_rank"] is not None else []
        parts += [f"{name} {value:.4g}" for name, value in run.metrics.beside(()).items()]
        has_bar = self._bar is not None and not self._bar.disable
        if self._bar is not None and has_bar:
            self._bar.set_description_str(" | ".join(parts))
        log.info(" | ".join([f"step {run.step}/{run.steps}", *parts]), extra={"file_only": has_bar})

    def on_validation(self, run: Run, name: str, report: Report) -> None:
        log.info(f"step {run.step} {name}: {report.summary()}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class JsonLines(Callback):
    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self._append(run, run.store.metrics, record)

    def on_validation(self, run: Run, name: str, report: Report) -> None:
        self._append(run, run.store.validation, {"step": run.step, "set": name, **report.metrics})

    def on_checkpoint(self, run: Run) -> None:
        # Or a power cut could keep the checkpoint and lose the lines before it.
        for path in filter(Path.exists, (run.store.metrics, run.store.validation)):
            self._append(run, path, None)

    def _append(self, run: Run, path: Path, record: dict[str, Any] | None) -> None:
        try:
            with open(path, "a", encoding="utf-8") as file:
                if record is None:
                    os.fsync(file.fileno())
                else:
                    file.write(json_line(record))
        except OSError as error:
            run.request_stop(NEEDS_ATTENTION, f"{path}: could not be written: {error.strerror}")


class Pictures(Callback):
    """Each validation set's latest picture."""

    def on_validation(self, run: Run, name: str, report: Report) -> None:
        if report.picture:
            path = run.store.examples / f"{name}.png"
            try:
                with atomic_write(path) as file:
                    report.picture.save(file, "PNG")
            except OSError as error:
                log.warning(f"{path}: step {run.step}'s picture could not be written: {error.strerror}")


def _scalars(record: dict[str, Any]) -> dict[str, float]:
    scalars = {
        f"train/{name}": value for name, value in record.items() if isinstance(value, int | float) and name != "step"
    }
    return scalars | {f"samples_per_s/rank_{rank}": rate for rank, rate in enumerate(record["samples_per_s_rank"])}


def _validation_scalars(name: str, report: Report) -> dict[str, float]:
    return {f"{name}/{metric}": value for metric, value in report.metrics.items() if isinstance(value, int | float)}


class _Service(Callback):
    """A logger that the run can do without. If it fails it says so once, and training goes on."""

    _title: str
    _has_failed = False

    def _attempt(self, work: Callable[[], object]) -> None:
        try:
            if not self._has_failed:
                work()
        except Exception as error:  # each client has exceptions of its own
            self._has_failed = True
            log.warning(f"{self._title} logging has stopped: {error}")


class TensorBoard(_Service):
    _title = "TensorBoard"
    _writer: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        def start() -> None:
            # Hides what an interrupted attempt logged after its last checkpoint, or all of it if there is none.
            first = run.step + (run.step in run.store.checkpoints())
            self._writer = SummaryWriter(run.store.tensorboard, purge_step=first, flush_secs=20)

        self._attempt(start)

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self._write(run, _scalars(record))

    def on_validation(self, run: Run, name: str, report: Report) -> None:
        self._write(run, _validation_scalars(name, report))
        if report.picture:
            pixels = np.asarray(report.picture)
            self._attempt(lambda: self._writer.add_image(f"{name}/examples", pixels, run.step, dataformats="HWC"))

    def on_checkpoint(self, run: Run) -> None:
        self._attempt(lambda: self._writer.flush())

    def _write(self, run: Run, scalars: dict[str, float]) -> None:
        self._attempt(lambda: [self._writer.add_scalar(tag, value, run.step) for tag, value in scalars.items()])

    def close(self) -> None:
        if self._writer:
            self._attempt(self._writer.close)


class WeightsAndBiases(_Service):
    _title = "Weights & Biases"

    def __init__(self) -> None:
        self._wandb = import_extra("wandb", "wandb")
        self._session: Any = None

    def on_start(self, run: Run) -> None:
        def start() -> None:
            # Every start that resumes lands on the same page, and a new run in the same folder on another.
            folder, begun = (
                run.folder.resolve(),
                [start["id"] for start in read_lines(run.store.starts) if "id" in start],
            )
            self._session = self._wandb.init(
                project=run.config.wandb_project,
                name=folder.name,
                id=digest(run.store.url or str(folder), *begun[-1:]),
                resume="allow",
                dir=folder,
            )
            self._session.config.update(settings_of(run.config), allow_val_change=True)
            self._session.define_metric("*", step_metric="step")

        self._patience = min(_WANDB_SECONDS, run.config.hang_timeout / 4)
        self._attempt(lambda: self._in_time(start))

    def _in_time(self, work: Callable[[], object]) -> None:
        """In an outage the client keeps trying, for longer than the watchdog waits."""
        try:
            finish_within(self._patience, work)
        except TimeoutError:
            raise TimeoutError(f"no answer within {self._patience:g} s. `wandb sync` can send it later.") from None

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self._attempt(lambda: self._session.log(_scalars(record) | {"step": run.step}))

    def on_validation(self, run: Run, name: str, report: Report) -> None:
        self._attempt(lambda: self._session.log(_validation_scalars(name, report) | {"step": run.step}))

    def close(self) -> None:
        if self._session:
            self._attempt(lambda: self._in_time(self._session.finish))
