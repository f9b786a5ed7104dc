"""The `device` benchmark's cases and results."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import null_cuda
from benchmarks.harness.bench import Bench, Result
from benchmarks.harness.models import model_config, save_model
from benchmarks.speed.device.case import Case
from benchmarks.speed.device.estimate import Rates, likely_ratios, summary
from dali_pipe.base.processes import usable_cores
from trainer.jobs.forecast import Cluster, forecast
from trainer.settings.config import TrainConfig

_ALSO_IN_FLOAT8 = [
    Case("ViT-B-32", 512),
    Case("ViT-B-32", 512, through_transformers=True),
    Case("ViT-B-16-SigLIP", 256),
    Case("ViT-L-14", 128),
    Case("ViT-L-14", 512, recomputes=True),
]
CASES = [
    *(case._replace(side=side) for case in _ALSO_IN_FLOAT8 for side in ("bf16", "float8")),
    *(Case(model, 256) for model in ("EVA02-B-16", "PE-Core-B-16", "convnext_base")),
]


def _title(case: Case) -> str:
    return f"{case.model}{' through Transformers' * case.through_transformers}, batch {case.batch}, {case.side}"


class _Workers(contextlib.ExitStack):
    """Ends those that are still at work when time runs out."""

    def __init__(self, bench: Bench) -> None:
        super().__init__()
        self._scratch = bench.scratch

    def result(self, work: str, case: Case) -> Any:
        output = self._scratch / f"{work} {case}"
        environment = (null_cuda.environment() | {"OMP_NUM_THREADS": "1"}) if work == "count" else os.environ
        if not output.exists():
            command = [sys.executable, "-m", "benchmarks.speed.device.worker", work, json.dumps(case), str(output)]
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            self.callback(worker.kill)
            if (said := worker.communicate()[0]) is not None and worker.returncode:
                raise RuntimeError(f"{_title(case)}: {said.decode(errors='replace')[-3000:]}")
        return pickle.loads(output.read_bytes())


def measure_device(bench: Bench) -> Iterator[Result]:
    if missing := null_cuda.missing_requirement():
        raise ImportError(f"needs {missing}")
    null_cuda.environment()  # built once, before the workers need it
    with _Workers(bench) as workers:
        pool = ThreadPoolExecutor(usable_cores())
        workers.callback(pool.shutdown, wait=False, cancel_futures=True)
        sides = dict.fromkeys(side for case in CASES for side in (case.peer, case))
        counted = {side: pool.submit(workers.result, "count", side) for side in sides}
        for case in CASES:
            (ours, our_peak), (peer, peer_peak) = counted[case].result(), counted[case.peer].result()
            details = {"ours": summary(ours), "peer": summary(peer), "likely_ratios": likely_ratios(peer, ours)}
            details |= {"peak_gib": round(our_peak / 2**30, 1), "peer_peak_gib": round(peer_peak / 2**30, 1)}  # type: ignore[dict-item]
            times = Rates().milliseconds(ours), Rates().milliseconds(peer)
            yield Result(_title(case), "estimated ms on an H100", *times, details, lower_is_better=True)
        for case in CASES if bench.on_gpu else ():
            times = workers.result("time", case), workers.result("time", case.peer)
            yield Result(_title(case), "measured ms on one GPU", *times, lower_is_better=True)


def measure_plan(bench: Bench) -> Iterator[Result]:
    """`plan`'s memory, with the counting runtime's in the peer's place."""
    if missing := null_cuda.missing_requirement():
        raise ImportError(f"needs {missing}")
    with _Workers(bench) as workers:
        for case in (case for case in _ALSO_IN_FLOAT8 if not (case.through_transformers or case.recomputes)):
            model = save_model(model_config(case.model, reads_ids=False), bench.scratch / case.model)
            config = TrainConfig(model=model, train_data=("synthetic",), output="", steps=1, batch_size=case.batch)
            planned = forecast(config, Cluster("H100", 1, 1))["memory_gb"]
            yield Result(f"planned memory, {_title(case)}", "GiB", planned, workers.result("count", case)[1] / 2**30)
