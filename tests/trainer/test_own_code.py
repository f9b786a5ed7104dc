"""--model, --loss and --task py:..., and objects in their place."""

import functools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import trainer
from dali_pipe import InputError
from dali_pipe.index.tokens import TokenCodec
from tests.processes import torchrun
from tests.samples import encode, metrics, picture, same_weights, weights
from tests.trainer import users_code
from trainer.models.open_clip.files import clip_tokenizer
from trainer.models.own.code import _CheckedTokenizer
from trainer.store.checkpoint import _state_checksum, find_checkpoint

CODE = "py:tests.trainer.users_code."
EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(run):
    return [line["loss"] for line in metrics(run)]


def test_a_plain_module_resumes_exactly_and_is_scored_only_when_trusted(train, daliclip, pairs, tmp_path):
    options = "--global-batch-size", 16, "--ema-decay", 0.9, "--val-data", pairs, "--checkpoint-every", 3
    assert "2 tensors got no gradient" in train(*options, "--precision", "bf16", model=f"{CODE}Plain").err
    run, earlier = tmp_path / "run", tmp_path / "run/checkpoints/step-000000003"
    train(*options, "--precision", "bf16", "--resume-from", earlier, model=f"{CODE}Plain", run="again")
    assert all(same_weights(run, tmp_path / "again", file) for file in ("model", "ema", "optimizer"))
    assert not weights(run)["shared.weight"].equal(weights(run, "ema")["shared.weight"])
    assert set(weights(run)) == {*users_code.Plain().state_dict(), "logit_scale"}

    for command in (
        ["eval", "--model", run, "--data", pairs],
        ["embed", "--model", run, "--data", pairs, "--output", tmp_path / "rows.npz"],
        ["export", run, "--format", "safetensors", "--output", tmp_path / "export"],
        ["inspect", pairs, "--model", run],
        ["train", "--model", run, "--train-data", pairs, "--output", tmp_path / "tuned", "--steps", 1],
    ):
        refusal = daliclip(*command, expect=2).err
        assert f"{CODE}Plain" in refusal and "--trust-code" in refusal
        daliclip(*command, "--trust-code")
    with pytest.raises(InputError, match="trust_code"):
        trainer.load(run)
    scores = daliclip("eval", "--model", run, "--data", pairs, "--trust-code", "--precision", "bf16", "--json").json()
    assert scores["loss"] == pytest.approx(metrics(run, "validation.jsonl")[-1]["loss"], rel=1e-3)

    net = users_code.Plain().eval()
    net.load_state_dict(load_file(tmp_path / "export/model.safetensors"))
    assert net.shared.weight.equal(weights(run, "ema")["shared.weight"])
    expected = F.normalize(net.encode_text(open_clip.tokenize(["red picture 0"])), dim=-1).detach()
    np.testing.assert_allclose(np.load(tmp_path / "rows.npz")["text"][:1], expected, atol=1e-5)
    assert (
        "--format safetensors"
        in daliclip("export", run, "--format", "open_clip", "--output", tmp_path / "no", "--trust-code", expect=2).err
    )


def test_a_replayed_micro_batch_meets_the_same_buffers_and_dice(pairs, tmp_path):
    net, job = users_code.Stateful(), {"batch_size": 8, "global_batch_size": 16, "tensorboard": False, "device": "cpu"}
    rare, first_layer = net.rare.weight.detach().clone(), net.encoder[0].weight
    trainer.train(trainer.TrainConfig(model=net, train_data=pairs, output=tmp_path, steps=3, freeze="media", **job))
    cached, _, replayed = net.calls[-3:]
    assert cached.equal(replayed) and net.center.any() and weights(tmp_path)["center"].equal(net.center)
    assert not net.rare.weight.equal(rare) and first_layer.requires_grad


