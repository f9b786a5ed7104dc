"""The daliclip command."""

import contextlib
import dataclasses
import importlib
import importlib.metadata
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import tune_allocator
from dali_pipe.storage.credentials import without_secrets
from launch.parsing import settings
from launch.parsing.arguments import parse
from launch.supervision.exits import exit_status, leave, leave_quietly_on_signals
from launch.supervision.supervisor import supervise_if_needed
from trainer.runtime.dist_env import noting_the_start
from trainer.runtime.logs import end_with_the_reader, outliving_the_console
from trainer.settings.config import TrainConfig
from trainer.settings.passes import ComparisonSettings, CurateSettings, MergeSettings, MineSettings, SearchSettings


class Command(NamedTuple):
    settings: type
    runner: str  # module:function, imported only when it runs
    positional: str | None = None
    on_ranks: bool = False
    hang_timeout: float = TrainConfig.hang_timeout  # where its settings have none


COMMANDS = {
    "demo": Command(settings.DemoSettings, "commands.demo:run_demo"),
    "train": Command(TrainConfig, "commands.model_commands:run_train", on_ranks=True),
    "inspect": Command(settings.InspectSettings, "commands.data_commands:run_inspect", "source"),
    "index": Command(settings.IndexSettings, "commands.data_commands:run_index", "source"),
    "cache": Command(settings.CacheSettings, "commands.cache:run_cache"),
    "pack": Command(settings.PackSettings, "commands.data_commands:run_pack", "source"),
    "curate": Command(CurateSettings, "commands.model_commands:run_curate", "data", on_ranks=True),
    "eval": Command(ComparisonSettings, "commands.evaluate:run_eval", on_ranks=True),
    "embed": Command(settings.EmbedSettings, "commands.model_commands:run_embed", on_ranks=True),
    "search": Command(SearchSettings, "commands.model_commands:run_search", "file text"),
    "mine": Command(MineSettings, "commands.model_commands:run_mine", "data", on_ranks=True),
    "merge": Command(MergeSettings, "commands.model_commands:run_merge", "models"),
    "export": Command(settings.ExportSettings, "commands.model_commands:run_export", "run"),
    "status": Command(settings.StatusSettings, "commands.status:run_status", "run"),
    "plan": Command(settings.PlanSettings, "commands.plan:run_plan"),
    "submit": Command(settings.SubmitSettings, "schedulers:run_submit"),
    "from-open-clip": Command(settings.FromOpenClipSettings, "commands.from_open_clip:run_from_open_clip"),
    "benchmark": Command(settings.BenchmarkSettings, "commands.benchmark:run_benchmark", "measures"),
    "bottleneck": Command(settings.BottleneckSettings, "commands.model_commands:run_bottleneck", on_ranks=True),
    "doctor": Command(settings.DoctorSettings, "commands.doctor:run_doctor", on_ranks=True, hang_timeout=120),
}


def _overview() -> str:
    lines = [
        f"  {name:<16}{(command.settings.__doc__ or '').split('. ')[0].split(':')[0].rstrip('.')}"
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
    if name in ("submit", "from-open-clip"):
        at = rest.index("--") if "--" in rest else len(rest)
        rest, passed_on = rest[:at], [rest[at + 1 :]]
    chosen = parse(name, command.settings, rest, command.positional)
    if any(field.metadata["writes"] for field in dataclasses.fields(chosen)):
        from trainer.settings.outputs import check_outputs_of

        check_outputs_of(chosen)
    if command.on_ranks and (status := supervise_if_needed(arguments, chosen)) is not None:
        return status
    if name == "inspect" and chosen.jsonl and not chosen.sheet:  # the listing is all its work, as in `... | head`
        end_with_the_reader()
    module, function = command.runner.split(":")
    # Training has a watchdog of its own, which knows the steps.
    with _watched(name, chosen) if command.on_ranks and name != "train" else contextlib.nullcontext():
        return getattr(importlib.import_module(f"launch.{module}"), function)(chosen, *passed_on) or 0


@contextlib.contextmanager
def _watched(name: str, chosen: Any) -> Iterator[None]:
    from trainer.runtime.ranks import join_ranks
    from trainer.runtime.watchdog import Watchdog

    timeout = getattr(chosen, "hang_timeout", COMMANDS[name].hang_timeout)
    ranks = join_ranks(getattr(chosen, "device", "auto"), timeout)
    with Watchdog(None, ranks.rank, ranks.size, timeout, ranks.store, ranks.device, f"in `daliclip {name}`"):
        yield


def run(arguments: Sequence[str]) -> int:
    """Run a command in this process, and return its exit status."""
    with noting_the_start(), outliving_the_console():
        return exit_status(lambda: _dispatch(list(arguments)))


def main() -> None:
    for stream in ("stdout", "stderr"):  # or the next file to be opened would take a closed stream's number
        if getattr(sys, stream) is None:
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
            os.set_inheritable(getattr(sys, stream).fileno(), True)
    if isinstance(sys.stdout, io.TextIOWrapper):  # clusters often run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["train"]:
        leave_quietly_on_signals()
    tune_allocator()
    arguments, sys.argv = sys.argv[1:], list(map(without_secrets, sys.argv))  # which libraries record
    leave(run(arguments))
