import json
import subprocess
import sys

import pytest

from benchmarks.harness.bench import against_best_peer
from benchmarks.harness.report import write_report
from benchmarks.speed.device.estimate import Kernel, Rates

SIDES = """
import functools, json
from benchmarks.harness.sides import all_at_once, in_turns, started

if __name__ == "__main__":
    with started({"length": (functools.partial, len), "greatest": (functools.partial, max)}) as sides:
        all_at_once(sides, "a")
        print(json.dumps(in_turns(sides, 0.01, "az" * 10**6)))
"""


def test_paused_sides_take_a_message_longer_than_their_pipe():
    result = subprocess.run([sys.executable, "-c", SIDES], capture_output=True, text=True, timeout=60, check=True)
    assert json.loads(result.stdout) == {"length": 2 * 10**6, "greatest": "z"}


def test_the_report_compares_rounds_in_pairs_against_the_strongest_peer(tmp_path):
    result = against_best_peer("step", {"ours": [2, 6, 30], "slow": [1, 1, 1], "fast": [1, 5, 10]})
    write_report(tmp_path, {"gpu": None, "cores": 2, "cpu": "any", "versions": {}}, [result], {"loss": "out of time"})
    (row,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert (row["ours"], row["peer"], row["ratio"], row["details"]["peer"]) == (6, 5, 2, "fast")
    assert "Not measured: loss: out of time" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_writes_one_file_and_says_what_it_left_out(daliclip, tmp_path):
    command = [sys.executable, "-m", "launch", "benchmark", "where", "--minutes", "1e-6"]
    subprocess.run(command, check=True, cwd=tmp_path)
    (report,) = tmp_path.iterdir()
    found = json.loads(report.read_text().split("```")[1].removeprefix("json"))
    assert "out of time" in found["not_measured"]["where"] and "torch" in found["machine"]["versions"]
    assert "no such benchmark" in daliclip("benchmark", "steps", expect=2).err


def test_an_estimate_is_bound_by_arithmetic_or_by_memory():
    product, copy = Kernel("product", "mm", 798 * 10**12, 0, "bf16"), Kernel("other", "add", 0, 3 * 10**12)
    rates = Rates(product=1, memory=1, float8=2, product_us=0, kernel_us=0)
    assert rates.milliseconds({product: 2, product._replace(form="fp8"): 1, copy: 1}) == pytest.approx(3500)


@pytest.mark.drill
def test_a_benchmark_runs_to_its_end(tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks", "where", "--output", tmp_path / "out"], check=True)
    found = json.loads((tmp_path / "out/results.json").read_text())
    assert found["results"] and not found["not_measured"] and all(row["ours"] > 0 for row in found["results"])
