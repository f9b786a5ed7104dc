"""Results as JSON, a table and a plot."""

import dataclasses
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.bench import Result
from dali_pipe.base.processes import usable_cores
from trainer.runtime.versions import versions


def describe_machine(device: str) -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"cpu": name[1] if name else platform.machine(), "cores": usable_cores()}
    return machine | {"gpu": torch.cuda.get_device_name() if device == "cuda" else None, "versions": versions()}


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table_row(result: Result) -> str:
    ratio = f"{result.ratio:.2f}x" if result.ratio else ""
    return f"| {result.measure} | {result.unit} | {_number(result.ours)} | {_number(result.peer)} | {ratio} |"


def as_json(machine: dict[str, Any], results: list[Result], not_measured: dict[str, str]) -> str:
    rows = [dataclasses.asdict(result) | {"ratio": result.ratio} for result in results]
    return json.dumps({"machine": machine, "results": rows, "not_measured": not_measured}, indent=1)


def _hardware(machine: dict[str, Any]) -> str:
    return f"{machine['gpu'] or 'no GPU'}, {machine['cores']} cores of {machine['cpu']}"


def as_table(machine: dict[str, Any], results: list[Result], not_measured: dict[str, str]) -> str:
    lines = [
        f"{_hardware(machine)}; " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "",
    ]
    lines += ["| measure | unit | daliclip | peer | advantage |", "|---|---|--:|--:|--:|", *map(table_row, results), ""]
    lines += [f"Not measured: {name}: {reason.strip().splitlines()[-1]}" for name, reason in not_measured.items()]
    return "\n".join(lines) + "\n"


def write_report(folder: Path, machine: dict[str, Any], results: list[Result], not_measured: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(as_json(machine, results, not_measured))
    (folder / "results.md").write_text(as_table(machine, results, not_measured))
    plot(
        folder / "results.png",
        _hardware(machine),
        [result for result in results if result.ratio and result.unit == "samples/s"],
    )


def plot(path: Path, hardware: str, results: list[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([result.measure for result in results], [result.ratio for result in results], color="#4c8c2b")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="daliclip's throughput over the peer's", title=hardware)
    figure.savefig(path, dpi=100)
