import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn

from dali_pipe import InputError
from tests.samples import TINY_MODEL, metrics, same_weights, weights, write_jsonl, write_model
from tests.trainer.labelled import write_class_folders
from trainer.evaluation.classification import classification_metrics
from trainer.evaluation.standard_errors import without_errors
from trainer.losses.classification import CrossEntropy
from trainer.tasks.classes import read_classes

PROBE = ["--task", "probe"]
FROZEN = [*PROBE, "--freeze", "media", "--no-augment", "--lr", 0.05]


@given(st.integers(0, 10**6), st.integers(4, 60), st.integers(2, 5), st.sampled_from([0, 1, 8]))
def test_metrics_equal_scikit_learns(seed, count, classes, decimals):
    chance = np.random.default_rng(seed)
    targets = (chance.random((count, classes)) < 0.4).astype(float)
    targets[0], targets[1] = 0, 1
    scores = (chance.normal(size=targets.shape) + targets).round(decimals)
    assert without_errors(classification_metrics(scores, targets)) == pytest.approx(
        {
            "top1": np.mean([own[row.argmax()] for own, row in zip(targets, scores, strict=True) if own.any()]),
            "map": sklearn.average_precision_score(targets, scores),
            "mauc": sklearn.roc_auc_score(targets, scores),
        }
    )


def test_top1_of_single_labels_is_scikit_learns_accuracy():
    chance = np.random.default_rng(0)
    labels, scores = chance.integers(0, 3, 40), chance.normal(size=(40, 3))
    assert classification_metrics(scores, np.eye(3)[labels])["top1"] == sklearn.accuracy_score(labels, scores.argmax(1))


def test_mixup_weighs_each_samples_two_labels():
    scores, labels, shares = torch.randn(4, 3), torch.tensor([0, 2, 1, 1]), torch.rand(4)
    own, other = (F.cross_entropy(scores, classes, reduction="none") for classes in (labels, labels.flip(0)))
    torch.testing.assert_close(
        CrossEntropy()({"scores": scores, "targets": F.one_hot(labels).float(), "shares": shares}, [], None)[0],
        (shares * own + (1 - shares) * other).mean(),
    )


@pytest.mark.parametrize("content", ['["b", "007"]', '{"b": 0, "007": 1}', "\ufeffb\r\n\r\n007\r\n"])
def test_class_lists(tmp_path, content):
    (tmp_path / "classes").write_text(content)
    assert read_classes(tmp_path / "classes", None) == ["b", "007"]


@pytest.mark.parametrize(
    "options",
    [
        "--loss ce --normalize-features --lr 0.3",
        "--head mlp --head-activation prelu",
        "--loss mse --head-activation sigmoid",
    ],
)
def test_a_frozen_probe_learns_and_leaves_its_encoder_alone(train, daliclip, pairs, tmp_path, options):
    train(run="base", steps=1)
    train(*FROZEN, *options.split(), "--val-data", pairs, "--best-metric", "map", model=tmp_path / "base", steps=80)
    scores = daliclip("eval", "--model", tmp_path / "run/best", "--data", pairs, "--json").json()
    assert scores["top1"] > 0.9 and scores["mauc"] > 0.95 and scores["features"].startswith("frozen")
    assert scores["map"] == pytest.approx(metrics(tmp_path / "run", "validation.jsonl")[-1]["map"])
    assert all(weights(tmp_path / "run")[name].equal(tensor) for name, tensor in weights(tmp_path / "base").items())


def test_cached_features_train_as_the_loader_would(train, tmp_path, monkeypatch):
    data = write_jsonl(tmp_path / "data", 20)
    (data.parent / "images/3.jpg").write_bytes(b"")
    # A frozen encoder must not drop patches in either.
    config = TINY_MODEL | {"vision_cfg": TINY_MODEL["vision_cfg"] | {"patch_dropout": 0.5}}
    options = [*FROZEN, "--interpolation", "bilinear", "--model", write_model(tmp_path / "model", config)]
    train(*options, data=data, run="cached")
    monkeypatch.setattr("trainer.jobs.frozen_towers._is_constant", lambda *_: False)
    train(*options, data=data)
    cached, plain = ([line["loss"] for line in metrics(tmp_path / run)] for run in ("cached", "run"))
    assert cached == pytest.approx(plain, rel=1e-5)
    cached, plain = (metrics(tmp_path / run, "bad_samples.jsonl") for run in ("cached", "run"))
    assert cached == plain and len(plain) == 1


