"""Jobs that hang, and jobs that only seem to. The cases are in hang_cases.py."""

import json
import re
import signal
import subprocess
import sys

import pytest
import torch

from trainer.runtime.stalls import is_waiting, verdict

pytestmark = pytest.mark.drill


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    command = [sys.executable, "-m", "tests.launch.hang_cases", tmp_path_factory.mktemp("hangs")]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    return lambda case, rank=0: results[case][str(rank)]


@pytest.mark.parametrize(
    ("case", "rank", "status", "message"),
    [
        ("blocked_read", 0, 1, r"rank 0 on \S+ is stuck starting:.*read_for_ever"),
        ("blocked_read_without_a_folder", 0, 1, r"rank 0 on \S+ is stuck starting:.*read_for_ever"),
        ("frozen_while_starting", 1, 1, r"--hang-timeout\)\nrank 0 does not answer[^\n]*\nAll stacks"),
        ("busy_in_a_step", 0, 1, "is stuck computing at step 3"),
        ("holding_the_interpreter", 0, -signal.SIGKILL, "stuck in native code.*holding_the_interpreter"),
        ("terminated_in_a_collective", 0, 75, "received SIGTERM while starting"),
        ("one_never_starts", 0, 1, "rank 2 of 3 did not arrive.*MASTER_ADDR"),
        ("the_first_never_starts", 1, 1, "rank 0 of 2 did not arrive"),
        ("frozen_while_connecting", 0, 1, "did not connect within 2 s: no answer from rank 1 on.*NCCL_SOCKET_IFNAME"),
        ("one_sees_no_gpu", 0, 2, r"^error: rank 1 on \S+ --device cuda: torch sees no GPU"),
    ],
)
def test_a_job_that_cannot_go_on_ends_and_says_why(ended, case, rank, status, message):
    found, said = ended(case, rank)
    assert found == status and re.search(message, said, re.S), said


@pytest.mark.parametrize(
    ("case", "rank"), [("slow_child", 0), ("slow_child", 1), ("compiling_in_a_step", 0), ("suspended", 0)]
)
def test_slow_or_suspended_work_is_left_alone(ended, case, rank):
    assert ended(case, rank) == [0, ""]


def test_ranks_that_wait_for_their_device_are_not_blamed():
    class Value:
        def tolist(self):
            return is_waiting(sys._getframe(1), torch.device("cpu"))

        sleep = tolist

    assert Value().tolist()
    assert not Value().sleep()
    reports = {
        rank: {"rank": rank, "host": "h", "place": (9 - rank, "computing"), "stack": "", "waits": rank != 1}
        for rank in range(3)
    }
    assert verdict(reports, 3) == ["rank 1 on h is stuck computing at step 8:\n"]
    reports[1]["waits"] = True
    assert "stuck" not in str(verdict(reports, 3)) and verdict(reports, 3)[1].startswith("rank 2 on h waits")
