import json
import subprocess
import sys

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import trainer
import trainer.checkpoint
from tests.samples import COLOURS, captions, write_jsonl
from tests.trainer.reference import plain_loss
from trainer.evaluation import retrieval
from trainer.evaluation.zero_shot import class_prompts
from trainer.ranks import Ranks

TEMPLATES = ["something {}", "{} picture"]


def recalls(name, scores, positive):
    ordered = np.take_along_axis(positive, np.argsort(-scores, axis=1, kind="stable"), axis=1)
    return {f"{name}_r{k}": ordered[:, :k].any(1).mean() for k in (1, 5, 10)}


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
    scale = trainer.checkpoint.find_checkpoint(tmp_path / "run").weights()["logit_scale"].exp()
    expected = recalls("image_to_text", scores, positive) | recalls("text_to_image", scores.T, positive.T)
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
    scoring = ["eval", *common, "--template", *TEMPLATES, "--json"]
    assert daliclip(*scoring, "--picture", tmp_path / "matches.png").json() == pytest.approx(expected, abs=1e-5)
    assert Image.open(tmp_path / "matches.png").width > 500

    def on_three_ranks(*arguments):
        command = [sys.executable, "-m", "launch", *map(str, arguments), "--nproc", "3"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout

    assert json.loads(on_three_ranks(*scoring)) == pytest.approx(expected, abs=1e-5)
    on_three_ranks("embed", *common, "--output", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as written:
        assert written["key"].tolist() == [f"images/{n}.jpg" for n in range(count)]
        assert np.allclose(written["image"], images, atol=1e-5) and np.allclose(written["text"], texts[::2], atol=1e-5)


def test_rows_that_share_an_image_are_one_image(train, daliclip, tmp_path, pairs):
    train()
    rows = "".join(f"{pairs.parent}/images/{n}.jpg,{text}\n" for n in range(50) for text in captions(n))
    (tmp_path / "long.csv").write_text("image,caption\n" + rows)
    wide, long = (
        daliclip("eval", "--model", tmp_path / "run", "--data", data, "--json").json()
        for data in (pairs, tmp_path / "long.csv")
    )
    assert long.pop("samples") == 100 and long == pytest.approx({name: wide[name] for name in long}, abs=1e-5)


def test_chunks_do_not_matter_and_a_collapsed_model_scores_chance(monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 70)
    numbers = torch.arange(20)
    for value in (1.0, torch.nan):
        items = retrieval.Items(torch.full((20, 4), value), numbers, numbers)
        assert retrieval.rank_of_first_match(items, items, Ranks()).tolist() == list(range(20))


def test_imagenet_folders_get_their_names_and_prompts():
    tench, paper = class_prompts(["n01440764", "n15075141"], (), "image")
    assert tench == [template("tench") for template in open_clip.OPENAI_IMAGENET_TEMPLATES]
    assert "a photo of a toilet paper." in paper
