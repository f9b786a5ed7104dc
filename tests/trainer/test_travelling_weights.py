"""Weights must mean the same after they were moved, named another way or exported."""

import json
import shutil

import open_clip
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import trainer
from dali_pipe import InputError
from tests.samples import TINY_MODEL, weights, write_model
from tests.trainer.stock import CAPTIONS, IMAGE, ODD, assert_same, in_open_clip, in_transformers, ours, pretrained
from trainer.export import to_open_clip
from trainer.export.to_transformers import write as write_transformers
from trainer.models.registry import resolve_model
from trainer.models.spec import ModelSpec
from trainer.settings.config import ModelSettings

LORA = ["--lora-rank", 2, "--lr", 1e-2]
FILE = "open_clip_model.safetensors"


def with_weights(model, place):
    loaded = trainer.load(model, str(place), device="cpu")
    return loaded.encode_image(IMAGE), loaded.encode_text(CAPTIONS)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tiny_model):
    """A folder as our export for Transformers writes it."""
    folder = tmp_path_factory.mktemp("exported")
    write_transformers(resolve_model(ModelSettings(model=tiny_model)).build(), folder)
    return folder


def test_a_file_brings_its_models_activation_and_preprocessing(train, tiny_model, tmp_path):
    model = pretrained(tmp_path / "base", TINY_MODEL | {"quick_gelu": True}, **ODD)
    assert_same(with_weights(tiny_model, tmp_path / "base" / FILE), in_open_clip(tmp_path / "base"))
    train(model=model, steps=1)
    file, expected = tmp_path / "run/checkpoints/step-000000001/model.safetensors", ours(tmp_path / "run")
    for place in (file, shutil.copy(file, tmp_path / "alone.safetensors")):
        assert_same(with_weights(tiny_model, place), expected)
    assert "quick_gelu True, mean [0.2" in train("--pretrained", file, run="again", steps=1).err

    # No shape shows the count of heads.
    other = write_model(tmp_path / "other", TINY_MODEL | {"text_cfg": TINY_MODEL["text_cfg"] | {"heads": 4}})
    assert "text_cfg.heads 2, and --model has 4" in train("--pretrained", file, model=other, run="no", expect=2).err
    assert "give that folder" in train(model=file, run="no", expect=2).err


def test_a_transformers_file_brings_them_too(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "other")
    config, processor = (folder / name for name in ("config.json", "preprocessor_config.json"))
    config.write_text(config.read_text().replace('"gelu"', '"quick_gelu"'))
    processor.write_text(json.dumps(json.loads(processor.read_text()) | {"image_mean": [0.1, 0.2, 0.9]}))
    assert_same(with_weights(exported, folder / "model.safetensors"), in_transformers(folder))


def test_every_weight_of_a_base_is_checked(train, daliclip, tmp_path):
    train(*LORA, "--image-size", 48, model=pretrained(tmp_path / "base"), steps=1)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "base" / FILE).items()}
    for name in ("visual.conv1.weight", "ln_final.bias", "visual.positional_embedding", "positional_embedding"):
        changed = stored[name].clone()
        changed.view(-1)[-1] += 1e-3
        save_file(stored | {name: changed}, tmp_path / "changed")
        with pytest.raises(InputError, match="not the weights that"):
            with_weights(tmp_path / "run", tmp_path / "changed")
    torch.save(stored, tmp_path / "same.pt")
    assert_same(with_weights(tmp_path / "run", tmp_path / "same.pt"), ours(tmp_path / "run"))
    export = ["export", tmp_path / "run", "--format", "peft", "--output", tmp_path / "out"]
    assert "--format open_clip" in daliclip(*export, expect=2).err


def test_a_moved_base_can_be_named(train, daliclip, pairs, tmp_path):
    train(*LORA, model=pretrained(tmp_path / "base"), steps=2)
    run, expected = tmp_path / "run", ours(tmp_path / "run")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    scoring = ["eval", "--model", run, "--data", pairs]
    assert "new place as --pretrained" in daliclip(*scoring, expect=2).err
    daliclip(*scoring, "--pretrained", moved)
    for place in (moved, moved / FILE):
        assert_same(with_weights(run, place), expected)
    daliclip("export", run, "--format", "open_clip", "--output", tmp_path / "out", "--pretrained", moved)
    assert_same(in_open_clip(tmp_path / "out"), expected)
    train(*LORA, "--lr", 1e-12, "--pretrained", moved, model=run, run="stacked", steps=1)
    assert_same(ours(tmp_path / "stacked"), expected)


