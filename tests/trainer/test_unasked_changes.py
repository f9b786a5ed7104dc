"""Schedules, settings and weights change only when asked to."""

import json
import shutil

import pytest
import torch
import transformers

from dali_pipe import InputError
from launch.commands.from_open_clip import translate
from tests.families import write_composed, write_siglip
from tests.samples import TINY_MODEL, metrics, with_weights, write_model
from trainer.models.registry import resolve_model
from trainer.settings.config import ModelSettings


@pytest.mark.parametrize(("start", "stop"), [(8, 12), (12, 16)])
def test_a_cooldown_does_not_warm_up_again(train, daliclip, tmp_path, start, stop):
    train("--schedule", "constant", "--warmup", 3, "--lr", 1e-3, "--keep-every", 8, steps=12)
    fork = ["--output", tmp_path / "cool", "--resume-from", tmp_path / f"run/checkpoints/step-{start:09d}"]
    daliclip("train", tmp_path / "run", *fork, "--steps", stop, "--cooldown", 4)
    assert [line["lr"] for line in metrics(tmp_path / "cool")] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_an_extension_allows_no_later_change(train, daliclip, tmp_path):
    train(steps=2)
    daliclip("train", run := tmp_path / "run", "--samples", 32)
    settings = (run / "resolved.yaml").read_text()
    assert metrics(run)[-1]["step"] == 4
    assert "--allow-change lr" in daliclip("train", run, "--lr", 0.1, expect=2).err
    assert "has finished" in daliclip("train", run, "--lr", 0.1, "--allow-change", "lr", expect=2).err
    assert (run / "resolved.yaml").read_text() == settings
    shutil.rmtree(run / "checkpoints/step-000000004")  # as if it had been killed before saving
    daliclip("train", run)
    assert metrics(run)[-1]["step"] == 4


def test_what_would_do_nothing_is_refused(train, daliclip, pairs):
    assert "--max-pixels has no effect" in daliclip("index", pairs, "--max-pixels", 9, expect=2).err
    assert "nothing to contrast" in train("--batch-size", 1, expect=2).err
    assert (
        "--samples 3X"
        in daliclip("train", "--model", "a", "--train-data", "b", "--output", "c", "--samples", "3X", expect=2).err
    )


def test_a_longer_position_table_is_not_squeezed(tiny_model, tmp_path):
    with_weights(write_model(tmp_path, TINY_MODEL | {"text_cfg": TINY_MODEL["text_cfg"] | {"context_length": 248}}))
    (tmp_path / "alone").mkdir()
    file = (tmp_path / "open_clip_model.safetensors").rename(tmp_path / "alone/long.safetensors")
    with pytest.raises(InputError, match="248 positions.*--context-length"):
        resolve_model(ModelSettings(model=tiny_model, pretrained=file)).build()
    for length in (248, 77):
        resolve_model(ModelSettings(model=tiny_model, pretrained=file, context_length=length)).build()


@pytest.mark.parametrize(
    ("files", "outcome"),
    [
        ({}, "first"),
        ({"pool/config.json": {"pooling_mode": "max"}}, "pools by max"),
        ({"modules.json": [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]}, "Dense layer"),
        ({"config_sentence_transformers.json": {"prompts": {"q": "query: "}, "default_prompt_name": "q"}}, "query: "),
    ],
)
def test_a_sentence_transformer_loses_nothing(tmp_path, files, outcome):
    settings = ModelSettings(model=write_composed(tmp_path))
    usual = {"modules.json": [{"type": "a.Pooling", "path": "pool"}], "pool/config.json": {"pooling_mode": "cls"}}
    (tmp_path / "bert/pool").mkdir()
    for name, content in (usual | files).items():
        (tmp_path / "bert" / name).write_text(json.dumps(content))
    if not files:
        assert resolve_model(settings).spec.config["pooling"] == outcome
        return
    with pytest.raises(InputError, match=outcome):
        resolve_model(settings)


def test_pooling_is_not_guessed_offline(monkeypatch):
    from huggingface_hub import constants

    from trainer.models.composed.sentence_transformers import pooling_of

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="how it pools"):
        pooling_of("nobody/nothing")


def test_siglip_2_reads_lower_case(tmp_path):
    model = write_siglip(tmp_path / "model")
    for file in [*tmp_path.glob("model/*.model"), *tmp_path.glob("model/token*")]:
        file.unlink()
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"aAbB▁"]
    transformers.GemmaTokenizer(vocab={word: at for at, word in enumerate(words)}, merges=[]).save_pretrained(
        tmp_path / "model"
    )
    ids = resolve_model(ModelSettings(model=model)).tokenizer()(["AB a", "ab a", "ba a"]).tolist()
    assert ids[0] == ids[1] != ids[2]


def test_a_frozen_batch_norm_without_weights_keeps_its_statistics(tmp_path):
    vision = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}
    encoder = resolve_model(ModelSettings(model=write_model(tmp_path, TINY_MODEL | {"vision_cfg": vision}))).build()
    encoder.net.visual.bn1 = norm = torch.nn.BatchNorm2d(2, affine=False)
    assert encoder.train() and norm.training
    encoder.net.visual.requires_grad_(False)
    assert encoder.train() and not norm.training


def test_open_clips_commands_keep_their_length_and_weights():
    recipe = "--model ViT-B-32 --train-data a.tar --train-num-samples 135646078 --epochs 256"
    (command,), notes = translate(f"srun python -m src.open_clip_train.main {recipe}".split())
    assert f"--samples {135646078 * 256}" in " ".join(command) and "--epochs" not in command
    assert any("fp16" in note for note in notes)
    (command,), _ = translate("--model ViT-B-32 --imagenet-val val --resume epoch_3.pt".split())
    assert "--pretrained epoch_3.pt" in " ".join(command)


def test_a_relative_teacher_may_be_pruned(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(run="teacher", steps=1)
    options = ["--teacher", "teacher/checkpoints/step-000000001", "--checkpoint-every", 1]
    train(*options, steps=2)
    shutil.rmtree("teacher"), shutil.rmtree("run/checkpoints/step-000000002")
    train(*options, steps=2)


def test_a_forks_first_step_competes_for_best(train, pairs, tmp_path):
    train(steps=3)
    fork = ["--resume-from", tmp_path / "run", "--new-schedule", "--val-data", pairs, "--val-every", 5]
    train(*fork, "--lr", 1e-30, run="fork", steps=5)  # a tie goes to the earlier step
    assert (tmp_path / "fork/best").resolve().name == "step-000000003"