@pytest.mark.drill
def test_a_stateful_model_resumes_exactly_on_two_compiled_ranks(pairs, tmp_path):
    job = f"train --model {CODE}Stateful --train-data {pairs} --steps 4 --batch-size 4 --global-batch-size 16".split()
    job += f"--ema-decay 0.9 --val-data {pairs} --checkpoint-every 2 --no-tensorboard --device cpu".split()
    commands = [
        [*job, "--output", f"{tmp_path}/run"],
        [*job, "--output", f"{tmp_path}/again", "--resume-from", f"{tmp_path}/run/checkpoints/step-000000002"],
        [*job, "--output", f"{tmp_path}/compiled", "--model", "py:examples.own_model.SmallClip", "--compile", "--fsdp"],
        [*job, "--output", f"{tmp_path}/failing", "--loss", f"{CODE}fails_on_the_last_rank"],
    ]
    (tmp_path / "script.py").write_text(
        "import torch\nfrom launch import cli\nfrom launch.supervision import exits\n"
        "torch.compiler.set_stance(force_backend='eager')\n"
        f"exits.leave(next(filter(None, map(cli.run, {commands!r})), 0))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    ran = subprocess.run(
        [*torchrun(2), tmp_path / "script.py"], capture_output=True, text=True, timeout=200, env=environment
    )
    assert all(same_weights(tmp_path / "run", tmp_path / "again", file) for file in ("model", "ema")), ran.stderr
    assert find_checkpoint(tmp_path / "compiled").step == 4
    # An error in the user's code shows on the rank where it happened, and ends both.
    assert ran.returncode and "rank 0 failed" not in ran.stderr
    assert re.search(r"rank 1 failed:\nTraceback.*users_code.py.*the user's mistake", ran.stderr, re.S)


def test_adapters_count_in_validation_of_torchs_own_transformer(train, daliclip, pairs, tmp_path):
    save_file(users_code.Attending().state_dict(), tmp_path / "base")
    lora = "--pretrained", tmp_path / "base", "--lora-rank", 2, "--lora-targets", "linear1", "linear2", "--lr", 0.3
    lora += "--freeze", "media"
    train(*lora, "--val-data", pairs, model=f"{CODE}Attending")
    merged = daliclip("eval", "--model", tmp_path / "run", "--data", pairs, "--trust-code", "--json").json()
    assert merged["loss"] == pytest.approx(metrics(tmp_path / "run", "validation.jsonl")[-1]["loss"], rel=1e-4)


def test_a_second_name_for_a_weight_changes_nothing(train, tmp_path):
    for name in ("IsRed", "Aliased"):
        train("--task", CODE + name, run=name, steps=2)
    assert same_weights(tmp_path / "IsRed", tmp_path / "Aliased")


def test_moved_code_resumes_when_allowed(train):
    train(model=f"{CODE}Layered", steps=1)
    assert "--allow-change model" in train("--new-schedule", model=f"{CODE}Moved", steps=2, expect=2).err
    assert "resuming" in train("--new-schedule", "--allow-change", "model", model=f"{CODE}Moved", steps=2).err


def test_eval_does_not_rebuild_a_loss_without_its_arguments(daliclip, tiny_model, pairs, tmp_path):
    loss = functools.partial(lambda factor, *inputs: factor * users_code.info_nce(*inputs), 2)
    trainer.train(trainer.TrainConfig(model=tiny_model, loss=loss, train_data=pairs, output=tmp_path, steps=1))
    assert "the built-in one" in daliclip("eval", "--model", tmp_path, "--data", pairs).err


def test_towers_are_found_by_use_and_not_by_name(train, tmp_path):
    train("--freeze", "media", "--text-lr", 0.1, "--lr", 1e-9, "--optimizer", "sgd", model=f"{CODE}Plain", steps=2)
    assert {name.partition(".")[0] for name in weights(tmp_path / "run", "optimizer")} == {
        "words", "mixer", "shared", "spare", "logit_scale/momentum_buffer"
    }  # fmt: skip
    torch.manual_seed(0)
    before, after = users_code.Plain().state_dict(), weights(tmp_path / "run")
    assert {name for name in before if (before[name] - after[name]).abs().max() > 1e-6} == {
        "words.weight", "mixer.0.weight", "mixer.0.bias"
    }  # fmt: skip


def test_named_layers_and_an_own_tokenizer(train, daliclip, tmp_path):
    model, base = f"{CODE}Layered", tmp_path / "base.safetensors"
    for run, options in (("plain", []), ("recomputed", ["--activation-checkpointing"])):
        train("--freeze-media-blocks", 1, *options, model=model, run=run, steps=2)
    assert same_weights(tmp_path / "plain", tmp_path / "recomputed")
    assert not any(name.startswith("encoder.0") for name in weights(tmp_path / "plain", "optimizer"))
    assert find_checkpoint(tmp_path / "plain").state["model"]["preprocess"]["std"] == [0.25] * 3
    train("--loss", "siglip", model=model, data="synthetic", run="synthetic", steps=1)
    assert weights(tmp_path / "synthetic")["logit_bias"].item() == pytest.approx(-10, abs=0.01)

    save_file(users_code.Layered().state_dict(), base)
    train("--pretrained", base, "--lora-rank", 2, "--lora-targets", "encoder.3", "mixer.0", "--lr", 0.1, model=model)
    assert all(".lora_" in name for name in weights(tmp_path / "run"))
    for format in ("peft", "safetensors"):
        daliclip("export", tmp_path / "run", "--format", format, "--output", tmp_path / format, "--trust-code")
    merged, before = load_file(tmp_path / "safetensors/model.safetensors"), load_file(base)
    assert {name for name in before if not merged[name].equal(before[name])} == {"encoder.3.weight", "mixer.0.weight"}


