"""Every declared setting: its type, what it needs, and when it is idle."""

import dataclasses
import json
import typing
from pathlib import Path

import numpy as np
import pytest

from dali_pipe import InputError
from launch.cli import COMMANDS
from launch.parsing.arguments import parse
from tests.samples import TINY_MODEL, metrics, write_jsonl, write_model
from trainer import Callback, TrainConfig
from trainer.jobs import training
from trainer.settings.conditions import Situation
from trainer.settings.conversion import Source, alternatives, item_type
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import Defaults, make_plan
from trainer.settings.setting import flag, idle_settings
from trainer.settings.stored import settings_of
from trainer.store.checkpoint import find_checkpoint

FIELDS = {field.name: field for field in dataclasses.fields(TrainConfig)}
NEEDED = {"model": "m", "train_data": ("d",), "output": "o", "steps": 10}
RESNET = TINY_MODEL | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 16}}
# These act in every run, or are checked where the model or the launcher is known.
UNCONDITIONAL = """
    train_data output task batch_size global_batch_size steps seed model pretrained image_size context_length audio_fill
    max_patches
    optimizer grad_clip schedule warmup ema_decay nproc device compile log_every val_data tensorboard wandb_project
    peak_tflops profile checkpoint_minutes keep_last resume_from time_limit hang_timeout max_restarts max_skipped_steps
    trust_code image_mean image_std quick_gelu embed_dim nodes metrics_port samples
"""
# For each `Needs`: settings that meet it, and settings that do not.
PROBE, NOISE, SYNTHETIC = {"task": "probe"}, {"task": "perturbation"}, {"train_data": "synthetic"}
NEEDS = {
    "real data": ({}, SYNTHETIC),
    "--augment on real data": ({}, {"augment": False}),
    "--color-jitter": ({"color_jitter": (0.1,) * 4}, {}),
    "an Adam --optimizer": ({}, {"optimizer": "sgd"}),
    "--optimizer sgd or muon": ({"optimizer": "sgd"}, {}),
    "--schedule constant": ({"schedule": "constant"}, {}),
    "--schedule restarts": ({"schedule": "restarts"}, {}),
    "--schedule onecycle": ({}, {"schedule": "cosine"}),
    "--precision fp16 or auto": ({"precision": "fp16"}, {"precision": "bf16"}),
    "--task contrastive": ({}, PROBE),
    "--task probe": (PROBE, {}),
    "--task perturbation": (NOISE, {}),
    "a task that trains the encoder": (PROBE, NOISE),
    "a --freeze flag, contrastive training on real data, and no --fsdp": ({"freeze": "text"}, {}),
    "--lora-rank": ({"lora_rank": 2}, {}),
    "--compile on a GPU": ({}, {"compile": False}),
    "--task contrastive and no LoRA": ({}, {"lora_rank": 2}),
    "real data on a GPU": ({}, {"device": "cpu"}),
    "--teacher": ({"teacher": "t"}, {}),
    "--teacher and --augment": ({"teacher": "t"}, {"teacher": "t", "augment": False}),
    "--task contrastive, a built-in --loss and real data": ({}, PROBE),
    "--nodes": ({"nodes": 8}, {}),
    "a media tower that trains, and that no other flag freezes": ({}, {"freeze": "media"}),
    "a text tower that trains, and that no other flag freezes": ({}, {"freeze_text_blocks": 1}),
    "--val-data or --val-split": ({"val_data": "v"}, {}),
    "--val-data": ({"val_data": "v"}, {}),
    "a finite black below white": ({}, {}),
    "--resume-from": ({"resume_from": "r"}, {}),
}


def plain_type(field):
    kind = next(kind for kind in alternatives(item_type(field.type) or field.type) if kind is not OwnCode)
    return str if kind == Source else kind


def example(field):
    """A valid value that is not the default."""
    if field.name == "pixel_range":
        return 0.0, 4095.0
    kind = plain_type(field)
    values = {bool: [not field.default], int: [7], float: [0.25], str: ["some/text"]}.get(kind) or typing.get_args(kind)
    value = next(value for value in values if value != field.default)
    return (value,) * (field.metadata["count"] or 1) if item_type(field.type) else value


