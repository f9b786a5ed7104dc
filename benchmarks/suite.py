"""The measures by name, and running them within a time limit."""

import functools
import importlib.util
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.bench import Bench, Result
from benchmarks.harness.report import table_row
from benchmarks.speed import (
    curation,
    end_to_end,
    host,
    indexing,
    large_data,
    loading,
    memory,
    pretraining,
    scale,
    search,
    step,
    teacher,
    wkv,
    zero_shot,
)
from benchmarks.speed.device.measure import measure_device, measure_plan
from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import tune_allocator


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
    "device": Measure(measure_device, in_suite=False),
    "step-siglip": Measure(functools.partial(step.measure_step, model="ViT-B-16-SigLIP"), in_suite=False),
    "step-eva": Measure(functools.partial(step.measure_step, model="EVA02-B-16"), in_suite=False),
    "step-transformers": Measure(
        functools.partial(step.measure_step, model="ViT-B-32", through_transformers=True), ("transformers",), False
    ),
    **{
        f"step-{case}": Measure(functools.partial(pretraining.measure_step, case=case), in_suite=False)
        for case in pretraining.CASES
    },
    "coca-memory": Measure(pretraining.measure_coca_memory, in_suite=False),
    "plan": Measure(measure_plan, in_suite=False),
    "host": Measure(host.measure_host, in_suite=False),
    "accumulation": Measure(memory.measure_accumulation, _DALI, in_suite=False),
    "wkv": Measure(wkv.measure_wkv, in_suite=False),
    "saving": Measure(memory.measure_saving, in_suite=False),
    "ranking": Measure(memory.measure_ranking, in_suite=False),
    "bad-samples": Measure(loading.measure_bad_samples, _DALI, in_suite=False),
    "reads": Measure(large_data.measure_reads, in_suite=False),
    "indexing": Measure(indexing.measure_one_core, in_suite=False),
    "indexing-ranks": Measure(indexing.measure_ranks, in_suite=False),
    "indexing-bucket": Measure(indexing.measure_bucket, ("s3fs",), in_suite=False),
    "scale": Measure(scale.measure_scale, _DALI, in_suite=False),
    "opening": Measure(large_data.measure_opening, in_suite=False),
    "where": Measure(curation.measure_where, in_suite=False),
    "selected-feed": Measure(curation.measure_selected_feed, in_suite=False),
    "zero-shot": Measure(zero_shot.measure_zero_shot, (*_PEER_LOADER, "clip_benchmark", "sklearn"), in_suite=False),
    "suite-memory": Measure(zero_shot.measure_suite_memory, _DALI, in_suite=False),
    "negatives": Measure(search.measure_negatives, (*_DALI, "sentence_transformers"), in_suite=False),
    "corpus": Measure(search.measure_corpus, _DALI, in_suite=False),
    "teacher": Measure(teacher.measure_teacher, _DALI, in_suite=False),
}


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _out_of_time(number: int, frame: object) -> None:
    raise TimeoutError("out of time (--minutes)")


def chosen_measures(names: Sequence[str], usual: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in (*MEASURES, "all")]:
        raise InputError(f"{unknown[0]}: no such benchmark. There are: {', '.join(MEASURES)}.")
    return list(MEASURES if "all" in names else names or usual)


def run_measures(
    names: Sequence[str], minutes: float | None, write: Callable[[list[Result], dict[str, str]], None], **setting: Any
) -> bool:
    """`write` is called after each result, so that a run which is cut short leaves them. Returns whether all ran."""
    tune_allocator()  # as the daliclip command does; the peers inherit it
    deadline, failed = time.monotonic() + 60 * (minutes or 10**5), False
    signal.signal(signal.SIGALRM, _out_of_time)
    results: list[Result] = []
    not_measured: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), **setting)
        for name in names:
            try:
                if missing := [module for module in MEASURES[name].needs if not _is_installed(module)]:
                    raise ImportError(f"needs {', '.join(missing)}")
                signal.setitimer(signal.ITIMER_REAL, max(1e-3, deadline - time.monotonic()))
                for result in MEASURES[name].run(bench):
                    results.append(result)
                    print(table_row(result), flush=True)
                    write(results, not_measured)
            except (ImportError, TimeoutError) as reason:
                not_measured[name] = str(reason)
            except Exception:  # one broken measure should not waste the machine's remaining minutes
                not_measured[name], failed = traceback.format_exc(), True
            signal.setitimer(signal.ITIMER_REAL, 0)
            if name in not_measured:
                print(f"{name} was not measured: {not_measured[name]}", flush=True)
    write(results, not_measured)
    return not failed
