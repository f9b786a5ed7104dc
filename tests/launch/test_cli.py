import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launch
from dali_pipe import InputError
from launch.cli import COMMANDS
from launch.parsing.arguments import parse
from tests.samples import metrics
from trainer import TrainConfig

NEEDED = ["--model", "m", "--train-data", "d", "--output", "o"]
BOMB = ", ".join(["&a0 [x]", *(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(60))])
LAUNCH = Path(launch.__file__).parent


def imports_of(*arguments):
    program = "import sys, atexit; from launch.cli import run\n"
    program += "atexit.register(lambda: print(*sys.modules)); run(sys.argv[1:])"
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, check=True
    )
    return set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_imports_neither_torch_nor_dali(command):
    assert not imports_of(*command.split(), "--help") & {"torch", "nvidia.dali"}


def test_synthetic_data_needs_neither_dali_nor_all_of_open_clip(tiny_model, tmp_path):
    loaded = imports_of(
        "train", "--model", tiny_model, "--train-data", "synthetic", "--steps", 2, "--output", tmp_path, "--no-compile"
    )
    assert not loaded & {"nvidia.dali", "open_clip"} and len(metrics(tmp_path)) == 2


def test_flags_override_a_yaml_file_whose_text_stays_text(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model: no\noutput: 007\ntrain_data: a\nlr: 1e-3\nepochs: 2\nbetas: [0.5, 0.6]\ncompile: yes\nseed: 4\n"
    )
    config = parse(
        "train", TrainConfig, [str(tmp_path / "c.yaml"), "--seed", "5", "--steps", "1e3", "--batch-size", "auto"]
    )
    assert config == TrainConfig(
        model="no",
        output="007",
        train_data="a",
        lr=0.001,
        steps=1000,
        betas=(0.5, 0.6),
        compile=True,
        seed=5,
        batch_size="auto",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--learning-rat 1", "no such setting"),
        ("--batchsize 1", "Did you mean --batch-size"),
        ("--wd 0.1", "Did you mean --weight-decay"),
        ("--train-num-samples 5", "counted for you"),
        ("--momentum 0.5", "--momentum has no effect without --optimizer sgd"),
        ("--lora-alpha 4", "no effect without --lora-rank"),
        ("--device cpu --cuda-graphs", "no effect without --compile on a GPU"),
        ("shards/", "not a YAML file or a recipe.*clap-fsdd"),
        ("--steps 0", "must be above 0"),
        ("--steps 1.5", "expected a whole number"),
        ("--lr nan", "must be above 0"),
        ("--betas 0.9", "takes 2 values"),
        ("--precision amp", "expected auto or bf16"),
        ("--steps 1 --epochs 1", "not both"),
        ("--loss ce", "not for --task contrastive"),
    ],
)
def test_wrong_flags(arguments, message):
    with pytest.raises(InputError, match=message):
        parse("train", TrainConfig, [*arguments.split(), *NEEDED])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("warm_up: 3", "line 1: warm_up.*mean warmup"),
        ("lr: 1\nlr: 2", "line 2.*twice"),
        ("lr: 0,1", "expected a number"),
        ("- a", "must be a YAML"),
        ("a: [", "not valid YAML"),
        ("lr: " + "[" * 600 + "]" * 600, "nested too deeply"),
        ("lr: " + "{a: " * 600 + "}" * 600, "nested too deeply"),
        ("lr: &a [*a]", "nested too deeply"),
        (f"val_data: [{BOMB}]", "nested too deeply"),
        (f"? [{BOMB}]\n: 1", "must be a YAML"),
        (f"val_data: [&a {'x' * 10_000}{', *a' * 500}]", "aliases come to over 4 MiB"),
        ("#" * (4 << 20) + "\n", "is over 4 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_wrong_yaml(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(InputError, match=f"c.yaml.*{message}"):
        parse("train", TrainConfig, [str(tmp_path / "c.yaml"), *NEEDED])


@pytest.mark.parametrize("script", ["one_node.sh", "several_nodes.sh"])
def test_launch_scripts_start_training(script):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "NPROC": "1", "NODES": "1", "HEAD": "127.0.0.1:0", "RESTARTS": "0"}
    result = subprocess.run(
        ["bash", LAUNCH / "scripts" / script, "--wd", "a b"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode and "--wd: no such setting" in result.stderr


def test_usual_mistakes_get_one_line(train):
    assert "Did you mean ViT-B-32" in train(model="ViT-B32", expect=2).err
    assert (
        "write transformers:google/siglip-base-patch16-224"
        in train(model="google/siglip-base-patch16-224", expect=2).err
    )
    assert "larger than the data" in train("--batch-size", 51, steps=1, run="small").err
    assert "goes to --pretrained" in train(model=__file__, expect=2).err
    assert "--batch-size 8 does not divide the 20" in train("--global-batch-size", 20, expect=2).err
    assert train(data="absent/*.tar", expect=2).err.count("\n") == 1


def test_what_a_run_writes(train, daliclip, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    options = [
        "--tensorboard",
        "--wandb-project",
        "test",
        "--profile",
        "--val-data",
        pairs,
        "--peak-tflops",
        1,
        "--log-every",
        4,
    ]
    err = train(*options, "--batch-size", "auto", "--global-batch-size", 12, steps=10).err
    run = tmp_path / "run"
    lines = metrics(run)
    assert [(line["step"], line["samples"]) for line in lines] == [(1, 12), (4, 48), (8, 96), (10, 120)]
    last = lines[-1]
    assert last["samples_per_s_total"] == sum(last["samples_per_s_rank"]) > 0 and 0 <= last["data_wait"] <= 1
    assert last["mfu"] == last["tflops"] > 0 and last["logit_scale"] == pytest.approx(1 / 0.07, rel=0.01)
    assert "step 8/10 | loss" in err and "step 8/10 | loss" in (run / "train.log").read_text()
    assert EventAccumulator(str(run / "tensorboard")).Reload().Tags()["images"] == ["val/examples"]
    assert b"train/loss" in next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert any(
        "addmm" in event.get("name", "")
        for event in json.loads(gzip.decompress((run / "profile/rank-0.json.gz").read_bytes()))["traceEvents"]
    )
    assert "torch" in metrics(run, "starts.jsonl")[0]["versions"]
    assert "step 10 of 10" in daliclip("status", run).out


def test_the_demo_learns(daliclip, tmp_path):
    assert "held-out.png" in daliclip("demo", "--output", tmp_path, "--steps", 60).out
    assert metrics(tmp_path, "validation.jsonl")[-1]["text_to_image_r5"] > 10 * 5 / 200


def test_bottleneck_blames_the_slow_stage(daliclip, tiny_model, tmp_path):
    from benchmarks.harness.photos import write_shards

    job = ["bottleneck", "--model", tiny_model, "--batch-size", 8, "--seconds", 0.3, "--device", "cpu", "--train-data"]
    assert "bound by decoding" in daliclip(*job, write_shards(tmp_path / "large", 1, 1600)).out
    assert "bound by the model" in daliclip(*job, "synthetic").out


def test_doctor():
    result = subprocess.run([sys.executable, "-m", "launch", "doctor"], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and "CPU decoding  ok" in result.stdout and "FAILED" not in result.stdout


def test_doctor_goes_on_without_dali_and_without_a_usable_card():
    hidden = "import sys; sys.modules |= dict.fromkeys(['nvidia.dali', 'soundfile']); import launch.__main__"
    command = [sys.executable, "-c", hidden, "doctor", "--nproc", "1"]
    result = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "99"}, capture_output=True, text=True)
    assert result.returncode == 3 and "Traceback" not in result.stderr
    assert re.search("driver +FAILED.*CPU decoding +FAILED.*nvidia.dali.*index cache +ok", result.stdout, re.DOTALL)


def test_an_automatic_batch_leaves_room_for_the_loader(train, monkeypatch):
    """The tiny model needs little, so the decoders decide: they may hold 1.6 GB."""
    chosen = []
    for megabytes in (2300, 8000):
        monkeypatch.setattr("trainer.jobs.fitting.free_bytes", lambda device, free=megabytes << 20: free)
        err = train("--batch-size", "auto", "--decode-threads", 1, run=f"{megabytes}", steps=1).err
        chosen.append(int(re.search(r"\((\d+) at a time", err)[1]))
    assert chosen[0] < chosen[1] == 256