def test_objects_stand_in_for_names(train, tiny_model, pairs, tmp_path, caplog):
    job = {"train_data": pairs, "steps": 3, "batch_size": 8, "log_every": 1, "tensorboard": False, "device": "cpu"}
    net = users_code.Plain(width=4)
    config = trainer.TrainConfig(model=net, loss=lambda a, b, scale: -(a * b).sum(), output=tmp_path / "own", **job)
    assert trainer.train(config).status == 0
    assert net.shared.weight.equal(weights(tmp_path / "own")["shared.weight"]) and not hasattr(net, "logit_scale")
    assert find_checkpoint(tmp_path / "own").settings["model"] == f"{CODE}Plain"
    with pytest.raises(InputError, match="do not fit"):
        trainer.load(tmp_path / "own", trust_code=True)
    file = find_checkpoint(tmp_path / "own").folder / "model.safetensors"
    assert trainer.load(users_code.Plain(width=4), file).encode_image(encode(picture(0))).shape == (1, 4)

    train(steps=3)
    trainer.train(trainer.TrainConfig(model=tiny_model, loss=open_clip.ClipLoss(), output=tmp_path / "peer", **job))
    assert losses(tmp_path / "peer") == pytest.approx(losses(tmp_path / "run"), rel=1e-4)


def test_an_own_loss_is_validated_with_and_logs_its_figures(train, daliclip, pairs, tmp_path):
    options = "--global-batch-size", 16, "--val-data", pairs
    for run, loss in (
        ("built-in", "clip"),
        ("own", "py:examples.own_loss.info_nce"),
        ("class", f"{CODE}SharedPositives"),
    ):
        train(*options, "--loss", loss, run=run, steps=2)
        for file in ("metrics.jsonl", "validation.jsonl"):
            found, expected = ([line["loss"] for line in metrics(tmp_path / name, file)] for name in (run, "built-in"))
            assert found == pytest.approx(expected, rel=1e-4)
    assert [line["rows"] for line in metrics(tmp_path / "class")] == [16, 16]

    train("--loss", f"{CODE}unscaled", "--val-data", pairs, steps=1)
    own_score, scoring = metrics(tmp_path / "run", "validation.jsonl"), ["eval", "--model", tmp_path / "run"]
    assert own_score[0]["loss"] != pytest.approx(expected[0], rel=0.01)
    assert "--trust-code" in daliclip(*scoring, "--data", pairs, expect=2).err
    scores = daliclip(*scoring, "--data", pairs, "--trust-code", "--json").json()
    assert scores["loss"] == pytest.approx(own_score[-1]["loss"], rel=1e-4)
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "export")  # needs no loss


def test_an_own_task_learns_resumes_and_is_scored(train, daliclip, pairs, tmp_path):
    options = "--task", f"{CODE}ScoredIsRed", "--val-data", pairs, "--lr", 3e-3, "--checkpoint-every", 20
    train(*options, "--global-batch-size", 16, steps=30)
    train(*options, "--resume-from", tmp_path / "run/checkpoints/step-000000020", steps=30, run="again")
    assert same_weights(tmp_path / "run", tmp_path / "again") and "head.weight" in weights(tmp_path / "run")
    scoring = ["eval", "--model", tmp_path / "run", "--data", pairs, "--json"]
    assert "--trust-code" in daliclip(*scoring, expect=2).err
    assert daliclip(*scoring, "--trust-code").json()["top1"] > 0.9

    train("--task", f"{CODE}Closer", "--val-data", pairs, "--lr", 3e-3, run="closer")
    assert losses(tmp_path / "closer")[-1] < 0.5 * losses(tmp_path / "closer")[0]


