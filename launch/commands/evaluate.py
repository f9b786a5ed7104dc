"""daliclip eval: printing and drawing the scores."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.storage.spreadsheet import write_csv
from dali_pipe.tools.sheet import literally, picture_of_figure, save_picture
from launch.commands.table import print_table
from trainer.evaluation.standard_errors import SUFFIX, without_errors
from trainer.jobs.comparing import Result, compare
from trainer.runtime.ranks import join_ranks
from trainer.settings.passes import ComparisonSettings
from trainer.settings.validation_names import MEAN
from trainer.store.lines import json_line

Cell = tuple[Any, float]  # a value and its standard error, which is NaN if it has none


def run_eval(settings: ComparisonSettings) -> None:
    results = compare(settings)
    if not join_ranks(settings.device).is_first:
        return
    are_several = settings.all_checkpoints or len(results) > 1
    if settings.json:
        print(*(json_line(result.as_dict(are_several)) for result in results), sep="", end="")
    elif settings.csv:
        write_csv(encoded := io.BytesIO(), _csv_rows(results))
        print(encoded.getvalue().decode("utf-8-sig"), end="")
    elif are_several or "" not in results[0].reports:
        _print_comparison(results)
    else:
        _print_one(results[0].reports[""].metrics, settings)
    if settings.picture and not any(report.picture for report in results[0].reports.values()):
        raise InputError("--picture: there is nothing to draw without images and captions")
    if settings.plot:
        _plot(results, settings.all_checkpoints, settings.plot)


def _cells(metrics: dict[str, Any]) -> dict[str, Cell]:
    scores = {name: value for name, value in without_errors(metrics).items() if name != "per_class"}
    return {name: (value, metrics.get(name + SUFFIX, math.nan)) for name, value in scores.items()}


def _shown(cell: Cell | None) -> str:
    value, error = cell or ("", math.nan)
    return f"{value:.4f}{'' if math.isnan(error) else f' +- {error:.4f}'}" if isinstance(value, float) else str(value)


def _print_one(metrics: dict[str, Any], settings: ComparisonSettings) -> None:
    print(*(f"{name} {_shown(cell)}" for name, cell in _cells(metrics).items()), sep="\n")
    if per_class := metrics.get("per_class", {}):
        print(f"\n{'samples':>8}{'recall':>8}{'precision':>11}  class")
    elif settings.predictions:
        print(f"wrote {settings.predictions}")
    for name, scores in per_class.items():
        recall, precision = ("-" if scores[key] is None else f"{scores[key]:.3f}" for key in ("recall", "precision"))
        print(f"{scores['samples']:>8}{recall:>8}{precision:>11}  {name}")


def _main_cells(result: Result) -> dict[str, Cell]:
    """A lone set shows all its scores, and each set of a suite its main one."""
    if "" in result.reports:
        return _cells(result.reports[""].metrics)
    mains = {f"{name} {score.name}": score[1:] for name, score in result.main_scores().items() if score}
    return mains | _cells(result.mean)


def _title(result: Result, results: Sequence[Result]) -> str:
    is_one_run = len(results) > 1 and len({other.model for other in results}) == 1 and result.step is not None
    repeats = sum(other.model == result.model for other in results) > 1
    return f"step {result.step}" if is_one_run else f"{result.model} step {result.step}" if repeats else result.model


def _print_comparison(results: Sequence[Result]) -> None:
    columns = [_main_cells(result) for result in results]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [["", *(_title(result, results) for result in results)]]
    rows += [[name, *(_shown(column.get(name)) for column in columns)] for name in names]
    print_table(rows if len(names) >= len(results) else list(zip(*rows, strict=True)))


def _csv_rows(results: Sequence[Result]) -> Iterator[Sequence[Any]]:
    yield "model", "step", "set", "score", "value", "standard_error"
    for result in results:
        of_sets = {name: report.metrics for name, report in result.reports.items()}
        for name, metrics in (of_sets | ({} if "" in of_sets else {MEAN: result.mean})).items():
            for score, (value, error) in _cells(metrics).items():
                step = "" if result.step is None else result.step
                yield result.model, step, name, score, value, "" if math.isnan(error) else error


def _plot(results: Sequence[Result], is_over_steps: bool, path: str) -> None:
    from matplotlib.figure import Figure

    cells = [{name: cell for name, cell in _main_cells(of).items() if not math.isnan(cell[1])} for of in results]
    if not (names := list(dict.fromkeys(name for of in cells for name in of if not name.endswith("_lenient")))):
        raise InputError("--plot: there is no score with a standard error to draw")
    across, models = min(4, len(names)), list(dict.fromkeys(result.model for result in results))
    figure = Figure((max(6, 3.2 * across), 2.6 * -(-len(names) // across) + 0.3 * len(models)), layout="constrained")
    for place, name in enumerate(sorted(names, key=lambda name: name != MEAN), 1):
        axes = figure.add_subplot(-(-len(names) // across), across, place)
        for at, model in enumerate(models):
            points = [
                (result.step if is_over_steps else at, *of[name])
                for result, of in zip(results, cells, strict=True)
                if result.model == model and name in of
            ]
            axes.errorbar(
                *zip(*points, strict=True) if points else ([], []), marker="o", capsize=3, color=f"C{at % 10}"
            )
        axes.set(title=literally(name[:40]), **{"xlabel": "steps"} if is_over_steps else {"xticks": [], "xmargin": 0.3})
    labels = [f" {literally(model[-70:])}" for model in models]
    figure.legend(figure.axes[0].containers, labels, loc="outside lower center", frameon=False)
    save_picture(picture_of_figure(figure), path)
