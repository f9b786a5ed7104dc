"""daliclip status."""

import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from dali_pipe.errors import InputError
from launch.settings import StatusSettings
from trainer.store.lines import json_line
from trainer.store.lock import is_alive
from trainer.store.run_folder import RunFolder


def describe_run(run: Path) -> dict[str, Any]:
    folder = RunFolder(run)
    status, checkpoints = folder.read_status(), folder.checkpoints()
    if not status and not checkpoints:
        raise InputError(f"{run}: is not a run folder, or its job has not started yet")
    alive = is_alive(folder)
    latest = max(checkpoints, default=None)
    state = status.get("state", "unknown")
    return {
        "state": "dead" if state == "running" and not alive else state,
        "alive": alive,
        **{
            name: status.get(name)
            for name in ("step", "steps", "loss", "samples_per_s_total", "seconds_left", "host", "pid", "message")
        },
        "checkpoint_step": latest,
        "checkpoint": None if latest is None else str(checkpoints[latest]),
        "seconds_since_heartbeat": time.time() - status["time"] if status else None,
    }


def run_status(settings: StatusSettings) -> None:
    run = describe_run(Path(settings.run))
    if settings.json:
        print(json_line(run).strip())
        return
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