def test_cached_features_obey_the_limit_on_bad_samples(train, tmp_path):
    data = write_jsonl(tmp_path / "data", 20)
    for number in range(5, 20):
        (data.parent / f"images/{number}.jpg").unlink()
    assert "--max-bad-share" in train(*FROZEN, data=data, expect=2).err
    train(*FROZEN, "--max-bad-share", 1, data=data, run="allowed")
    listed = {line["key"] for line in metrics(tmp_path / "allowed", "bad_samples.jsonl")}
    assert listed == {f"images/{number}.jpg" for number in range(5, 20)}


@pytest.mark.parametrize("options", [FROZEN, [*PROBE, "--lr", 1e-2]], ids=["frozen", "fine-tuned"])
def test_validation_scores_its_own_pictures_with_the_latest_encoder(train, daliclip, tmp_path, options):
    seen, unseen = (write_class_folders(tmp_path / f"set-{shift}", 12, shift=shift) for shift in (0, 1))
    train(*options, "--ema-decay", 0.9, "--val-data", unseen, f"seen={seen}", data=seen)
    for line, data in zip(metrics(tmp_path / "run", "validation.jsonl")[-2:], (unseen, seen), strict=True):
        result = daliclip("eval", "--model", tmp_path / "run", "--data", data, "--json", "--template", "{}")
        scores = without_errors(result.json())
        assert scores == pytest.approx({name: line[name] for name in scores}, abs=1e-5)
        assert "--template has no effect" in result.err


def test_fine_tuning_with_mixup_resumes_exactly(train, tmp_path):
    options = [*PROBE, "--mixup", 0.5, "--head", "mlp", "--new-lr", 0.01, "--keep-every", 3]
    train(*options)
    train(*options, "--resume-from", tmp_path / "run/checkpoints/step-000000003", run="resumed")
    assert same_weights(tmp_path / "run", tmp_path / "resumed")
    middle, end = weights(tmp_path / "run/checkpoints/step-000000003"), weights(tmp_path / "run")
    assert {name.split(".")[0] for name in end if not end[name].equal(middle[name])} == {"visual", "head"}


@pytest.mark.drill
def test_synchronised_batch_norm_makes_two_ranks_one(train, pairs, tmp_path):
    model = write_model(
        tmp_path / "model",
        TINY_MODEL | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}},
    )
    options = [*PROBE, "--optimizer", "sgd", "--global-batch-size", "8", "--log-every", "1", "--val-data", str(pairs)]
    train(*options, model=model, steps=3)
    job = ["--model", model, "--train-data", pairs, "--output", tmp_path / "two", "--steps", "3", "--device", "cpu"]
    subprocess.run(
        [sys.executable, "-m", "launch", "train", *job, *options, "--nproc", "2", "--sync-batch-norm"],
        check=True,
        timeout=200,
    )
    for file in ("metrics.jsonl", "validation.jsonl"):
        one, two = ([line["loss"] for line in metrics(tmp_path / run, file)] for run in ("run", "two"))
        assert two == pytest.approx(one, rel=1e-3)
    # Only the first step has equal weights; after it, a rounding difference can flip a ReLU and move the gradient.
    one, two = (metrics(tmp_path / run)[0]["grad_norm"] for run in ("run", "two"))
    assert two == pytest.approx(one, rel=1e-3)


def test_multiple_labels_and_missing_ones(train, pairs, tmp_path):
    rows = [{"image": f"{pairs.parent}/images/{n}.jpg", "tags": ["any", "other", f"c{n % 2}"]} for n in range(8)]
    (tmp_path / "tags.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "classes.txt").write_text("c1\nc0\nany\n")
    assert (
        "'other'" in train(*FROZEN, "--classes", tmp_path / "classes.txt", data=tmp_path / "tags.jsonl", steps=20).err
    )
    assert weights(tmp_path / "run")["head.0.bias"].argmax() == 2
    assert "--label-column" in train(*FROZEN, "--classes", tmp_path / "classes.txt", run="no", expect=2).err


def test_a_damaged_json_class_list_is_not_read_as_lines(tmp_path):
    (tmp_path / "classes.json").write_text('// exported\n["a",\n"b"]')
    with pytest.raises(InputError, match="classes.json: cannot be read"):
        read_classes(str(tmp_path / "classes.json"), None)
