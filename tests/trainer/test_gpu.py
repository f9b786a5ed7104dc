"""Whole jobs on a GPU. They use synthetic data where they can, so that they also run where DALI is absent."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import trainer
from tests.samples import encode, metrics, picture
from tests.trainer.reference import assert_close, gradients, make_stepper, micro_batches
from trainer.runtime.ranks import Ranks

pytestmark = pytest.mark.gpu
GPU = Ranks(device=torch.device("cuda", 0))


def losses(run):
    return [line["loss"] for line in metrics(run)]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_compiled_job_saves_and_resumes(train, tmp_path, precision):
    options = ["--device", "cuda", "--precision", precision, "--global-batch-size", 16, "--checkpoint-every", 3]
    options += ["--ema-decay", 0.9, "--profile", *["--loss-scale", 128] * (precision == "fp16")]
    train(*options, data="synthetic", run="calm")
    train(*options, "--resume-from", tmp_path / "calm/checkpoints/step-000000003", data="synthetic")
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "calm")[3:], abs=0.02)
    assert metrics(tmp_path / "run")[-1]["skipped_steps"] == 0


def test_a_job_on_real_data_follows_the_cpu(train, pairs, tmp_path):
    pytest.importorskip("nvidia.dali")
    for device in ("cpu", "cuda"):
        train("--device", device, "--precision", "fp32", "--val-data", pairs, "--ema-decay", 0.9, run=device)
    assert losses(tmp_path / "cuda") == pytest.approx(losses(tmp_path / "cpu"), abs=0.05)
    scores = [metrics(tmp_path / device, "validation.jsonl")[-1]["loss"] for device in ("cpu", "cuda")]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)
    torch.backends.cuda.matmul.allow_tf32 = True
    image = encode(picture(0))
    embedded = [trainer.load(tmp_path / "cuda", device=device).encode_image(image) for device in ("cpu", "cuda")]
    assert torch.allclose(*embedded, atol=1e-2) and torch.backends.cuda.matmul.allow_tf32


def test_cuda_graphs_keep_accumulated_gradients(tiny_model):
    eager, graphed = (make_stepper(tiny_model, GPU, compile=on, cuda_graphs=on) for on in (False, True))
    for stepper in (eager, *[graphed] * 4):  # warm up, record, replay
        stepper.state.optimizer.zero_grad()
        stepper.backward(micro_batches(GPU, 4), 1)
    assert_close(gradients(graphed), gradients(eager), 1e-3)


@pytest.mark.whole_gpu
def test_the_automatic_batch_size_fits(train, tmp_path):
    train("--device", "cuda", "--batch-size", "auto", "--no-compile", model="ViT-B-16", data="synthetic", steps=2)
    assert metrics(tmp_path / "run")[-1]["memory_gb"] < torch.cuda.mem_get_info()[1] / 2**30


@pytest.mark.whole_gpu
def test_running_out_of_memory_gets_one_line(train):
    options = ["--device", "cuda", "--batch-size", 8192, "--no-compile"]
    assert "Lower --batch-size" in train(*options, model="ViT-B-16", data="synthetic", expect=2).err


def test_rwkv_trains_compiled_with_its_kernel(train, tmp_path):
    for name in ("compile", "no-compile"):
        result = train("--device", "cuda", f"--{name}", model="RWKV-CLIP-tiny", data="synthetic", run=name)
        assert "warning: the Triton WKV kernel" not in result.err  # it neither failed nor disagreed
    assert losses(tmp_path / "compile") == pytest.approx(losses(tmp_path / "no-compile"), abs=0.05)


def test_float8_trains_compiled(train, tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8")
    for name in ("float8", "no-float8"):
        train("--device", "cuda", f"--{name}", data="synthetic", run=name)
    assert 0 < np.abs(np.subtract(losses(tmp_path / "float8"), losses(tmp_path / "no-float8"))).max() < 0.3


@pytest.mark.parametrize("options", ["", "--fsdp", "--bf16-gradients"])
def test_two_compiled_ranks_over_nccl_follow_one(train, tiny_model, tmp_path, options):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    # Synthetic pixels repeat on each rank, which one rank matches by taking two turns.
    train("--device", "cuda", "--global-batch-size", 16, data="synthetic", run="one")
    job = f"--model {tiny_model} --train-data synthetic --steps 6 --batch-size 8 --log-every 1 --nproc 2 {options}"
    command = [sys.executable, "-m", "launch", "train", *job.split(), "--output", tmp_path / "two"]
    subprocess.run(command, check=True, timeout=600)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=0.05)
