"""A change on resuming takes effect or is refused."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from dali_pipe import InputError
from tests.samples import TINY_MODEL, checkpoint_folders, metrics, same_weights, weights, write_jsonl, write_model
from tests.trainer.test_settings import RESNET
from trainer.jobs.resume import check_same_kind, settings_of
from trainer.models.registry import resolve_model
from trainer.settings.config import ModelSettings, TrainConfig
from trainer.store.checkpoint import Checkpoint, _state_checksum, find_checkpoint

STOP = ["--time-limit", 1e-9]  # one step, and a checkpoint


@pytest.fixture
def quick(train):
    return lambda *arguments, **options: train(*arguments, **{"data": "synthetic", "steps": 4} | options)


def write_weights(path, model):
    tensors = resolve_model(ModelSettings(model=model)).build().weights()
    save_file({name: tensor.detach() for name, tensor in tensors.items()}, path)
    return path


def store_as_the_first_release_did(run, **settings):
    path = find_checkpoint(run).folder / "state.json"
    state = json.loads(path.read_text())
    del state["checksum"]
    state["config"] |= settings
    path.write_text(json.dumps(state | {"checksum": _state_checksum(state)}))


def test_a_stored_choice_that_is_now_refused_is_read_as_it_trained(quick, daliclip, pairs, tmp_path):
    meant = ["--schedule", "linear", "--optimizer", "adam"]
    quick(*meant, run="calm")
    quick(*meant, *STOP, expect=75)
    wrong = {"schedule": "cosin", "optimizer": "AdamW", "precision": "bfloat16", "freeze": ["image"]}
    store_as_the_first_release_did(tmp_path / "run", **wrong, output="s3://runs/a")
    assert daliclip("eval", "--model", tmp_path / "run", "--data", pairs, "--json").json()["samples"] == 50
    assert "--optimizer was adam and is now adamw" in quick("--schedule", "cosine", expect=2).err
    quick(*meant)
    assert same_weights(tmp_path / "calm", tmp_path / "run")


def test_only_its_own_command_resumes_a_fork(quick, tmp_path):
    quick("--checkpoint-every", 1, "--keep-last", 4, run="first", steps=6)
    steps = checkpoint_folders(tmp_path / "first")
    fork = ["--resume-from", steps[3], "--skip-batches", 2]
    quick(*fork, *STOP, steps=6, expect=75)
    for other in (fork[:2], [*fork[:3], 3], ["--resume-from", steps[4], *fork[2:]]):
        assert "Choose a new --output" in quick(*other, steps=6, expect=2).err
    assert "Choose a new --output" in quick("--resume-from", steps[3], run="first", steps=6, expect=2).err
    assert "finished at step 6" in quick("--resume-from", tmp_path / "first", run="first", steps=6).err
    quick(*STOP, steps=6, expect=75)  # without the flags
    shutil.rmtree(tmp_path / "first")
    quick(*fork, steps=6)
    assert find_checkpoint(tmp_path / "run").state["skipped_batches"] == 2
    assert [line["step"] for line in metrics(tmp_path / "run")] == [4, 5, 6]
    store_as_the_first_release_did(tmp_path / "run", skip_batches=9)
    assert "with 2 batches skipped" in quick(*fork[:3], 9, steps=6, expect=2).err


def test_a_fork_begins_a_new_schedule_when_asked(quick, tmp_path):
    schedule = ["--schedule", "linear", "--warmup", 0, "--lr", 0.003]
    quick(*schedule, *STOP, run="first", expect=75)
    quick(*schedule, "--resume-from", tmp_path / "first", "--new-schedule")
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx([0.003, 0.002, 0.001])


def test_siglip_brings_its_bias_and_another_loss_scale_counts(quick, tmp_path):
    quick("--precision", "fp16", "--loss-scale", 4, *STOP, expect=75)
    changed = ["--precision", "fp16", "--loss-scale", 2, "--loss", "siglip"]
    quick(*changed, "--allow-change", "loss", "loss_scale", *STOP, expect=75)
    first = weights(tmp_path / "run")["logit_bias"].item()
    quick(*changed)
    assert -10 < first < weights(tmp_path / "run")["logit_bias"].item() < -9.99
    assert [line["loss_scale"] for line in metrics(tmp_path / "run")] == [4, 2, 2, 2]


def test_freezing_and_averaging_change_with_leave(quick, tmp_path):
    quick("--freeze", "text", *STOP, expect=75)
    before = weights(tmp_path / "run")
    before = {name: before[name].clone() for name in ("visual.proj", "text_projection")}
    quick("--freeze", "media", "--ema-decay", 0.5, "--allow-change", "freeze", "ema_decay")
    after, average = weights(tmp_path / "run"), weights(tmp_path / "run", "ema")
    assert [after[name].equal(tensor) for name, tensor in before.items()] == [True, False]
    assert 0 < (average["text_projection"] - after["text_projection"]).abs().max() < 1e-3


def test_a_model_may_move_but_not_change(quick, tiny_model, tmp_path):
    start, other = (write_weights(tmp_path / name, tiny_model) for name in ("start.safetensors", "other.safetensors"))
    allow = ["--allow-change", "model", "pretrained"]
    quick("--pretrained", start, *STOP, expect=75)
    gelu = write_model(tmp_path / "gelu", TINY_MODEL | {"quick_gelu": True})
    for model in (gelu, "ViT-B-32", "RWKV-CLIP-tiny"):
        assert "another architecture" in quick("--pretrained", start, *allow, model=model, expect=2).err
    assert "no such model" in quick("--pretrained", start, *allow, model="banana", expect=2).err
    assert "not the weights that this run began from" in quick("--pretrained", other, *allow, expect=2).err
    copy, moved = shutil.copy(start, tmp_path / "copy.safetensors"), write_model(tmp_path / "moved", TINY_MODEL)
    assert "warning" not in quick("--pretrained", copy, *allow, *STOP, model=moved, expect=75).err
    assert "cannot be compared" in quick("--pretrained", copy.rename(tmp_path / "last.pt"), *allow).err

    quick(*STOP, run="scratch", expect=75)
    assert "began from random weights" in quick("--pretrained", start, *allow, run="scratch", expect=2).err
    assert "cannot be resumed" in quick("--task", "probe", "--allow-change", "task", run="scratch", expect=2).err


def test_a_moved_lora_base_can_be_named(quick, tiny_model, tmp_path):
    start, other = (write_weights(tmp_path / name, tiny_model) for name in ("start.safetensors", "other.safetensors"))
    lora, allow = ["--lora-rank", 2, "--freeze", "text", "--pretrained"], ["--allow-change", "pretrained"]
    quick(*lora, start, run="calm")
    quick(*lora, start, *STOP, expect=75)
    gone = write_model(tmp_path / "gone", TINY_MODEL)
    quick(*lora, start, *STOP, model=gone, run="orphan", expect=75)
    shutil.rmtree(tmp_path / "gone")
    thawed = quick("--lora-rank", 2, "--pretrained", start, "--allow-change", "freeze", expect=2)
    assert "cannot be resumed with other settings of this kind: --freeze" in thawed.err
    moved = start.rename(tmp_path / "moved.safetensors")
    assert "--allow-change pretrained" in quick(*lora, moved, expect=2).err
    assert "not the weights that the LoRA adapters" in quick(*lora, other, *allow, expect=2).err
    quick(*lora, moved, *allow)
    quick(*lora, moved, *allow, model=gone, run="orphan")
    assert same_weights(tmp_path / "calm", tmp_path / "run") and same_weights(tmp_path / "calm", tmp_path / "orphan")
    assert Path(find_checkpoint(tmp_path / "run").state["model"]["base"]["pretrained"]) == moved


def test_a_probe_takes_new_data_only_of_its_classes(train, tmp_path):
    probe = ["--task", "probe", "--allow-change", "train_data"]
    train(*probe, *STOP, data=write_jsonl(tmp_path / "three", 3), steps=2, expect=75)
    assert "such as 'yellow'" in train(*probe, steps=2, expect=2).err
    train(*probe, data=write_jsonl(tmp_path / "two", 2), steps=2)

    (classes := tmp_path / "classes.txt").write_text("red\ngreen")
    train(*probe, "--classes", classes, *STOP, run="listed", expect=75)
    classes.write_text("red\nblue")
    assert "no longer lists" in train(*probe, "--classes", classes, run="listed", expect=2).err


def test_another_generator_is_refused(quick, tmp_path):
    noise = ["--task", "perturbation", "--noise-hosts", 1, "--batch-size", 4]
    quick(*noise, *STOP, expect=75)
    assert "changes the perturbation loss" in quick(*noise, "--batch-size", 2, expect=2).err
    other = ["--generator", tmp_path / "other.pt", "--allow-change", "generator"]
    assert "did not begin from these weights" in quick(*noise, *other, expect=2).err


def test_batch_norm_makes_the_micro_batch_a_change(quick, tmp_path):
    model = write_model(tmp_path / "resnet", RESNET)
    quick("--sync-batch-norm", *STOP, model=model, expect=75)
    smaller = ["--sync-batch-norm", "--batch-size", 4]
    refusal = quick(*smaller, model=model, expect=2).err
    assert "took 8 samples at a time and now takes 4" in refusal and "--allow-change batch_size" in refusal

    starts = tmp_path / "run/starts.jsonl"
    starts.write_text(starts.read_text().replace('"ranks": 1', '"ranks": 2'))
    assert "spanned 2 rank(s) and now spans 1" in quick("--sync-batch-norm", model=model, expect=2).err
    assert "warning: a rank took 8" in quick(*smaller, "--allow-change", "batch_size", model=model).err


def test_a_checkpoint_of_a_later_sample_order_is_refused(tmp_path):
    config = TrainConfig(model="m", train_data="d", output=tmp_path)
    with pytest.raises(InputError, match="uses sample order 99"):
        check_same_kind(config, Checkpoint(tmp_path, {"order_version": 99, "config": settings_of(config)}), False)
