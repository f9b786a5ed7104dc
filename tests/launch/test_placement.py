"""Which rank, device and cores a process takes."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dali_pipe import InputError
from dali_pipe.base import processes
from launch.supervision.environment import current_task
from trainer.runtime import driver, ranks
from trainer.runtime.dist_env import DistEnv, read_dist_env
from trainer.runtime.rank_devices import (
    RankDevice,
    check_devices,
    choose_device,
    describe_devices,
    has_kernels,
    hide_gpus_from_each_other,
    share_of_cores,
)
from trainer.runtime.toolchain import check_toolchain

JOB = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2 but no RANK"),
        ({"RANK": "1"}, "RANK=1 but no WORLD_SIZE"),
        (JOB | {"MASTER_PORT": ""}, "no MASTER_PORT"),
        (JOB | {"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        (JOB | {"RANK": "2"}, "ranks count from 0"),
        (JOB | {"RANK": "one"}, "RANK is 'one'"),
        ({"LOCAL_WORLD_SIZE": "0"}, "LOCAL_WORLD_SIZE is '0'"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "no SLURM_JOB_ID"),
    ],
)
def test_wrong_variables_get_one_line(train, monkeypatch, tmp_path, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (line,) = train(expect=2).err.splitlines()
    assert message in line and not (tmp_path / "run").exists()


SRUN = "STEP_NUM_TASKS JOB_ID STEP_ID PROCID LOCALID NODEID STEP_TASKS_PER_NODE STEP_NODELIST CPUS_PER_TASK".split()
NAMES = [*JOB, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "DALICLIP_CORES", *(f"SLURM_{name}" for name in SRUN)]


@given(st.dictionaries(st.sampled_from(NAMES), st.text("-0123 x²(", max_size=3), max_size=3))
def test_any_variables_are_read_or_refused(changes):
    environment = JOB | {f"SLURM_{name}": "0" if name == "NODEID" else "2" for name in SRUN} | changes
    try:
        place, _ = read_dist_env(environment), current_task(environment)
    except InputError as error:
        assert "environment" in str(error) and changes
    else:
        assert 0 <= place.rank < place.size


def gpu(host, uuid, visible=4):
    return RankDevice(host, 1, "cuda:0", "A100", uuid, visible)


def test_more_tasks_than_gpus_are_refused():
    with pytest.raises(InputError, match="ranks 0 and 4 would share a GPU: a has 8 ranks on 4 GPU"):
        check_devices([gpu("a", f"u{rank % 4}") for rank in range(8)])
    with pytest.raises(InputError, match="rank 1 on b sees no GPU"):
        check_devices([gpu("a", "u0"), RankDevice("b", 1)])


def test_tasks_that_see_only_their_own_gpu_are_told_apart():
    devices = [gpu("a", "u0", 1), gpu("a", "u1", 1), gpu("b", "u2", 1)]
    check_devices(devices)
    assert hide_gpus_from_each_other(devices) and not hide_gpus_from_each_other(devices[1:])
    assert describe_devices(devices).splitlines() == [
        "devices on a: rank 0 has cuda:0 (A100, u0), rank 1 has cuda:0 (A100, u1)",
        "devices on b: rank 2 has cuda:0 (A100, u2)",
    ]


@pytest.mark.parametrize(
    ("card", "built_for", "runs"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", False),
        ((8, 9), "sm_75 sm_86", True),
        ((8, 0), "sm_86 sm_90", False),
        ((12, 0), "sm_90 sm_100", False),
        ((12, 0), "sm_90 compute_90", True),
        ((10, 3), "sm_100a compute_100a", False),
    ],
)
def test_cards_without_kernels_are_known(card, built_for, runs):
    assert has_kernels(*card, built_for.split()) == runs


@pytest.mark.parametrize(
    ("masks", "cores"),
    [([0xFFFF] * 4, 4), ([0xF, 0xF0, 0xF00, 0xF000], 4), ([0xFF, 0xFF, 0xFF00, 0xFF00], 4), ([0xFF, 0xFF00], 8)],
)
def test_cores_are_divided_only_once(monkeypatch, masks, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(masks[0].bit_count()))
    monkeypatch.setattr(processes, "Path", lambda _: Path(os.devnull))  # no quota
    devices = [RankDevice("a", mask) for mask in masks] + [RankDevice("b", 1 << 20)]
    assert share_of_cores(devices[0], devices, DistEnv(0, len(devices), 0, len(masks))) == cores


@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2,0", 2), ("GPU-1f", 1), ("1,-1,2", 1), ("", 1)])
def test_one_node_starts_a_rank_for_each_visible_gpu(tmp_path, visible, count):
    for name, body in (("daliclip", 'echo "$@"'), ("nvidia-smi", "printf 'GPU 0\\nGPU 1\\nGPU 2\\n'")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}"} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    script = Path(__file__).parents[2] / "launch/scripts/one_node.sh"
    assert f"--nproc {count} " in subprocess.check_output(["bash", script], env=environment, text=True)


@pytest.fixture
def blind(monkeypatch, tmp_path):
    """torch sees no GPU. The function installs an nvidia-smi with this answer."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "_DEVICE_FILES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in driver._REQUESTS:
        monkeypatch.delenv(name, raising=False)

    def answer(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    answer("No devices were found")
    return answer


def test_a_card_behind_an_old_driver_is_an_error(blind, train, daliclip, tmp_path):
    blind("570.86.15")
    (line,) = train("--device", "auto", expect=2).err.splitlines()
    assert "has an NVIDIA card" in line and "570.86.15" in line and "needs 580" in line and "--device cpu" in line
    assert "needs 580" in daliclip("benchmark", "search", expect=2).err and not (tmp_path / "run").exists()
    assert choose_device("cpu", 0, 1).type == choose_device("any", 0, 1).type == "cpu"


@pytest.mark.parametrize(
    ("variables", "has_device_file", "sign"),
    [
        ({}, False, None),
        ({}, True, "has an NVIDIA card"),
        ({"CUDA_VISIBLE_DEVICES": ""}, True, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, True, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, False, "CUDA_VISIBLE_DEVICES=0,1"),
        ({"SLURM_JOB_GPUS": "0"}, False, "SLURM_JOB_GPUS=0"),
    ],
)
def test_the_cpu_stands_in_only_where_no_gpu_was_meant(blind, monkeypatch, tmp_path, variables, has_device_file, sign):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if has_device_file:
        (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=sign) if sign else contextlib.nullcontext():
        assert choose_device("auto", 0, 1).type == "cpu"


def test_a_missing_compiler_is_one_line_at_the_start(train, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "absent++")
    (line,) = train("--compile", data="absent.tar", expect=2).err.splitlines()
    assert "needs a C++ compiler" in line and "absent++" in line and not (tmp_path / "run").exists()
    monkeypatch.setattr("sysconfig.get_path", lambda *_: tmp_path)
    with pytest.raises(InputError, match=r"needs a C compiler.*Python\.h"):
        check_toolchain(torch.device("cuda"))


@pytest.mark.parametrize(("asked", "threads"), [("1", 1), ("3,1", 3), ("", 6), ("0", 6), ("many", 6)])
def test_the_users_thread_count_holds(monkeypatch, asked, threads):
    chosen = []
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(ranks, "_joined", None)
    monkeypatch.setattr(ranks, "share_of_cores", lambda *_: 6)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    assert ranks.join_ranks("cpu").cores == 6 and chosen == [threads]
