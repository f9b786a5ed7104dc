"""ONNX, search, zero-shot classification and `trainer.load`."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
import torch
from open_clip import image_transform
from PIL import Image
from sklearn import metrics as sklearn
from tokenizers import Tokenizer

import trainer
from dali_pipe import Dataset, ImageTransform, InputError, Loader
from launch import cli
from tests.families import write_inputs
from tests.samples import COLOURS, encode, picture
from trainer.features import embedding_search

TEXTS = ["red picture 12", "something blue and more and more", "a", "Two  BOATS", "green " * 100]


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def run(tiny_model, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    options = "--steps 25 --batch-size 16 --lr 3e-3 --no-tensorboard --device cpu".split()
    assert not cli.run(["train", "--model", tiny_model, "--train-data", str(pairs), "--output", str(folder), *options])
    return folder


@pytest.fixture(scope="module")
def model(run):
    return trainer.load(run, device="cpu")


@pytest.fixture
def catalogue(pairs, tmp_path):
    """Every third image has no label, and some ids look like numbers or formulas."""
    ids = ["007", "=1+1", "-5", *(f"sku-{number}" for number in range(3, 30))]
    with open(tmp_path / "catalogue.csv", "w", newline="") as file:
        rows = [
            [own, pairs.parent / f"images/{at}.jpg", f"picture {at}", list(COLOURS)[at % 4] * bool(at % 3)]
            for at, own in enumerate(ids)
        ]
        csv.writer(file).writerows([["sku", "image", "caption", "label"], *rows])
    return tmp_path / "catalogue.csv", rows


@pytest.mark.parametrize("family", ["clip", "resnet", "composed"])
def test_onnx_runtime_gives_the_models_embeddings_at_any_batch_size(train, daliclip, families, tmp_path, family):
    train(model=families[family], steps=2)
    daliclip("export", tmp_path / "run", "--format", "onnx", "--output", folder := tmp_path / "onnx")
    settings = json.loads((folder / "preprocessing.json").read_text())
    prepare = image_transform(tuple(settings["size"]), False, settings["mean"], settings["std"])
    pixels = torch.stack([prepare(picture(number)) for number in range(5)])
    tokens = [own.ids for own in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(TEXTS)]
    model = trainer.load(tmp_path / "run", device="cpu")
    for tower, name, rows, expected in (
        ("image", "pixels", pixels.numpy(), model.encode_image(pixels)),
        ("text", "tokens", np.array(tokens), model.encode_text(TEXTS)),
    ):
        session = onnxruntime.InferenceSession(folder / f"{tower}.onnx")
        for count in (1, 5):
            np.testing.assert_allclose(session.run(None, {name: rows[:count]})[0], expected[:count], atol=1e-5)


def test_onnx_refuses_other_models_by_name(train, daliclip, families, tmp_path):
    train(model=f"rwkv:{families['rwkv']}", steps=1)
    error = daliclip("export", tmp_path / "run", "--format", "onnx", "--output", tmp_path / "onnx", expect=2).err
    assert "--format rwkv" in error and not (tmp_path / "onnx").exists()


def test_search_ranks_the_users_ids(daliclip, train, run, model, catalogue, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_search, "_PIECE", 500)
    (table, rows), file = catalogue, tmp_path / "e.npz"
    daliclip("embed", "--model", run, "--data", table, "--id-column", "sku", "--output", file)
    scores = (model.encode_image([row[1] for row in rows]) @ model.encode_text("red")[0]).sort(descending=True)
    hits = daliclip("search", file, "--model", run, "red", "--top", 99, "--json", "--sheet", tmp_path / "a.png").json()
    assert [hit["key"] for hit in hits] == [rows[at][0] for at in scores.indices]
    assert [hit["score"] for hit in hits] == pytest.approx(scores.values.tolist(), abs=1e-4)
    assert Image.open(tmp_path / "a.png").width > 500
    assert daliclip("search", file, "--model", run, "--image", rows[0][1], "--top", 1).out == "1.0000\t007\n"
    train(run="other", steps=1)
    assert "another model" in daliclip("search", file, "--model", tmp_path / "other", "red", expect=2).err
    assert str(table) in daliclip("search", table, "--model", run, "red", expect=2).err


def test_zero_shot_with_own_classes_matches_scikit_learn(daliclip, run, model, catalogue, tmp_path):
    table, rows = catalogue
    names, templates = ["red", "green", "blue", "=yellow"], ["{} picture", "something {}"]
    (tmp_path / "classes.json").write_text(json.dumps(dict(zip(COLOURS, names, strict=True))))
    (tmp_path / "templates.txt").write_text("\n".join(templates))
    files = {"classes": "classes.json", "templates": "templates.txt", "predictions": "p.csv", "confusion": "c.png"}
    options = [f"--{flag}={tmp_path / name}" for flag, name in files.items()]
    scores = daliclip("eval", "--model", run, "--data", table, "--id-column", "sku", *options, "--json").json()
    texts = torch.stack([model.encode_text([own.format(name) for own in templates]).mean(0) for name in names])
    images = [row[1] for row in rows]
    predicted = (model.encode_image(images) @ (texts / texts.norm(dim=1, keepdim=True)).T).argmax(1).tolist()
    assert model.classify(images, names, templates).argmax(1).tolist() == predicted
    pairs = [(list(COLOURS).index(row[3]), own) for row, own in zip(rows, predicted, strict=True) if row[3]]
    truth, guess = zip(*pairs, strict=True)
    precision, recall, _, count = sklearn.precision_recall_fscore_support(truth, guess, zero_division=0)
    found = [[own["precision"] or 0, own["recall"], own["samples"]] for own in scores["per_class"].values()]
    np.testing.assert_allclose(found, np.stack([precision, recall, count], 1))
    assert scores["top1"] == sklearn.accuracy_score(truth, guess) and (tmp_path / "c.png").exists()
    written = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [row["prediction"] for row in written] == [names[at].replace("=", "'=") for at in predicted]
    assert [row["key"] for row in written[:4]] == ["007", "'=1+1", "'-5", "sku-3"]


def test_bare_images_get_predictions(daliclip, run, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(3):
        (tmp_path / f"images/{number}.jpg").write_bytes(encode(picture(number)))
    (tmp_path / "classes.txt").write_text("red\nblue\n")
    command = "eval", "--model", run, "--data", tmp_path / "images", "--classes", tmp_path / "classes.txt"
    assert "--predictions" in daliclip(*command, expect=2).err
    daliclip(*command, "--predictions", tmp_path / "p.csv")
    assert len((tmp_path / "p.csv").read_text().splitlines()) == 4


def test_arrays_and_tensors_embed_like_the_pictures(model):
    pictures = [picture(number) for number in range(3)]
    array, expected = np.stack(pictures), model.encode_image(pictures)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    for given in (array, list(array), array / 255, tensor, tensor / 255):
        torch.testing.assert_close(model.encode_image(given), expected)
    torch.testing.assert_close(model.encode_image(array[1]), expected[1:2], atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="is no image"):
        model.encode_image(array.astype(np.float32))


def test_an_evaluation_loader_has_a_length(pairs, tokenizer):
    loader = Loader(Dataset(pairs, tokenizer), 16, ImageTransform(32), train=False, device="cpu")
    assert len(loader) == len(list(loader)) == 4