def config_with(name, value, met=True, **others):
    needs = FIELDS[name].metadata["needs"]
    context = NEEDS[needs.description][0 if met else 1] if needs else {}
    length = {"steps": None} if name in ("epochs", "samples") and met else {}
    return TrainConfig(**NEEDED | length | context | others | {name: value})


@pytest.mark.parametrize("name", [name for name in FIELDS if name != "pixel_range"])  # whose two values must differ
def test_python_is_checked_and_converted_as_flags_are(name):
    field, value = FIELDS[name], example(FIELDS[name])
    many, kind = item_type(field.type), plain_type(field)
    first = value[0] if many else value
    spellings = [first, np.array(first)[()], str(first), *[Path(str(first))] * (kind is str), *[7.0] * (kind is int)]
    if many:
        lists = [[item] * len(value) for item in spellings]
        spellings = [*lists, np.array(value), *spellings * (len(value) == 1)]
    for spelling in spellings:
        config = config_with(name, spelling)
        assert repr(getattr(config, name)) == repr(value) and json.dumps(settings_of(config))

    wrong = {str: [5, True], bool: ["maybe", 2], int: ["many", 1.5, True], float: ["much", True, 10**400]}
    for item in [*wrong.get(kind, [str(first).upper(), f"{first}x", 1]), {"a": 1}, [[first]], object()]:
        with pytest.raises(InputError, match=f"^{flag(name)}( many)?: (expected|a set has no)"):
            config_with(name, [item] * len(value) if many else item)
    if field.metadata["within"]:
        with pytest.raises(InputError, match=f"^{flag(name)} must be"):
            config_with(name, [-1] * len(value) if many else -1)
    if field.metadata["needs"]:
        with pytest.raises(InputError, match=f"^{flag(name)} has no effect without"):
            config_with(name, value, met=False)


def test_a_setting_without_a_condition_is_listed_on_purpose():
    free_of_conditions = {
        name for name, field in FIELDS.items() if not (field.metadata["needs"] or field.metadata["idle"])
    }
    assert free_of_conditions == set(UNCONDITIONAL.split())
    assert {field.metadata["needs"].description for field in FIELDS.values() if field.metadata["needs"]} == set(NEEDS)


def test_none_turns_off_as_it_did_in_the_first_release():
    config = TrainConfig(**NEEDED, val_data=None, lora_rank=None, grad_clip=None, fsdp=0)
    assert (config.val_data, config.lora_rank, config.grad_clip, config.fsdp) == ((), 0, 0, False)
    with pytest.raises(InputError, match="--model: expected .*text"):
        TrainConfig(**NEEDED | {"model": None})


@pytest.mark.parametrize(
    "command",
    [
        *(f"train --model m --train-data d --output o {name}" for name in ("--output", "--index-dir", "--resume-from")),
        "train --model m --train-data d --output o --task probe --classes",
        "inspect d --sheet",
        "pack d --output",
        "embed --model m --data d --output",
        "eval --model m --data d --picture",
        "export r --format peft --output",
        "demo --output",
    ],
)
def test_a_mangled_url_or_one_with_credentials_is_refused(command):
    name, *words = command.split()
    for url in ("s3:/runs/a", "file:///runs/a", "simplecache::gs://runs/a"):
        with pytest.raises(InputError, match=f"{words[-1]} {url}: must be a local path"):
            parse(name, COMMANDS[name].settings, [*words, url], COMMANDS[name].positional)
    with pytest.raises(InputError, match="is given with credentials") as refusal:
        parse(name, COMMANDS[name].settings, [*words, "s3://me:hunter2@runs/a"], COMMANDS[name].positional)
    assert "hunter2" not in str(refusal.value)
    parse(name, COMMANDS[name].settings, [*words, "./s3:/runs/12:30"], COMMANDS[name].positional)


