"""Against open_clip's own parser and schedules."""

import argparse
import dataclasses
import shlex

import pytest
import torch
from open_clip_train import scheduler
from open_clip_train.params import parse_args

from launch.commands.from_open_clip import translate
from launch.parsing.arguments import parse
from launch.parsing.open_clip_flags import EXPLAINED, SAME_VALUE, WORKED_OUT, advice
from tests.samples import encode, metrics, picture, write_shard
from trainer.settings.config import TrainConfig


def ours(command):
    ((_, name, *words),), notes = translate(shlex.split(command))
    assert name == "train" and not [note for note in notes if "one more change" in note]
    return parse("train", TrainConfig, words), notes


def test_every_flag_of_theirs_is_translated_or_explained(monkeypatch):
    parsers, original = [], argparse.ArgumentParser.parse_args
    monkeypatch.setattr(
        argparse.ArgumentParser, "parse_args", lambda *given: parsers.append(given[0]) or original(*given)
    )
    parse_args([])
    actions = [action for action in parsers[0]._actions if action.dest != "help"]
    assert sorted(action.dest for action in actions if action.dest not in SAME_VALUE | WORKED_OUT | EXPLAINED) == []
    spellings = [own[2:].replace("-", "_") for action in actions for own in action.option_strings]
    assert [name for name in spellings if not advice(name)] == []
    suggested = {advice(name)[0] for name in spellings} - {None}
    assert suggested <= {field.name for field in dataclasses.fields(TrainConfig)}


@pytest.mark.parametrize("model", ["RN50", "ViT-B-32"])
def test_their_defaults_carry_over(model):
    arguments = f"--model {model} --train-data a.tar --train-num-samples 6400"
    (config, _), theirs = ours(arguments), parse_args(arguments.split())
    assert (config.lr, config.betas, config.eps) == (theirs.lr, (theirs.beta1, theirs.beta2), theirs.eps)
    assert (config.weight_decay, config.warmup, config.batch_size) == (theirs.wd, theirs.warmup, theirs.batch_size)
    assert (config.schedule, config.grad_clip, config.steps) == ("cosine", 0, 100 * theirs.epochs)


def test_a_cluster_command_keeps_its_ranks_and_names_what_is_missing():
    config, notes = ours(
        "torchrun --nproc_per_node=4 --nnodes 2 --rdzv_endpoint=head:1234 -m open_clip_train.main --model ViT-B-32 "
        "--train-data 'pipe:aws s3 cp s3://b/{0..9}.tar -' --train-num-samples 40960 --batch-size 256 --accum-freq 2 "
        "--workers 2 --epochs 3 --lock-image --lock-image-unlocked-groups 3 --local-loss --use-naflex"
    )
    assert (config.nproc, config.nodes, config.master, config.global_batch_size) == (4, 2, "head:1234", 4096)
    assert (config.train_data, config.steps, config.keep_every) == (("s3://b/{0..9}.tar",), 30, 10)
    assert config.unfreeze_media_blocks == 2 and any(note.startswith("--use-naflex: Missing") for note in notes)


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        ("", lambda optimizer: scheduler.cosine_lr(optimizer, 0.003, 4, 12)),
        ("--lr-scheduler const", lambda optimizer: scheduler.const_lr(optimizer, 0.003, 4, 12)),
        (
            "--lr-scheduler const-cooldown --epochs-cooldown 1",
            lambda optimizer: scheduler.const_lr_cooldown(optimizer, 0.003, 4, 12, 4),
        ),
    ],
)
def test_the_translated_command_runs_at_their_learning_rates(daliclip, tiny_model, tmp_path, options, schedule):
    shard = write_shard(tmp_path / "0.tar", [encode(picture(number)) for number in range(16)])
    theirs = (
        f"python -m open_clip_train.main --model {tiny_model} --train-data {shard} --train-num-samples 16 --lr 0.003 "
        f"--batch-size 4 --workers 1 --epochs 3 --warmup 4 --logs {tmp_path} --name run --device cpu --precision fp32 "
        f"--log-every-n-steps 1 {options}"
    )
    daliclip(*shlex.split(daliclip("from-open-clip", "--", *theirs.split()).out.splitlines()[0])[1:])
    rate_at = schedule(torch.optim.SGD([torch.zeros(1)]))
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx([rate_at(step) for step in range(12)])
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 3


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--save-frequency 1", "--keep-epochs"),
        ("--report-to wandb", "--wandb-project"),
        ("--lock-image-unlocked-groups 2", "--unfreeze-media-blocks"),
    ],
)
def test_their_flags_get_a_hint(train, flags, hint):
    assert hint in train(*flags.split(), expect=2).err


def test_pipes_and_runs_as_weights_get_a_hint(train, tmp_path):
    assert "s3://b/{0..9}.tar" in train(data="pipe:aws s3 cp s3://b/{0..9}.tar -", expect=2).err
    train(steps=1)
    assert "--model" in train("--pretrained", tmp_path / "run", run="next", expect=2).err


def test_a_command_that_they_refuse_is_refused(daliclip):
    assert "unrecognized arguments: --bogus" in daliclip("from-open-clip", "--", "--bogus", expect=2).err
