"""Scoring suites, runs and several models."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from sklearn import metrics as sklearn

import trainer
from dali_pipe.loading.loader import Loader
from tests.published import write_published
from tests.samples import COLOURS, checkpoint_folders, encode, metrics, picture, write_rows
from tests.trainer.labelled import write_class_folders
from trainer.evaluation.classification import ranking_metrics
from trainer.evaluation.standard_errors import with_error

NAMES, TEMPLATES = [*COLOURS, "sea_green", "red"], ["something {c}", "{c} picture"]
LABELS = [number % 4 if number % 7 else 4 + number % 2 for number in range(100, 130)]
TAGS = [[number % 4, 4][: number % 3] for number in range(200, 230)]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    write_published(folder / "colours", NAMES, LABELS, TEMPLATES, first=100)
    write_published(folder / "tags", NAMES[:5], TAGS, TEMPLATES[:1], first=200)
    write_published(folder / "pairs", (), [f"{name} picture\nsomething {name}" for name in COLOURS], first=300)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model, pairs):
    run = tmp_path_factory.mktemp("trained")
    settings = {"steps": 45, "keep_every": 15, "batch_size": 16, "lr": 3e-3, "tensorboard": False, "device": "cpu"}
    trainer.train(trainer.TrainConfig(model=tiny_model, train_data=pairs, output=run, **settings))
    return run


@pytest.fixture
def passes(monkeypatch):
    """The size of each set that was decoded."""
    sizes, iterate = [], Loader.__iter__
    monkeypatch.setattr(Loader, "__iter__", lambda self: sizes.append(len(self.plan.dataset)) or iterate(self))
    return sizes


def similarities(model, first, count, names, templates):
    images = model.encode_image([picture(number) for number in range(first, first + count)]).double()
    prompts = [model.encode_text([text.format(c=name) for text in templates]).double().mean(0) for name in names]
    return np.stack([(images @ F.normalize(prompt, dim=0)).numpy() for prompt in prompts], 1)


def test_a_published_suite_equals_scikit_learns_scores_on_any_ranks(daliclip, trained, suite):
    model, command = trainer.load(trained, device="cpu"), ["eval", "--model", trained, "--suite", suite, "--json"]
    guesses = similarities(model, 100, 30, NAMES, TEMPLATES).argmax(1)
    targets = np.array([np.isin(range(5), tags) for tags in TAGS])
    precision = sklearn.average_precision_score(targets, similarities(model, 200, 30, NAMES[:5], TEMPLATES[:1]))
    scores = daliclip(*command).json()
    assert scores["colours"]["top1"] == pytest.approx(top1 := sklearn.accuracy_score(LABELS, guesses))
    assert scores["colours"]["top1_se"] == pytest.approx((top1 * (1 - top1) / 30) ** 0.5)
    assert scores["colours"]["mean_per_class"] == pytest.approx(sklearn.balanced_accuracy_score(LABELS, guesses))
    assert (scores["tags"]["map"], scores["tags"]["samples"]) == (pytest.approx(precision), 30)
    recall = (scores["pairs"]["image_to_text_r1"] + scores["pairs"]["text_to_image_r1"]) / 2
    assert scores["mean"] == pytest.approx((top1 + precision + recall) / 3)
    assert daliclip(*command[:3], "--data", suite / "tags", "--per-class", "--json").json()["map"] == pytest.approx(
        precision
    )
    on_two = [sys.executable, "-m", "launch", *map(str, command), "--nproc", "2", "--device", "cpu"]
    again = json.loads(subprocess.run(on_two, capture_output=True, check=True, timeout=200).stdout)
    assert all(again[name] == pytest.approx(scores[name], abs=1e-5) for name in scores)


def test_standard_errors_match_the_spread_over_new_samples():
    chance = np.random.default_rng(0)

    def draw():
        truth = chance.random((3, 200)) < 0.2
        hits = np.repeat(chance.random(200), 5) + chance.normal(0, 0.1, 1000) > 0.5  # five captions for each image
        precision = ranking_metrics(zip(truth + chance.normal(size=truth.shape), truth, strict=True), 200)
        return precision | with_error("recall", hits, np.arange(1000) // 5)

    draws = [draw() for _ in range(400)]
    for name in ("map", "mauc", "recall"):
        spread, estimate = np.std([of[name] for of in draws]), np.mean([of[f"{name}_se"] for of in draws])
        assert estimate == pytest.approx(spread, rel=0.2)


def test_each_set_of_a_file_has_its_own_columns_classes_prompts_and_weight(daliclip, trained, tmp_path):
    rows = [{"image": encode(picture(400 + n)), "kind": n % 4 + 1, "en": f"picture {n}", "n": n} for n in range(12)]
    table, names = write_rows(tmp_path / "sets", rows), tmp_path / "sets/names.txt"
    names.write_text("\n".join(COLOURS))
    (tmp_path / "sets/suite.yaml").write_text(
        "- {name: kinds, source: rows.csv, label_column: kind, classes: names.txt,\n"
        "   templates: ['{} picture'], weight: 3}\n"
        "- {name: found, source: rows.csv, caption_column: en, where: n < 5}\n"
    )
    scores = daliclip("eval", "--model", trained, "--suite", tmp_path / "sets/suite.yaml", "--json").json()
    kinds = trainer.evaluate(trained, table, label_column="kind", classes=names, template="{} picture")
    assert scores["kinds"]["top1"] == kinds["top1"] > 0.5
    assert scores["found"] == trainer.evaluate(trained, table, caption_column="en", where="n < 5")
    recall = (scores["found"]["image_to_text_r1"] + scores["found"]["text_to_image_r1"]) / 2
    assert scores["found"]["samples"] == 5 and scores["mean"] == pytest.approx((3 * kinds["top1"] + recall) / 4)
    over_it = "eval", "--model", trained, "--data", f"{{source: {table}, classes: {names}}}", "--predictions", names
    assert "is an input" in daliclip(*over_it, expect=2).err


def test_class_sets_are_not_pooled_and_numbers_are_no_prompts(daliclip, train, trained, suite, tmp_path):
    animals, numbers = (write_class_folders(tmp_path / n, 4, n.split("-"), 500) for n in ("cat-dog", "0-1"))
    for sets in ((animals, write_class_folders(tmp_path / "c", 4)), (suite / "colours/test", suite / "tags/test")):
        assert "NAME=SRC" in daliclip("eval", "--model", trained, "--data", *sets, expect=2).err
    assert "--classes" in daliclip("eval", "--model", trained, "--data", numbers, expect=2).err
    assert (
        "--classes" in train(data=numbers, expect=2).err and "--classes" in train("--val-data", numbers, expect=2).err
    )
    (tmp_path / "names.txt").write_text("red\ngreen")
    train("--classes", tmp_path / "names.txt", data=numbers, steps=1)
    assert trainer.evaluate(tmp_path / "run", numbers)["samples"] == 4  # with the run's classes


def test_several_models_share_one_decoding(daliclip, trained, suite, passes, tmp_path, monkeypatch):
    models = [trained / "checkpoints/step-000000015", trained]
    together = trainer.evaluate(models, suite)
    assert sorted(passes) == [4, 30, 30] and [result["step"] for result in together] == [15, 45]
    monkeypatch.setattr("trainer.jobs.comparing.free_bytes", lambda device: 0)
    assert trainer.evaluate(models, suite) == together and len(passes) == 9
    assert together[0]["pairs"]["loss"] != together[1]["pairs"]["loss"]

    command = "eval", "--model", *models, "--data", f"a={suite}/colours", f"b={suite}/tags"
    table = daliclip(*command, "--plot", tmp_path / "scores.png").out
    assert f"{together[1]['tags']['map']:.4f} +- " in table and Image.open(tmp_path / "scores.png").width > 400
    rows = {
        (row["step"], row["set"], row["score"]): row
        for row in csv.DictReader(daliclip(*command, "--csv").out.splitlines())
    }
    assert float(rows["15", "a", "top1"]["standard_error"]) == together[0]["colours"]["top1_se"]


def follow(daliclip, run, *flags):
    said = daliclip("eval", "--model", run, "--all-checkpoints", "--json", *flags).out
    return [json.loads(line) for line in said.splitlines()]


def test_checkpoints_are_scored_once_and_their_scores_outlive_them(daliclip, trained, suite, passes, tmp_path):
    run, data = shutil.copytree(trained, tmp_path / "run"), ["--data", suite / "colours"]
    (run / "checkpoints/step-000000045").rename(tmp_path / "later")
    first = follow(daliclip, run, *data)
    (tmp_path / "later").rename(run / "checkpoints/step-000000045")
    shutil.rmtree(run / "checkpoints/step-000000015")
    lines = follow(daliclip, run, *data)
    assert lines[:2] == first and [line["step"] for line in lines] == [15, 30, 45] and len(passes) == 2
    assert follow(daliclip, run, *data, "--plot", tmp_path / "curve.png") == lines and len(passes) == 2
    assert lines[2] == {"model": str(run), "step": 45} | trainer.evaluate(run, suite / "colours")
    assert [line["step"] for line in follow(daliclip, run, *data, "--template", "no {}")] == [30, 45]


@pytest.mark.drill
def test_a_run_in_a_bucket_is_followed_from_another_machine(
    daliclip, train, bucket, suite, passes, tmp_path, monkeypatch
):
    train("--output", f"{bucket}/run", "--keep-every", 3)
    results = []
    for machine in "ab":
        monkeypatch.setenv("DALICLIP_INDEX_DIR", str(tmp_path / machine))
        results.append(follow(daliclip, f"{bucket}/run", "--suite", suite))
    assert results[0] == results[1] and len(results[0]) == 2 and len(passes) == 1 + 3


def test_the_mean_of_a_suite_chooses_the_best_across_a_resume(train, daliclip, suite, tmp_path):
    options = "--val-data", suite, "--best-metric", "mean", "--val-every", 2, "--keep-last", 1, "--lr", 3e-3
    train(*options, "--schedule", "constant", steps=4)
    daliclip("train", tmp_path / "run", "--steps", 8)
    means = {
        line["step"]: line["mean"] for line in metrics(tmp_path / "run", "validation.jsonl") if line["set"] == "mean"
    }
    best = daliclip("status", tmp_path / "run", "--json").json()
    assert list(means) == [0, 2, 4, 6, 8] and best["best_step"] == max(means, key=means.get) > 0
    assert trainer.evaluate(tmp_path / "run/best", suite)["mean"] == pytest.approx(best["best_score"])
    assert len(checkpoint_folders(tmp_path / "run")) <= 3


def test_training_sets_have_their_own_columns_filters_and_weights(daliclip, tiny_model, tmp_path):
    for name, first in (("alt", 0), ("long", 20)):
        rows = [
            {"image": encode(picture(n)), name: f"{name} {n}", "title": "no", "n": n} for n in range(first, first + 20)
        ]
        write_rows(tmp_path, rows, f"{name}.csv")
    (tmp_path / "run.yaml").write_text(
        f"model: {tiny_model}\noutput: {tmp_path}/run\nsteps: 2\nbatch_size: 8\ndevice: cpu\ntrain_data:\n"
        f"  - {{source: {tmp_path}/alt.csv, caption_column: alt, weight: 3, where: n < 2}}\n"
        f"  - source: {tmp_path}/long.csv\n    caption_column: long\n    weight: 1\n"
    )
    assert "training on 22 of them" in daliclip("train", tmp_path / "run.yaml").err
    drawn = []

    class Watch(trainer.Callback):
        def on_step(self, run):
            drawn.extend(run.batches[0].samples.tolist())

    sets = [json.loads(text) for text in trainer.store.checkpoint.find_checkpoint(tmp_path / "run").state["sources"]]
    settings = {"model": tiny_model, "steps": 4, "batch_size": 8, "device": "cpu", "tensorboard": False}
    trainer.train(trainer.TrainConfig(train_data=sets, output=tmp_path / "again", **settings), [Watch()])
    assert sum(number < 2 for number in drawn) == 24
    daliclip("train", tmp_path / "run", "--steps", 3, "--new-schedule")
    (tmp_path / "run.yaml").write_text((tmp_path / "run.yaml").read_text().replace("weight: 3", "weight: 2"))
    assert "train_data" in daliclip("train", tmp_path / "run.yaml", "--steps", 4, "--new-schedule", expect=2).err


def test_status_shows_the_settings_that_differ(train, daliclip, tmp_path):
    for rate in (0.01, 0.002):
        train("--lr", rate, run=f"sweep/{rate}", steps=1)
    runs = daliclip("status", tmp_path / "sweep", "--json").json()
    assert [run["settings"] for run in runs] == [{"lr": 0.002}, {"lr": 0.01}]
    assert "--lr" in daliclip("status", tmp_path / "sweep").out


def test_folds_of_one_table_are_checked_for_overlap_and_all_models_get_the_runs_prompts(train, trained, tmp_path):
    rows = [
        {"image": encode(picture(n % 9)), "caption": f"{n}", "label": "ab"[n % 2], "fold": n // 6} for n in range(12)
    ]
    table = write_rows(tmp_path, rows)
    first, second = (json.dumps({"source": str(table), "where": f"fold = {fold}"}) for fold in (0, 1))
    train("--val-data", second, "--template", "{} picture", "--batch-size", 4, data=first, steps=1)
    assert metrics(tmp_path / "run", "validation.jsonl")[-1]["overlap"] == 3
    ours, other = trainer.evaluate([tmp_path / "run", trained], second, keep_overlap=True)
    assert trainer.evaluate(tmp_path / "run", second)["overlap"] == 3 and ours["samples"] == 6
    assert other == {"model": str(trained), "step": 45} | trainer.evaluate(
        trained, second, template="{} picture", keep_overlap=True
    )