EVERY_ROLE = {("media",), ("text",), ("new", "media"), ()}
BUSY = {
    "on_gpu": True,
    "precision": "fp16",
    "ranks": 2,
    "modality": "image",
    "samples": 50,
    "sources": 2,
    "has_checkpoint": True,
    "schedule_start": 3,
    "synced_batch_norms": 1,
    "trains_blocks": True,
    "early_steps": 8,
    "roles": {"lr": EVERY_ROLE, "weight_decay": EVERY_ROLE},
    "has_groups": lambda: True,
    "has_validation_labels": lambda: True,
}
AUDIO, CPU, ALONE, FRESH = {"modality": "audio"}, {"on_gpu": False}, {"ranks": 1}, {"has_checkpoint": False}
NO_ROLES = {"roles": {"lr": set(), "weight_decay": set()}}
# For each `Idle` of each setting, in order: what makes it so, of the situation or of the settings.
IDLE = {
    **{
        name: [AUDIO]
        for name in "max_pixels pixel_range crop_scale crop_ratio flip grayscale rotate interpolation".split()
    },
    **{f"{role}{name}": [NO_ROLES] for role in ("", "media_", "text_", "new_") for name in ("lr", "weight_decay")},
    "color_jitter": [AUDIO, {"color_jitter_prob": 0}],
    "color_jitter_prob": [AUDIO, {"color_jitter": (0,) * 4}],
    "index_dir": [{"sources": 0}],
    "precision": [CPU | {"precision": "tf32"}],
    "loss": [{"loss": "multi-positive", "has_groups": lambda: False}],
    "train_weights": [{"sources": 1}],
    "decay_all": [{"weight_decay": 0}],
    "momentum": [{"cycle_momentum": True}],
    "new_betas": [NO_ROLES],
    "new_eps": [NO_ROLES],
    "new_momentum": [NO_ROLES, {"cycle_momentum": True}],
    "layer_decay": [{"trains_blocks": False}],
    "early_image_size": [{"early_steps": 0}],
    "loss_scale": [{"precision": "auto"}],
    "loss_scale_interval": [{"precision": "auto"}],
    "freeze": [{"freeze": "text"}],
    "freeze_media_blocks": [{"freeze": "media"}],
    "freeze_text_blocks": [{"freeze": "text"}],
    "freeze_after_epochs": [{"samples": 1000}],
    "mixup": [{"batch_size": 1}],
    "temperature_steps": [{"temperature": (1, 1)}],
    "sync_batch_norm": [ALONE, {"synced_batch_norms": 0}],
    "cuda_graphs": [CPU],
    "activation_checkpointing": [PROBE | {"freeze": "media"}],
    "fsdp": [ALONE],
    "bf16_gradients": [ALONE],
    "hardware_decoder_share": [CPU, AUDIO],
    "template": [PROBE, {"has_validation_labels": lambda: False}],
    "checkpoint_every": [{"steps": 6}],
    "keep_every": [{"steps": 6}],
    "allow_change": [FRESH],
    "new_schedule": [FRESH, {"schedule_start": 0}],
}


@pytest.mark.parametrize("name", [name for name, field in FIELDS.items() if field.metadata["idle"]])
def test_each_idle_rule_speaks_only_when_it_applies(name):
    def said(case):
        settings = {"global_batch_size": 8, "weight_decay": 0.1} | {
            k: v for k, v in case.items() if k in FIELDS and k != "samples"
        }
        value = settings.pop(name) if name in case else example(FIELDS[name])
        config = config_with(name, value, **{key: other for key, other in settings.items() if key != name})
        situation = Situation(
            config, task=config.task, **BUSY | {key: other for key, other in case.items() if key in BUSY}
        )
        return [line for line in idle_settings(config, situation) if line.startswith(f"{flag(name)} ")]

    assert said({}) == []
    for rule, case in zip(FIELDS[name].metadata["idle"], IDLE[name], strict=True):
        assert said(case) == [f"{flag(name)} has no effect: {rule.reason}"]


def warnings(result):
    return [line.removeprefix("warning: ") for line in result.err.splitlines() if line.startswith("warning: ")]


def assert_warned(result, *starts):
    lines = warnings(result)
    assert [sum(line.startswith(start) for line in lines) for start in starts] == [1] * len(lines), lines


def test_a_run_warns_once_of_each_idle_setting(train, tmp_path, pairs):
    idle = """--text-lr 0.1 --freeze-text-blocks 1 --fsdp --bf16-gradients --sync-batch-norm --loss-scale 8
    --loss multi-positive --train-weights 2 --text-weight-decay 0.1 --new-schedule --allow-change learning_rate"""
    result = train(*idle.split(), "--freeze", "text", "--warmup", 2, "--media-lr", 0.1, "--lr", 0.1, steps=1)
    flags = [f"{word} has no effect" for word in idle.split() if word.startswith("--")]
    others = ["--warmup 2 is longer", "what is frozen of the text", "--allow-change learning_rate: no such"]
    assert_warned(result, *flags, *others)
    assert (tmp_path / "run/train.log").read_text().count(" WARNING ") == len(flags + others)


