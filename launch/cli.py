"""The daliclip command."""

import importlib
import importlib.metadata
import io
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dali_pipe.errors import InputError
from dali_pipe.processes import spare_page_faults
from launch import settings
from launch.arguments import parse
from launch.exits import exit_status, leave, leave_quietly_on_signals
from launch.supervisor import supervise_if_needed
from trainer.config import TrainConfig


class Command(NamedTuple):
    settings: type
    runner: str  # module:function, imported only when it runs
    positional: str | None = None
    on_ranks: bool = False


COMMANDS = {
    "demo": Command(settings.DemoSettings, "demo:run_demo"),
    "train": Command(TrainConfig, "model_commands:run_train", on_ranks=True),
    "inspect": Command(settings.InspectSettings, "data_commands:run_inspect", "source"),
    "index": Command(settings.IndexSettings, "data_commands:run_index", "source"),
    "pack": Command(settings.PackSettings, "data_commands:run_pack", "source"),
    "eval": Command(settings.EvalSettings, "model_commands:run_eval", on_ranks=True),
    "embed": Command(settings.EmbedSettings, "model_commands:run_embed", on_ranks=True),
    "export": Command(settings.ExportSettings, "model_commands:run_export", "run"),
    "status": Command(settings.StatusSettings, "status:run_status", "run"),
    "submit": Command(settings.SubmitSettings, "submit:run_submit"),
    "bottleneck": Command(settings.BottleneckSettings, "model_commands:run_bottleneck", on_ranks=True),
    "doctor": Command(settings.DoctorSettings, "doctor:run_doctor", on_ranks=True),
}


def _overview() -> str:
    lines = [
        f"  {name:<12}{(command.settings.__doc__ or '').split('. ')[0].split(':')[0].rstrip('.')}"
        for name, command in COMMANDS.items()
    ]
    return "\n".join(["usage: daliclip COMMAND [--help]", "", "Train CLIP-style models on NVIDIA DALI.", "", *lines])


def _dispatch(arguments: list[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(importlib.metadata.version("daliclip") if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        raise InputError(f"{name}: no such command. There are: {', '.join(COMMANDS)}.")
    command, passed_on = COMMANDS[name], []
    if name == "submit":
        at = rest.index("--") if "--" in rest else len(rest)
        rest, passed_on = rest[:at], [rest[at + 1 :]]
    chosen = parse(name, command.settings, rest, command.positional)
    if command.on_ranks and (status := supervise_if_needed(arguments, chosen)) is not None:
        return status
    module, function = command.runner.split(":")
    return getattr(importlib.import_module(f"launch.{module}"), function)(chosen, *passed_on) or 0


def run(arguments: Sequence[str]) -> int:
    """Run a command in this process, and return its exit status."""
    return exit_status(lambda: _dispatch(list(arguments)))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # clusters often run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["train"]:
        leave_quietly_on_signals()
    spare_page_faults()
    leave(run(sys.argv[1:]))