@pytest.mark.parametrize(
    "options, message",
    [
        ("--model py:nowhere.Net", "no module nowhere"),
        ("--model py:Net", "expected py:MODULE.NAME"),
        ("--model {}Missing", "users_code.py has no Missing"),
        ("--model {}needs_a_width", "callable with no arguments"),
        ("--model py:builtins.dict", "torch.nn.Module, not dict"),
        ("--model {}Deaf", "needs a method encode_text(tokens)"),
        ("--model {}Unpooled", "encode_text must give floats of the shape [batch, width]"),
        ("--model {}Uneven", "a width of 8 and encode_text of 4"),
        ("--model {}Ragged", "padded to the same context"),
        ("--model {}Plain --lora-rank 2", "Add a method image_layers() or text_layers()"),
        ("--model {}Plain --freeze-text-blocks 1", "Add a method text_layers()"),
        ("--model {}Plain --activation-checkpointing", "Add a method image_layers()"),
        ("--model {}Layered --context-length 9", "a tokenizer of its own"),
        ("--loss {}for_each_sample", "gave a tensor of the shape [8]"),
        ("--loss {}detached", "no gradient"),
        ("--loss {}of_two", "must take (image_features, text_features, logit_scale)"),
        ("--loss {}Learned", "neither trained nor saved"),
        ("--loss {}unscaled --task probe", "is not for --task probe"),
        ("--task {}Plain", "subclass of trainer.Task"),
        ("--task {}Bare", "must give a dict of tensors"),
        ("--task {}IsRed --val-data unread", "Add a method evaluate"),
        ("--task {}IsRed --mixup 0.5", "--mixup has no effect"),
        ("--task {}IsRed --loss clip", "--loss has no effect"),
        ("--task {}Closer --loss siglip", "--loss has no effect"),
    ],
)
def test_a_mistake_gets_one_message_before_the_first_step(train, tmp_path, options, message):
    errors = train(*options.format(CODE, CODE).split(), expect=2).err.partition("error: ")[2].splitlines()
    assert len(errors) == 1 and message in errors[0] and not metrics(tmp_path / "run")


@pytest.fixture
def module_here(tmp_path, monkeypatch):
    """Writes a module into the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_a_failed_import_inside_the_users_module_keeps_its_traceback(module_here, pairs):
    module_here("half_written", "import absent_library\n")
    with pytest.raises(ModuleNotFoundError, match="absent_library"):
        trainer.train(trainer.TrainConfig(model="py:half_written.Net", train_data=pairs, output="run"))


def test_no_name_in_a_checkpoint_is_imported_unasked(train, daliclip, module_here, pairs, tmp_path):
    module_here("marker", "open('imported', 'w').close()\n")
    train(model=f"{CODE}Plain", steps=1)
    state = find_checkpoint(tmp_path / "run").state
    code, model = "py:marker.Net", state["model"]
    as_base = {"lora": {"r": 1}, "family": "open_clip", "config": open_clip.get_model_config("ViT-S-32-alt")}
    for number, change in enumerate(
        [
            {
                "model": model | {"config": model["config"] | {"code": code}},
                "config": state["config"] | {"model": code},
            },
            {"model": model | as_base | {"base": {"model": code, "pretrained": None}}},
            {"model": model | as_base | {"base": {"model": "ViT-B-32", "pretrained": code}}},
        ]
    ):
        folder = shutil.copytree(tmp_path / "run/checkpoints", tmp_path / f"{number}/checkpoints") / "step-000000001"
        changed = json.loads(json.dumps(state | change))
        (folder / "state.json").write_text(json.dumps(changed | {"checksum": _state_checksum(changed)}))
        daliclip("eval", "--model", folder, "--data", pairs, expect=2)
        daliclip("export", folder, "--format", "open_clip", "--output", "export", expect=2)
        train(model="ViT-B-32", run=f"{number}", expect=2)
    assert not (tmp_path / "imported").exists()


def run_example(monkeypatch, name, *arguments):
    script = EXAMPLES / f"{name}.py"
    assert len(script.read_text().splitlines()) < 60
    monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
    monkeypatch.syspath_prepend(EXAMPLES)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        assert ending.code == 0


def test_the_examples_learn(tiny_model, pairs, tmp_path, monkeypatch, capsys):
    run_example(monkeypatch, "own_model", pairs, tmp_path / "model", 20)
    assert find_checkpoint(tmp_path / "model").settings["model"] == "py:own_model.SmallClip"
    assert "[1, 64]" in capsys.readouterr().out
    run_example(monkeypatch, "own_loss", tiny_model, pairs, tmp_path / "loss", 20)
    assert 0 < metrics(tmp_path / "loss")[-1]["pair_distance"] < 4
    assert all(losses(tmp_path / run)[-1] < losses(tmp_path / run)[0] - 0.2 for run in ("model", "loss"))
    torch.manual_seed(0)
    run_example(monkeypatch, "own_loop", tiny_model, pairs, 30)
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first


def test_a_users_tokenizer_is_asked_again_since_its_digest_covers_only_english():
    assert not TokenCodec(_CheckedTokenizer(clip_tokenizer(), "mine")).is_identified
