"""Comparing runs, extending one, and counting in epochs."""

import pytest
from PIL import Image

from tests.samples import checkpoint_folders, metrics


def test_several_runs_show_their_best_scores_and_curves(train, daliclip, pairs, tmp_path):
    for name, rate in (("a", 3e-3), ("$b_{", 1e-5)):
        train("--val-data", pairs, "--val-every", 2, "--lr", rate, run=f"runs/{name}")
    runs = daliclip("status", tmp_path / "runs", "--json", "--plot", tmp_path / "curves.png").json()
    assert len(runs) == 2 and Image.open(tmp_path / "curves.png").height > 500
    for run in runs:
        best = min(metrics(tmp_path / run["run"], "validation.jsonl")[1:], key=lambda line: line["loss"])
        assert (run["best_score"], run["best_step"]) == (best["loss"], best["step"])
        assert run["best_checkpoint"] == str((tmp_path / run["run"] / "best").resolve())
    assert f"{runs[0]['best_score']:.4f}" in daliclip("status", runs[0]["run"], runs[1]["run"]).out
    error = daliclip("status", tmp_path / "runs", "--plot", tmp_path / "x.png", "--metric", "none", expect=2).err
    assert "no run has that score" in error


def test_a_run_is_extended_by_its_folder_and_a_length(train, daliclip, tmp_path):
    train("--lr", 0.002, "--flip", 0.5, steps=4)
    daliclip("train", tmp_path / "run", "--steps", 14)
    daliclip("train", "--output", tmp_path / "run", "--epochs", 4)
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == list(range(1, 26))
    assert max(line["lr"] for line in lines[4:14]) == pytest.approx(0.002, rel=0.05)
    assert [line["epoch"] for line in lines] == pytest.approx([8 * step / 50 for step in range(1, 26)])
    seconds = [line["seconds_trained"] for line in lines]
    assert seconds == sorted(set(seconds))


def test_validating_and_keeping_by_epochs(train, pairs, tmp_path):
    train(
        "--batch-size",
        10,
        "--val-data",
        pairs,
        "--val-epochs",
        1,
        "--keep-epochs",
        2,
        "--keep-last",
        1,
        "--keep-best",
        0,
        steps=22,
    )
    assert [line["step"] for line in metrics(tmp_path / "run", "validation.jsonl")] == [0, 5, 10, 15, 20, 22]
    assert sorted(checkpoint_folders(tmp_path / "run")) == [10, 20, 22]
