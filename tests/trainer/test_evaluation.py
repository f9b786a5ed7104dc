import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import trainer
import trainer.store.checkpoint
from tests.samples import COLOURS, captions, metrics, write_jsonl
from tests.trainer.labelled import write_class_folders, write_rows
from tests.trainer.reference import plain_loss
from trainer.evaluation import ranking
from trainer.evaluation.label_captions import possible_templates
from trainer.evaluation.standard_errors import without_errors
from trainer.runtime.ranks import Ranks

TEMPLATES = ["something {}", "{} picture"]


def recalls(name, scores, positive, suffix=""):
    ordered = np.take_along_axis(positive, np.argsort(-scores, axis=1, kind="stable"), axis=1)
    return {f"{name}_r{k}{suffix}": ordered[:, :k].any(1).mean() for k in (1, 5, 10)}


def test_metrics_and_embeddings_equal_a_full_matrix_on_1_and_3_ranks(train, daliclip, tmp_path):
    train("--lr", 3e-3, steps=15)
    data = write_jsonl(tmp_path / "held-out", 32)
    (data.parent / "images/31.jpg").write_bytes(b"")
    model, count = trainer.load(tmp_path / "run", device="cpu"), 31
    images = model.encode_image([data.parent / f"images/{n}.jpg" for n in range(count)]).double()
    all_captions = [text for n in range(count) for text in captions(n)]
    vectors = {text: model.encode_text(text)[0].double() for text in all_captions}
    texts = torch.stack([vectors[text] for text in all_captions])
    scores = np.array([[float(image @ text) for text in texts] for image in images])
    positive = np.arange(count)[:, None] == np.arange(2 * count) // 2
    classes = torch.stack(
        [model.encode_text([template.format(name) for template in TEMPLATES]).mean(0) for name in COLOURS]
    )
    right = ((images @ torch.nn.functional.normalize(classes).double().T).argmax(1) == torch.arange(count) % 4).double()
    scale = trainer.store.checkpoint.find_checkpoint(tmp_path / "run").weights()["logit_scale"].exp()
    expected = recalls("image_to_text", scores, positive) | recalls("text_to_image", scores.T, positive.T)
    same = np.array([[text in captions(n) for text in all_captions] for n in range(count)])
    expected |= recalls("image_to_text", scores, same, "_lenient")
    expected |= recalls("text_to_image", scores.T, same.T, "_lenient")
    assert expected["text_to_image_r5_lenient"] > expected["text_to_image_r5"]
    expected |= {
        "top1": right.mean().item(),
        "top5": 1,
        "mean_per_class": np.mean([right[n::4].mean() for n in range(4)]),
    }
    expected |= {
        "loss": plain_loss("clip", images, texts[::2], scale, 0, None).item(),
        "samples": count,
        "bad_samples": 1,
    }

    common = ["--model", tmp_path / "run", "--data", data, "--batch-size", 4, "--device", "cpu"]
    scoring = ["eval", *common, "--keep-overlap", "--template", *TEMPLATES, "--json"]
    on_one_rank = daliclip(*scoring, "--picture", tmp_path / "matches.png").json()
    assert without_errors(on_one_rank) == pytest.approx(expected, abs=1e-5)
    assert Image.open(tmp_path / "matches.png").width > 500

    def on_three_ranks(*arguments):
        command = [sys.executable, "-m", "launch", *map(str, arguments), "--nproc", "3"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout

    assert json.loads(on_three_ranks(*scoring)) == pytest.approx(on_one_rank, abs=1e-5)
    on_three_ranks("embed", *common, "--output", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as written:
        assert written["key"].tolist() == [f"images/{n}.jpg" for n in range(count)]
        assert np.allclose(written["image"], images, atol=1e-5) and np.allclose(written["text"], texts[::2], atol=1e-5)


def test_rows_that_share_an_image_are_one_image(train, daliclip, tmp_path, pairs):
    train()
    rows = "".join(f"{pairs.parent}/images/{n}.jpg,{text}\n" for n in range(50) for text in captions(n))
    (tmp_path / "long.csv").write_text("image,caption\n" + rows)
    wide, long = (
        daliclip("eval", "--model", tmp_path / "run", "--data", data, "--json", "--keep-overlap").json()
        for data in (pairs, tmp_path / "long.csv")
    )
    assert long.pop("samples") == 100 and long == pytest.approx({name: wide[name] for name in long}, abs=1e-5)


def test_chunks_do_not_matter_and_a_collapsed_model_scores_chance(monkeypatch):
    monkeypatch.setattr(ranking, "_SCORES_AT_ONCE", 70)
    numbers = torch.arange(20)
    for value in (1.0, torch.nan):
        items = ranking.Items(torch.full((20, 4), value), numbers, numbers)
        assert ranking.rank_of_first_match(items, items, Ranks()).tolist() == list(range(20))


@given(st.integers(0, 10**6))
def test_links_rank_as_a_full_matrix_does(seed):
    chance = np.random.default_rng(seed)
    queries, candidates = (torch.from_numpy(chance.integers(-2, 3, (count, 3))).float() for count in (9, 14))
    keys, groups = chance.integers(0, 4, 9).tolist(), (chance.integers(0, 6, 14) << 40).tolist()
    pairs = {(key, int(group)) for key in range(4) for group in chance.choice(groups, 2)}
    positive = np.array([[(key, group) in pairs for group in groups] for key in keys])
    ordered = np.take_along_axis(positive, np.argsort(-(queries @ candidates.T).numpy(), kind="stable"), 1)
    items = [ranking.Items(vectors, *[torch.arange(len(vectors))] * 2) for vectors in (queries, candidates)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_SCORES_AT_ONCE", 60)
        places = ranking.rank_of_first_match(*items, Ranks(), links=ranking.Links(keys, groups, pairs))
    assert places.tolist() == ordered.argmax(1).tolist()


def test_templates_are_recovered_from_captions():
    words = {"tennis_court": "tennis court"}

    def shared(template, *labels):
        found = [possible_templates([template.replace("{}", name.replace("_", " "))], [name], words) for name in labels]
        return frozenset.intersection(*found)

    for template in ("a photo of a {}.", "{}", "{}, a {}"):
        assert shared(template, "photo", "tennis_court") == {template}
    assert shared("a photo of a {}.", "a", "b") == {"a photo of a {}."}
    assert possible_templates(["x tone", "y tone"], ["x", "y"], {}) == {"{} tone"}
    assert not possible_templates(["x tone", "y noise"], ["x", "y"], {}) and not shared("no name", "x")


def test_made_up_captions_lead_with_top1(tiny_model, pairs, tmp_path):
    reports = {}

    class Watch(trainer.Callback):
        def on_validation(self, run, name, report):
            reports[name] = report

    folders = write_class_folders(tmp_path / "folders", 16)
    sets = (f"folders={folders}", f"real={pairs}", f"one={write_class_folders(tmp_path / 'one', 3, ['red'])}")
    settings = {"batch_size": 16, "steps": 30, "lr": 3e-3, "device": "cpu", "tensorboard": False, "keep_overlap": True}
    config = trainer.TrainConfig(
        model=tiny_model, train_data=(str(folders),), val_data=sets, output=str(tmp_path / "run"), **settings
    )
    trainer.train(config, [Watch()])
    assert {name: report.lead for name, report in reports.items()} == {"folders": "top1", "real": None, "one": None}
    scores = reports["folders"].metrics
    assert next(iter(scores)) == "top1" and next(iter(reports["real"].metrics)) == "image_to_text_r1"
    assert scores["top1"] == scores["image_to_text_r1_lenient"] == scores["text_to_image_r1_lenient"] == 1
    assert scores["image_to_text_r1"] == 4 / 16
    said = (tmp_path / "run/train.log").read_text()
    assert said.count("only one class") == said.count("image_to_text_r5 is 1 for any model") == 1


def test_zero_shot_takes_any_label_and_leaves_out_the_unlabelled(daliclip, train, pairs, tmp_path):
    train(steps=1)
    names, model = list(COLOURS), trainer.load(tmp_path / "run", device="cpu")
    labels = [[names[n % 2], names[2 + n % 3 % 2]] if n % 5 else [] for n in range(20)]
    data = write_rows(tmp_path / "tags.jsonl", pairs, labels)
    images = model.encode_image([pairs.parent / f"images/{n}.jpg" for n in range(20)])
    guesses = (images @ model.encode_text([f"a photo of a {name}." for name in names]).T).argmax(1)
    hits = {n: names[guesses[n]] in own for n, own in enumerate(labels) if own}
    per_class = [np.mean([hit for n, hit in hits.items() if name in labels[n]]) for name in names]
    result = daliclip("eval", "--model", tmp_path / "run", "--data", data, "--json", "--caption-template", "{} thing")
    assert result.json()["top1"] == pytest.approx(np.mean(list(hits.values())))
    assert result.json()["mean_per_class"] == pytest.approx(np.mean(per_class))
    assert "leave out 4 of 20" in result.err and "labels in '{} thing'" in result.err


def test_validation_and_eval_agree(train, daliclip, tmp_path):
    data = write_jsonl(tmp_path / "held-out", 12)
    (data.parent / "images/5.jpg").unlink()
    options = ["--interpolation", "bilinear", "--ema-decay", 0.9, "--lr", 1e-2, "--loss", "multi-positive"]
    err = train(*options, "--val-data", data, "--keep-overlap", "--template", "{} picture").err
    assert err.count("left out 1 bad sample(s) of 12") == 1
    validated = metrics(tmp_path / "run", "validation.jsonl")[-1]
    scoring = ["eval", "--model", tmp_path / "run", "--data", data, "--json", "--keep-overlap"]
    scores = without_errors(daliclip(*scoring, "--template", "{} picture").json())
    assert scores == pytest.approx({name: validated[name] for name in scores}, abs=1e-6)
    latest = daliclip(*scoring, "--no-ema")
    assert abs(latest.json()["loss"] - scores["loss"]) > 1e-4
    assert "as in the run: --template ('{} picture',)" in latest.err