def test_adapters_go_only_where_they_train(train, tmp_path, monkeypatch):
    model = pretrained(tmp_path / "base")
    train(*LORA, "--freeze", "media", model=model, steps=1)
    assert {name.split(".")[0] for name in weights(tmp_path / "run")} == {"transformer"}

    # As the first release wrote it: with dead adapters in the frozen tower, and a checksum of the adapted matrices.
    from trainer.models import lora

    choose, write = lora.choose_adapters, ModelSpec.stored
    options = [*LORA, "--freeze", "media", "--keep-every", 1]
    with monkeypatch.context() as patch:
        patch.setattr(
            lora, "choose_adapters", lambda e, *a, **k: (choose(e, *a, **k), e.spec.lora.pop("exclude_modules"))
        )
        patch.setattr(ModelSpec, "stored", lambda spec: (spec.base.pop("whole_checksum", 0), write(spec))[1])
        train(*options, model=model, run="old", steps=2)
    assert any(name.startswith("visual") for name in weights(tmp_path / "old"))
    first = tmp_path / "old/checkpoints/step-000000001"
    assert "only its adapted matrices" in train(*options, "--resume-from", first, model=model, run="new", steps=2).err
    assert_same(ours(tmp_path / "new"), ours(tmp_path / "old"))


def test_lora_refuses_to_leave_a_resnet_alone_unasked(train, tmp_path):
    resnet = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}
    model = pretrained(tmp_path / "base", TINY_MODEL | {"vision_cfg": resnet})
    assert "adapts nothing in the media tower" in train(*LORA, model=model, steps=1, expect=2).err
    assert "adapts nothing" not in train(*LORA, "--freeze", "media", model=model, run="meant", steps=1).err


def test_peft_gets_the_trained_logit_bias(train, daliclip, tmp_path):
    model = pretrained(tmp_path / "base")
    train(*LORA, "--loss", "siglip", "--lora-targets", "c_fc", model=model, steps=2)
    assert "logit_bias" in daliclip("export", tmp_path / "run", "--format", "peft", "--output", tmp_path / "out").err
    adapted = peft.PeftModel.from_pretrained(open_clip.create_model(model, init_logit_bias=0), tmp_path / "out")
    assert adapted.logit_bias == weights(tmp_path / "run")["logit_bias"] != -10


def test_peft_on_a_base_that_we_exported(train, daliclip, exported, tmp_path):
    train(*LORA, model=exported, steps=2)
    daliclip("export", tmp_path / "run", "--format", "peft", "--output", tmp_path / "out")
    expected = ours(tmp_path / "run")
    assert_same(in_transformers(exported, tmp_path / "out"), expected)
    for kind in (transformers.AutoModel, transformers.AutoProcessor):  # which names its files in another way
        kind.from_pretrained(exported).save_pretrained(tmp_path / "saved")
    assert_same(with_weights(tmp_path / "run", tmp_path / "saved"), expected)


def test_an_added_token_reaches_open_clip(train, daliclip, exported, tmp_path, monkeypatch):
    folder = shutil.copytree(exported, tmp_path / "base")
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    tokenizer.add_tokens(["<added>"])
    model.config.text_config.vocab_size = len(tokenizer)
    for part in (transformers.CLIPModel(model.config), tokenizer):
        part.save_pretrained(folder)
    train(model=folder, steps=1)
    export = ["export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(to_open_clip, "tokenizer_difference", lambda *_: None)
        assert "such as '<added>'" in daliclip(*export, expect=3).err
    daliclip(*export)
    expected = ours(tmp_path / "run")
    assert_same(in_open_clip(tmp_path / "out"), expected)
    assert_same(ours(tmp_path / "out"), expected)
