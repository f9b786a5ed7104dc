import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launch.requeue import reason_not_to_requeue
from launch.supervision.environment import current_task, first_host, rank_variables

pytestmark = pytest.mark.drill


@pytest.mark.skipif(os.geteuid() or not shutil.which("slurmctld"), reason="needs root and SLURM's daemons")
def test_a_job_is_signalled_requeued_and_finishes(tmp_path):
    command = [
        Path(__file__).parent.parent / "with_slurm.sh",
        sys.executable,
        "-m",
        "tests.launch.slurm_drill",
        tmp_path,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "state": "COMPLETED",
        "restarts": "1",
        "resumed_where_it_stopped": True,
        "ranks": 2,
        "from_snapshot": True,
        "each_step_once": True,
        "cancelled_restarts": "0",
        "cancelled_saved": True,
    }


def test_arguments_reach_the_job_as_text(daliclip, tmp_path):
    awkward = ["$(touch x) `touch y`", 'it\'s; "a" {0..1}*\nb', "{}"]
    script = daliclip(
        *"submit --dry-run --sbatch hold -- --model m --output".split(), tmp_path / "run", "--train-data", *awkward
    ).out
    (tmp_path / "srun").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv))\n")
    (tmp_path / "srun").chmod(0o755)
    ran = subprocess.run(
        ["bash", "-c", script], env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True, check=True
    )
    assert json.loads(ran.stdout)[-3:] == awkward and not (tmp_path / "run").exists()
    refused = daliclip(
        "submit", "--job-name", "a\nrm x", "--", "--model", "m", "--output", "r", "--train-data", "d", expect=2
    )
    assert "cannot go into a batch script" in refused.err


def test_requeues_need_progress_and_respect_deliberate_stops(tmp_path):
    (tmp_path / "checkpoints/step-000000010").mkdir(parents=True)
    assert [bool(reason_not_to_requeue(tmp_path, "7", 2)) for _ in range(4)] == [False, False, False, True]
    (tmp_path / "checkpoints/step-000000020").mkdir()
    assert not reason_not_to_requeue(tmp_path, "7", 2)
    (tmp_path / "status.json").write_text('{"deliberate": true, "slurm_job": "7"}')
    assert "on purpose" in reason_not_to_requeue(tmp_path, "7", 2)


def test_sruns_variables_become_torchruns():
    assert [first_host(hosts) for hosts in ("a,b", "gpu[07-09,12]-ib,x", "r[1-2]n[003,5]")] == [
        "a",
        "gpu07-ib",
        "r1n003",
    ]
    given = {
        "JOB_ID": 5,
        "STEP_ID": 0,
        "PROCID": 17,
        "LOCALID": 1,
        "NODEID": 2,
        "STEP_NUM_TASKS": 20,
        "CPUS_PER_TASK": 12,
    }
    given |= {"STEP_TASKS_PER_NODE": "8(x2),4", "STEP_NODELIST": "n[3-5]"}
    variables = rank_variables(current_task({f"SLURM_{name}": str(value) for name, value in given.items()}), 0, 1, 99)
    assert variables == {
        "RANK": "17", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "n3",
        "MASTER_PORT": "99", "DALICLIP_CORES": "12", "DALICLIP_OWN_GPU": "1",
    }  # fmt: skip
    assert current_task({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).total == 1


def test_a_task_that_sees_one_gpu_uses_it(monkeypatch):
    import torch

    from dali_pipe import InputError
    from trainer.runtime.rank_devices import choose_device

    for name, answer in (("is_available", True), ("device_count", 1), ("set_device", None)):
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(InputError, match="8 processes on this node need as many GPUs"):
        choose_device("auto", 5, 8)
    monkeypatch.setenv("DALICLIP_OWN_GPU", "1")
    assert choose_device("auto", 5, 8) == torch.device("cuda", 0)
