"""The GPU tests and then the GPU benchmarks, within ten minutes. Run it in a checkout; it needs no DALI or network."""

import argparse
import contextlib
import functools
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from benchmarks.harness.report import describe_machine, write_report
from benchmarks.harness.sides import to_tree
from benchmarks.suite import run_measures
from dali_pipe.base.processes import usable_cores

_TESTS_SHARE = 0.4  # of the time, at most
_BENCHMARKS = "step loss wkv step-siglip step-transformers step-eva step-l14 end-to-end loaders device".split()


def _tests_pass(log: Path, deadline: float) -> bool:
    """They spend their time compiling, so all run at once but those that fill the card."""
    statuses = []
    with open(log, "w") as output:
        for chosen, workers in (("gpu and not whole_gpu", usable_cores() // 2), ("gpu and whole_gpu", 0)):
            command = [sys.executable, "-m", "pytest", "-v", "-m", chosen, "-n", str(workers)]
            with subprocess.Popen(command, stdout=output, stderr=output) as tests:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    tests.wait(max(0, deadline - time.monotonic()))
                if tests.returncode is None:
                    to_tree(tests.pid, psutil.Process.kill)
                    print("\nstopped: out of time", file=output, flush=True)
            statuses.append(tests.returncode)
    return not any(statuses)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--minutes", type=float, default=9.3)
    given, began = parser.parse_args(), time.monotonic()
    given.output.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    passed = _tests_pass(log := given.output / "tests.log", began + 60 * given.minutes * _TESTS_SHARE)
    verdict = "failed" if not passed else "passed" if device == "cuda" else "were skipped, for there is no GPU"
    print(f"the GPU tests {verdict}: see {log}", flush=True)
    write = functools.partial(write_report, given.output, describe_machine(device))
    left = given.minutes - (time.monotonic() - began) / 60
    return int(not (run_measures(_BENCHMARKS, left, write, device=device, rounds=3, compile=device == "cuda") & passed))


if __name__ == "__main__":
    raise SystemExit(main())