def test_a_run_whose_settings_all_act_gets_no_warning(train, tmp_path):
    table = write_jsonl(tmp_path, 40)
    table.write_text(table.read_text() * 2)  # each image twice
    validation = ["--val-split", 0.4, "--template", "a {}"]
    result = train(
        "--loss", "multi-positive", "--text-lr", 0.1, "--global-batch-size", 16, *validation, data=table, steps=1
    )
    assert warnings(result) == []


def test_warnings_about_probes_and_batches(train, tmp_path, pairs):
    probe = ["--task", "probe", "--mixup", 0.5, "--global-batch-size", 16, "--val-data", pairs, "--template", "a {}"]
    result = train(*probe, steps=1, model=write_model(tmp_path / "resnet", RESNET))
    about_the_probe = "--template has", "--task probe starts from", "mixup and batch norm will see one micro-batch"
    assert_warned(result, *about_the_probe)
    assert "a batch of 1 has nothing" in train("--global-batch-size", 1, run="one", data="synthetic", expect=2).err
    assert_warned(train("--global-batch-size", 2, steps=1, run="two", data="synthetic"), "--batch-size 8 is cut to 2")


def test_gpu_settings_are_idle_when_the_cpu_was_picked(tiny_model, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    settings = {"cuda_graphs": True, "hardware_decoder_share": 0.5, "precision": "tf32"}
    config = TrainConfig(
        model=tiny_model,
        train_data=pairs,
        output=tmp_path,
        steps=1,
        batch_size=np.int64(4),
        tensorboard=False,
        **settings,
    )
    assert training.train(config).status == 0 and len(metrics(tmp_path)) == 1
    log = (tmp_path / "train.log").read_text()
    assert [log.count(f"WARNING {flag(name)} has no effect") for name in settings] == [1, 1, 1]


@pytest.mark.parametrize(
    ("vision", "size", "message"),
    [
        (TINY_MODEL["vision_cfg"], 7, "smaller than this model's patch of 8"),
        (TINY_MODEL["vision_cfg"] | {"ls_init_value": 0.1}, 7, "smaller than this model's patch of 8"),
        (RESNET["vision_cfg"], 16, "smaller than this model's patch of 32"),
        ({"timm_model_name": "vit_tiny_patch16_224"}, 8, "smaller than this model's patch of 16"),
        ({"timm_model_name": "convnext_atto"}, 8, "too small for this model's tower"),
    ],
)
def test_an_image_smaller_than_a_patch(train, tmp_path, vision, size, message):
    model = write_model(tmp_path / "model", TINY_MODEL | {"vision_cfg": vision})
    assert message in train("--image-size", size, model=model, data="synthetic", expect=2).err


def test_train_weights_decide_the_draws(tiny_model, pairs, tmp_path):
    drawn = []

    class Count(Callback):
        def on_step(self, run):
            drawn.extend(run.batches[0].samples)

    sources = [pairs, write_jsonl(tmp_path / "small", 5)]
    settings = {"steps": 2, "batch_size": 20, "device": "cpu", "tensorboard": False}
    config = TrainConfig(
        model=tiny_model, train_data=sources, train_weights=[1, 3], output=tmp_path / "run", **settings
    )
    training.train(config, [Count()])
    assert sum(sample >= 50 for sample in drawn) == 30  # by their sizes, it would be 4 of the 40


def test_epochs_round_up_to_whole_steps():
    config = TrainConfig(**NEEDED | {"steps": None, "epochs": 1, "batch_size": 8})
    assert [make_plan(config, Defaults(), 1, samples, samples).steps for samples in (1, 48, 50)] == [1, 6, 7]


def test_only_adamw_decays_by_default(train, tmp_path):
    train("--optimizer", "adam", steps=1, data="synthetic")
    assert find_checkpoint(tmp_path / "run").state["config"]["weight_decay"] == 0
