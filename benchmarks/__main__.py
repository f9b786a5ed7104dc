"""Run daliclip and its peers in turn on the same work, and write JSON, a table and a plot."""

import argparse
import functools
from pathlib import Path

import torch

from benchmarks.harness.report import describe_machine, write_report
from benchmarks.suite import MEASURES, chosen_measures, run_measures
from dali_pipe.base.errors import InputError


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(MEASURES)}, or all (default: up to scaling)")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--data", help="WebDataset shards with .jpg and .txt (default: made up)")
    parser.add_argument("--captions", help="also time the ViT-B-32 step on this source's captions")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="open_clip also, or only, with its compiler; we compile on a GPU",
    )
    parser.add_argument("--minutes", type=float, help="stop after this long (default: 8 on a GPU)")
    given = parser.parse_args()
    try:
        names = chosen_measures(given.measures, [name for name, measure in MEASURES.items() if measure.in_suite])
    except InputError as error:
        parser.error(str(error))
    write = functools.partial(write_report, given.output, describe_machine(given.device))
    setting = {name: getattr(given, name) for name in ("device", "rounds", "compile", "data", "captions")}
    all_ran = run_measures(names, given.minutes or (8 if given.device == "cuda" else None), write, **setting)
    print(f"wrote results.json, results.md and results.png to {given.output}")
    return int(not all_ran)


if __name__ == "__main__":
    raise SystemExit(main())
