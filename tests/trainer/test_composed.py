import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from open_clip import image_transform

import trainer
from tests.families import write_composed
from tests.samples import metrics, picture, same_weights, weights

TEXTS = ["red picture 12", "something blue and more and more"]


@pytest.fixture(scope="module")
def composed(tmp_path_factory):
    return write_composed(tmp_path_factory.mktemp("composed"))


def halves(name):
    return name.removeprefix("timm:").split("+transformers:")


@pytest.mark.parametrize(
    ("image", "text", "pooling"),
    [("test_vit", "bert", "mean"), ("test_resnet", "t5", "mean"), ("test_vit", "distilbert", "cls")],
)
def test_frozen_towers_are_their_libraries_own(train, tmp_path, image, text, pooling):
    name = write_composed(tmp_path, image, text)
    if pooling == "cls":
        (tmp_path / text / "1_Pooling").mkdir()
        (tmp_path / text / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    train("--freeze", "media", "text", "--no-augment", "--embed-dim", 12, model=name, steps=30)
    assert metrics(tmp_path / "run")[-1]["loss"] < metrics(tmp_path / "run")[0]["loss"]
    trained, model = weights(tmp_path / "run"), trainer.load(tmp_path / "run", device="cpu")
    pixels = image_transform(32, False, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))(picture(1))[None]
    trunk = timm.create_model(f"local-dir:{tmp_path / image}", pretrained=True, num_classes=0).eval()
    expected = F.normalize(trunk(pixels) @ trained["visual.head.proj.weight"].T, dim=-1)
    torch.testing.assert_close(model.encode_image(picture(1)), expected.detach(), atol=0.02, rtol=0)
    net, tokenizer = (
        kind.from_pretrained(tmp_path / text) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    net = net.encoder if text == "t5" else net
    states = [net(torch.tensor([tokenizer.encode(one)])).last_hidden_state[0] for one in TEXTS]
    pooled = torch.stack([own[0] if pooling == "cls" else own.mean(0) for own in states])
    expected = F.normalize(pooled @ trained["text.proj.weight"].T, dim=-1)
    torch.testing.assert_close(model.encode_text(TEXTS), expected.detach(), atol=1e-5, rtol=0)
    assert len(model.encoder.layers("text")) == 2


def test_training_everything_resumes_exactly_and_exports(train, daliclip, composed, pairs, tmp_path):
    options = ["--keep-every", 3, "--early-image-size", 16, "--optimizer", "muon", "--activation-checkpointing"]
    train(*options, "--loss", "siglip", model=composed)
    train(
        *options,
        "--loss",
        "siglip",
        "--resume-from",
        tmp_path / "run/checkpoints/step-000000003",
        model=composed,
        run="fork",
    )
    assert same_weights(tmp_path / "run", tmp_path / "fork")
    daliclip("embed", "--model", tmp_path / "run", "--data", pairs, "--output", tmp_path / "rows.npz")
    assert np.load(tmp_path / "rows.npz")["text"].shape == (50, 512)
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "exported")


def test_lora_keeps_adapters_and_projections(train, daliclip, composed, pairs, tmp_path):
    train("--lora-rank", 2, "--val-data", pairs, "--lr", 1e-2, model=composed)
    names = set(weights(tmp_path / "run"))
    assert {name for name in names if "lora_" not in name} == {
        "visual.head.proj.weight",
        "text.proj.weight",
        "logit_scale",
    }
    assert {name.split(".")[0] for name in names if "lora_" in name} == {"visual", "text"}
    scores = daliclip("eval", "--model", tmp_path / "run", "--data", pairs, "--json").json()
    assert scores["loss"] == pytest.approx(metrics(tmp_path / "run", "validation.jsonl")[-1]["loss"], rel=1e-4)


def test_wrong_compositions_are_named(train, composed, tiny_model):
    image, text = halves(composed)
    assert "expected timm:NAME+transformers:ID" in train(model="timm:resnet18", expect=2).err
    assert "no pretrained model of that name" in train(model=f"timm:resnet19+transformers:{text}", expect=2).err
    assert "--embed-dim has no effect" in train("--embed-dim", 8, expect=2).err
    assert "Train its projections first" in train("--teacher", composed, expect=2).err


def test_a_run_with_frozen_towers_teaches_from_the_rows_that_it_stored(train, composed, tmp_path):
    cache = "--index-dir", tmp_path / "cache"
    train("--freeze", "media", "text", "--no-augment", *cache, model=composed, run="frozen", steps=1)
    said = train("--teacher", tmp_path / "frozen", *cache, model=composed, steps=1).err
    assert said.count("outputs: using the rows stored") == 2
