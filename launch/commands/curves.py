"""Runs' curves, against steps and against hours of training."""

import io

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from dali_pipe.base.errors import InputError
from dali_pipe.tools.sheet import literally, save_picture
from trainer.store.lines import read_lines
from trainer.store.run_folder import RunFolder


def _hours(lines: list[dict], steps: list[int]) -> np.ndarray:
    """The first release logged rates, and not the time."""
    samples = np.diff([0, *(line["samples"] for line in lines)])
    from_rates = np.cumsum(samples / [line["samples_per_s_total"] for line in lines])
    seconds = [line["seconds_trained"] for line in lines] if "seconds_trained" in lines[0] else from_rates
    return np.interp(steps, [0, *(line["step"] for line in lines)], [0, *seconds]) / 3600


def plot_curves(runs: dict[str, tuple[RunFolder, str | None, str]], metric: str | None, path: str) -> None:
    """Each run comes with the set and the metric that rank its checkpoints."""
    curves: dict[str, list[tuple[str, list[int], np.ndarray, list[float]]]] = {}
    for name, (folder, ranking_set, ranking_metric) in runs.items():
        if not (lines := list(read_lines(folder.metrics))):
            continue
        wanted_set, _, wanted = (metric or ranking_metric).rpartition("/")
        scores = [line for line in read_lines(folder.validation) if line["set"] == (wanted_set or ranking_set)]
        for title, records, key in (("training loss", lines, "loss"), (f"validation {wanted}", scores, wanted)):
            if records := [line for line in records if isinstance(line.get(key), int | float)]:
                steps = [line["step"] for line in records]
                curves.setdefault(title, []).append(
                    (name, steps, _hours(lines, steps), [line[key] for line in records])
                )
    if not curves or (metric and len(curves) == 1):
        raise InputError(f"--metric {metric}: no run has that score" if curves else "--plot: no run has logged a step")
    figure = Figure((10, 3.2 * len(curves)), layout="constrained")
    for (title, drawn), row in zip(
        curves.items(), figure.subplots(len(curves), 2, squeeze=False, sharey="row"), strict=True
    ):
        for name, steps, hours, values in drawn:
            for axes, along in zip(row, (steps, hours), strict=True):
                axes.plot(along, values, f"C{list(runs).index(name) % 10}", marker="." if len(steps) < 40 else "")
        row[0].set(xlabel="steps", ylabel=literally(title))
        row[1].set(xlabel="hours of training")
        row[1].legend(row[1].lines, [f" {literally(name[-40:])}" for name, *_ in drawn], frameon=False, fontsize=8)
    figure.savefig(encoded := io.BytesIO(), dpi=100)
    save_picture(Image.open(encoded).convert("RGB"), path)
