"""Scoring the validation sets: at step 0, at intervals, and at the end."""

import contextlib
import itertools
import time
from collections.abc import Iterator

import torch

from dali_pipe.batch import Batch
from dali_pipe.errors import InputError
from trainer.data import open_dataset
from trainer.evaluation.report import Evaluation
from trainer.run import Callback, Run
from trainer.run_folder import VALIDATION, read_lines
from trainer.validation_sets import best_metric, named_sources


class _Interrupted(Exception):
    pass


class Validation(Callback):
    def __init__(self, run: Run) -> None:
        data = run.data
        sources = named_sources(run.config.val_data)
        self._sets = {
            name: open_dataset(source, data.tokenizer, data.spec, run.config, run.ranks)
            for name, source in sources.items()
        }

    def on_start(self, run: Run) -> None:
        # A stop may have cut this step's validation short.
        lines = run.ranks.on_first(
            lambda: [line for line in read_lines(run.folder / VALIDATION) if line["step"] == run.step]
        )
        self._validate(run, [name for name in self._sets if name not in {line["set"] for line in lines}])

    def on_step(self, run: Run) -> None:
        self._validate(run, list(self._sets))

    def _validate(self, run: Run, names: list[str]) -> None:
        if not names or (run.step % run.config.val_every and run.step != run.steps):
            return
        if run.ranks.device.type == "cuda":
            torch.cuda.synchronize()  # the steps still queued are training time
        started = time.perf_counter()
        with contextlib.suppress(_Interrupted), run.stepper.evaluated_task() as task:
            for name in names:
                report = task.evaluate(self._evaluation(run, name))
                watched_set, metric = best_metric(run.config)
                if name == watched_set and run.config.best_metric and metric not in report.metrics:
                    raise InputError(f"--best-metric: {name} has no {metric}. It has {', '.join(report.metrics)}.")
                if report.picture:
                    (run.folder / "examples").mkdir(exist_ok=True)
                    report.picture.save(run.folder / "examples" / f"{name}.png")
                for callback in run.callbacks:
                    callback.on_validation(run, name, report)
        run.seconds_paused += time.perf_counter() - started

    def _evaluation(self, run: Run, name: str) -> Evaluation:
        def interruptible(batches: Iterator[Batch]) -> Iterator[Batch]:
            # A scheduler allows only seconds between its signal and its kill.
            yield from itertools.takewhile(lambda _: run.stop_request is None, batches)
            if run.ranks.sum([run.stop_request is not None])[0]:
                raise _Interrupted

        config = run.config
        assert isinstance(config.batch_size, int)
        return Evaluation(
            self._sets[name],
            run.data.spec,
            run.data.tokenizer,
            config,
            run.ranks,
            run.stepper.precision,
            config.batch_size,
            config.template,
            threads=config.decode_threads,
            watch=interruptible,
            beat=lambda: run.watchdog.progress(run.step, f"validating on {name}"),
        )
