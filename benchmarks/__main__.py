"""Run daliclip and its peers in turn on the same work, and write JSON, a table and a plot."""

import argparse
import functools
import importlib.util
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import end_to_end, host, large_data, loading, memory, step, wkv
from benchmarks.harness import Bench, Result
from benchmarks.report import describe_machine, table_row, write_report
from dali_pipe.processes import tune_allocator


class Measure(NamedTuple):
    run: Callable[[Bench], Iterator[Result]]
    needs: tuple[str, ...] = ()
    in_suite: bool = True


_DALI, _PEER_LOADER = ("nvidia.dali",), ("nvidia.dali", "webdataset", "pandas")
# The most telling come first, in case time runs out.
MEASURES = {
    "step": Measure(functools.partial(step.measure_step, model="ViT-B-32")),
    "loss": Measure(memory.measure_loss),
    "end-to-end": Measure(end_to_end.measure_end_to_end, _PEER_LOADER),
    "loaders": Measure(loading.measure_loaders, _PEER_LOADER),
    "step-b16": Measure(functools.partial(step.measure_step, model="ViT-B-16")),
    "step-l14": Measure(functools.partial(step.measure_step, model="ViT-L-14")),
    "feed": Measure(loading.measure_feed),
    "start-up": Measure(end_to_end.measure_start_up, _DALI),
    "scaling": Measure(end_to_end.measure_scaling),
    "host": Measure(host.measure_host, in_suite=False),
    "accumulation": Measure(memory.measure_accumulation, _DALI, in_suite=False),
    "wkv": Measure(wkv.measure_wkv, in_suite=False),
    "saving": Measure(memory.measure_saving, in_suite=False),
    "ranking": Measure(memory.measure_ranking, in_suite=False),
    "bad-samples": Measure(loading.measure_bad_samples, _DALI, in_suite=False),
    "reads": Measure(large_data.measure_reads, in_suite=False),
    "indexing": Measure(large_data.measure_indexing, in_suite=False),
    "opening": Measure(large_data.measure_opening, in_suite=False),
}


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _out_of_time(number: int, frame: object) -> None:
    raise TimeoutError("out of time (--minutes)")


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
    names = (
        list(MEASURES)
        if given.measures == ["all"]
        else given.measures or [n for n, m in MEASURES.items() if m.in_suite]
    )
    if unknown := [name for name in names if name not in MEASURES]:
        parser.error(f"no such measure: {unknown[0]}")
    tune_allocator()  # as the daliclip command does; the peers inherit it
    on_gpu = given.device == "cuda"
    deadline = time.monotonic() + 60 * (given.minutes or (8 if on_gpu else 10**5))
    signal.signal(signal.SIGALRM, _out_of_time)

    machine, failed = describe_machine(given.device), False
    results: list[Result] = []
    not_measured: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), given.device, given.rounds, given.compile, given.data, given.captions)
        for name in names:
            try:
                if missing := [module for module in MEASURES[name].needs if not _is_installed(module)]:
                    raise ImportError(f"needs {', '.join(missing)}")
                signal.setitimer(signal.ITIMER_REAL, max(1e-3, deadline - time.monotonic()))
                for result in MEASURES[name].run(bench):
                    results.append(result)
                    print(table_row(result), flush=True)
                    write_report(given.output, machine, results, not_measured)
            except (ImportError, TimeoutError) as reason:
                not_measured[name] = str(reason)
            except Exception:  # one broken measure should not waste the machine's remaining minutes
                not_measured[name], failed = traceback.format_exc(), True
            signal.setitimer(signal.ITIMER_REAL, 0)
            if name in not_measured:
                print(f"{name} was not measured: {not_measured[name]}", flush=True)
    write_report(given.output, machine, results, not_measured)
    print(f"wrote results.json, results.md and results.png to {given.output}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
