"""Real processes, really signalled and killed. The long trials are in tests/drills/recovery.py."""

import re
import signal
import subprocess

import pytest

from tests.drills import recovery
from tests.drills.jobs import Job, rank_process
from tests.processes import torchrun
from tests.samples import checkpoint_folders

pytestmark = pytest.mark.drill


def test_kills_lose_and_repeat_nothing(tmp_path):
    result = recovery.kills(tmp_path, count=2, steps=60)
    assert result["same_weights"] and result["each_step_once"]


def test_two_ranks_survive_a_signal_a_death_and_a_hang(tmp_path, daliclip):
    job = Job(
        tmp_path,
        60,
        "--nproc 2 --global-batch-size 12 --checkpoint-every 5 --freeze text --freeze-after-epochs 3".split(),
    )
    job.finish("calm")
    with job.started("run") as process:
        job.wait_for_step("run", 7, process)
        rank_process(process, 1).send_signal(signal.SIGINT)
        assert process.wait(120) == 75
    assert max(checkpoint_folders(tmp_path / "run")) == len(job.metrics("run"))

    with job.started("run", "--max-restarts", "2", "--hang-timeout", "8") as process:
        job.wait_for_step("run", 18, process)
        rank_process(process, 1).kill()
        job.wait_for_step("run", 33, process)
        rank_process(process, 1).suspend()
        assert daliclip("status", tmp_path / "run", "--json").json()["alive"]
        assert "another job is using" in daliclip("train", *job.arguments("run"), "--nproc", 1, expect=2).err
        assert process.wait(200) == 0
    assert re.search(r"rank 1 on \S+ was killed by SIGKILL", job.log("run")) and "rank 1 does not answer" in job.log(
        "run"
    )
    assert job.same_weights("calm", "run") and job.has_each_step_once("run")
    status = daliclip("status", tmp_path / "run", "--json").json()
    assert (status["state"], status["alive"], status["step"], status["checkpoint_step"]) == ("finished", False, 60, 60)


def test_a_slow_rank_and_then_a_stuck_one_are_named(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, time
from launch.parsing.arguments import parse
from trainer import Callback
from trainer import TrainConfig
from trainer import train

def wait_for_nothing():
    time.sleep(1000)

class Trouble(Callback):
    def on_start(self, run):
        if run.ranks.rank == 1:
            run.task.register_forward_hook(lambda *_: time.sleep(0.3) if run.step < 8 else wait_for_nothing())

train(parse("train", TrainConfig, sys.argv[1:]), [Trouble()])
""")
    job = Job(tmp_path, 50)
    command = [*torchrun(2), tmp_path / "script.py", *job.arguments("run"), "--hang-timeout", "5"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode and "rank 1 is slow" in result.stderr and job.metrics("run", "slow_rank")[-1] == 1
    assert re.search(r"rank 1 on \S+ is stuck computing at step 9:.*wait_for_nothing", result.stderr, re.S)
    assert "rank 0 on" not in result.stderr


def test_torchrun_does_not_undo_a_saved_stop(tmp_path):
    job = Job(tmp_path, 500)
    with job.started("run", launcher=[*torchrun(2), "--max-restarts=1"]) as process:
        job.wait_for_step("run", 3, process)
        rank_process(process, 1).terminate()
        process.wait(120)
    assert "resuming" not in job.log("run") and list(checkpoint_folders(tmp_path / "run")) == [len(job.metrics("run"))]


def test_checkpoints_move_between_fsdp_and_one_rank(tmp_path):
    job = Job(tmp_path, 35, ("--ema-decay", "0.9", "--val-data", str(tmp_path / "data"), "--val-every", "10"))
    job.finish("calm")
    for until, options in ((5, ["--nproc", "2", "--fsdp"]), (15, [])):
        with job.started("run", *options) as process:
            job.wait_for_step("run", until, process)
            process.send_signal(signal.SIGUSR1)
            assert process.wait(120) == 75, job.log("run")
    job.finish("run", "--nproc", "2", "--fsdp")
    assert job.loss_gap("calm", "run") < 1e-3 and job.has_each_step_once("run")
    assert job.metrics("run", "grad_norm") == pytest.approx(job.metrics("calm", "grad_norm"), rel=1e-2)
    scores = [re.findall(r"step 35 val: .*loss ([\d.]+)", job.log(run)) for run in ("calm", "run")]
    assert float(scores[0][0]) == pytest.approx(float(scores[1][0]), abs=1e-3)


def test_a_mistake_is_reported_once_however_many_ranks(tmp_path):
    job = Job(tmp_path, 5, ("--nproc", "2"))
    job.finish("run", "--train-data", str(tmp_path / "absent.tar"), expect=2)
    assert job.log("run") == f"error: {tmp_path / 'absent.tar'}: no such file or folder\n"
