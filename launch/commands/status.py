"""daliclip status."""

import collections
import contextlib
import dataclasses
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml

from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs
from launch.commands.table import print_table
from launch.parsing.settings import StatusSettings
from trainer.settings.config import TrainConfig
from trainer.settings.setting import flag, names_with
from trainer.store.bucket import LONGEST_ROUND_SECONDS, looked_at
from trainer.store.lines import json_line, read_lines
from trainer.store.lock import is_alive
from trainer.store.run_folder import RunFolder, step_of


def _runs_in(place: str) -> list[str]:
    """The run itself, or those directly below it."""

    def is_run(folder: str) -> bool:
        return RunFolder.is_one(fs.children(folder))

    inside = [] if is_run(place) else [f"{place.rstrip('/')}/{name}" for name in fs.children(place)]
    return list(filter(is_run, inside)) or [place]


def _best(folder: RunFolder) -> dict[str, Any]:
    """The score that chose the best checkpoint."""
    step, (name, metric) = step_of(folder.best_checkpoint() or Path()), _ranking(folder)
    lines = (line for line in read_lines(folder.validation) if (line["step"], line["set"]) == (step, name))
    score = next(lines, {}).get(metric)
    return {"best_step": step, "best_metric": f"{name}/{metric}" if score is not None else None, "best_score": score}


def _ranking(folder: RunFolder) -> tuple[str | None, str]:
    record = next(read_lines(folder.retention), {})
    if rankings := record.get("rankings"):
        names = {key: name for name, key in record["names"].items()}
        return names.get(rankings[-1]["data"]), rankings[-1]["metric"]
    first = next(read_lines(folder.validation), {})
    return first.get("set"), "loss" if "loss" in first or not first else "top1"


def describe_run(run: str, folder: RunFolder) -> dict[str, Any]:
    def place_of(step: int | None) -> str | None:
        return None if step not in checkpoints else f"{run.rstrip('/')}/{checkpoints[step].relative_to(folder.path)}"

    status, checkpoints = folder.read_status(), folder.checkpoints()
    if not status and not checkpoints:
        raise InputError(f"{run}: is not a run folder, or its job has not started yet")
    alive = is_alive(folder, LONGEST_ROUND_SECONDS * fs.is_remote(run))
    latest = max(checkpoints, default=0) or None
    state = status.get("state", "unknown")
    best, last = _best(folder), next(iter(collections.deque(read_lines(folder.metrics), 1)), {})
    return {
        "run": run,
        "state": "dead" if state == "running" and not alive else state,
        "alive": alive,
        **{
            name: status.get(name)
            for name in ("step", "steps", "loss", "samples_per_s_total", "seconds_left", "host", "pid", "message")
        },
        "checkpoint_step": latest,
        "checkpoint": place_of(latest),
        **best,
        "best_checkpoint": place_of(best["best_step"]),
        **{name: last.get(name) for name in ("epoch", "seconds_trained")},
        "seconds_since_heartbeat": time.time() - status["time"] if status else None,
    }


def run_status(settings: StatusSettings) -> None:
    places = [run for place in settings.run for run in _runs_in(place)]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {place: looked_at(place, Path(scratch, str(at))) for at, place in enumerate(places)}
        runs = [describe_run(*pair) for pair in folders.items()]
        for run, differing in zip(runs, _differing_settings(list(folders.values())), strict=True):
            run |= {"settings": differing} if places != list(settings.run[:1]) else {}
        if settings.plot:
            from launch.commands.curves import plot_curves

            plot_curves(
                {place: (folder, *_ranking(folder)) for place, folder in folders.items()},
                settings.metric,
                settings.plot,
            )
    is_single = places == list(settings.run[:1])
    if settings.json:
        lines = [json_line(run).strip() for run in runs]
        print(lines[0] if is_single else f"[{', '.join(lines)}]")
    elif is_single:
        _print_run(runs[0])
    else:
        _print_table(runs)


def _print_table(runs: list[dict[str, Any]]) -> None:
    def shown(value: Any, form: str) -> str:
        return "" if value is None else format(value, form)

    rows = [["run", "state", "step", "hours", "loss", "best", "", "best checkpoint"]]
    for run in runs:
        hours = run["seconds_trained"] and run["seconds_trained"] / 3600
        steps = f"{run['step']:,}/{run['steps']:,}" if run["steps"] else ""
        best = shown(run["best_score"], ".4f"), run["best_metric"] or "", run["best_checkpoint"] or ""
        rows.append([run["run"], run["state"], steps, shown(hours, ".2f"), shown(run["loss"], ".4f"), *best])
    names = list(dict.fromkeys(name for run in runs for name in run["settings"]))
    cells = [list(map(flag, names)), *([_setting(run["settings"].get(name)) for name in names] for run in runs)]
    print_table([[*row[:-1], *more, row[-1]] for row, more in zip(rows, cells, strict=True)])


def _setting(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return " ".join(text.split()) if len(text) <= 40 else f"...{' '.join(text.split())[-37:]}"


def _differing_settings(folders: list[RunFolder]) -> list[dict[str, Any]]:
    """Each run's values of the settings that differ, but for those that only say where and how it was started."""

    def read(folder: RunFolder) -> dict[str, Any]:
        with contextlib.suppress(OSError, yaml.YAMLError, TypeError, ValueError):
            return dict(yaml.safe_load(folder.resolved.read_bytes()))
        return {}

    stored = list(map(read, folders))
    incidental = {"output", *names_with(TrainConfig, "per_start"), *names_with(TrainConfig, "per_node")}
    names = [field.name for field in dataclasses.fields(TrainConfig) if field.name not in incidental]
    names = [name for name in names if len({repr(settings[name]) for settings in stored if name in settings}) > 1]
    return [{name: settings.get(name) for name in names} for settings in stored]


def _print_run(run: dict[str, Any]) -> None:
    detail = (
        f"process {run['pid']} on {run['host']}" if run["alive"] else run["message"] or "the same command resumes it"
    )
    print(f"{run['state']}: {detail}")
    if run["steps"]:
        print(
            f"step {run['step']:,} of {run['steps']:,}"
            + (f", loss {run['loss']:.4f}" if run["loss"] is not None else "")
        )
    if run["samples_per_s_total"]:
        print(f"{run['samples_per_s_total']:,.1f} samples/s, {timedelta(seconds=round(run['seconds_left']))} left")
    print(f"last checkpoint: {run['checkpoint'] or 'none yet'}")
    if run["best_metric"]:
        print(f"best: {run['best_metric']} {run['best_score']:.4f}, at {run['best_checkpoint']}")
