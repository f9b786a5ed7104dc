"""Which checkpoints survive a start with other settings. Scores are scripted, so that the best step is known."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import checkpoint_folders, encode, metrics, picture, write_jsonl
from tests.trainer.hooked import hooks, run_in, stop_after
from trainer.evaluation.report import Report
from trainer.tasks.contrastive import Contrastive

#      step: 0  1  2  3  4  5  6
LOSS = {
    "a": [9, 1, 2, 5, 6, 3, 7],
    "b": [10, 9, 9, 9, 8, 6, 7],
}
TOP1 = [0, 1, 9, 2, 4, 5, 3]


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """`a` and `b` differ only in their pixels, and `a-moved` is a copy of `a`."""
    folder = tmp_path_factory.mktemp("sets")
    for name in ("a", "b"):
        write_jsonl(folder / name, 2)
    (folder / "b/images/1.jpg").write_bytes(encode(picture(7)))
    shutil.copytree(folder / "a", folder / "a-moved")
    return {path.name: str(path / "pairs.jsonl") for path in folder.iterdir()}


@pytest.fixture
def start(tmp_path, sets, monkeypatch):
    """Runs until a step, and returns the steps on disk and the one that `best` points at."""

    def run(until, data="", lead=None, **settings):
        runs = []

        def evaluate(self, evaluation):
            name, step = Path(evaluation.dataset.sources[0]).parent.name[0], runs[0].step
            return Report({"loss": LOSS[name][step], "top1": TOP1[step] / (1 + len(evaluation.templates))}, None, lead)

        monkeypatch.setattr(Contrastive, "evaluate", evaluate)
        validation = {"val_data": tuple(sets[name] for name in data.split()), "val_every": 1} if data else {}
        usual = {"steps": 6, "keep_last": 1, "checkpoint_every": 1}
        outcome = run_in(tmp_path, hooks(on_start=runs.append), stop_after(until), **usual | validation | settings)
        assert outcome.status == (0 if until == 6 else 75), outcome.message
        folder = runs[0].folder
        best = int((folder / "best").readlink().name[5:]) if (folder / "best").is_symlink() else None
        return set(checkpoint_folders(folder)), best

    return run


@pytest.fixture(params=["with a record", "as the first release left it"])
def between(request, tmp_path):
    return lambda: "release" in request.param and (tmp_path / "run/kept_checkpoints.json").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("first", "second", "kept", "best"),
    [
        ({"keep_every": 2}, {}, {2, 6}, None),
        ({"data": "a"}, {}, {1, 6}, 1),
        ({"data": "a", "keep_best": 2}, {"data": "a"}, {1, 2, 6}, 1),
        ({"data": "a"}, {"data": "b"}, {1, 5, 6}, 5),
        ({"data": "a"}, {"data": "a b"}, {1, 6}, 1),
        ({"data": "a"}, {"data": "a", "best_metric": "top1"}, {1, 5, 6}, 5),
        ({"data": "a", "best_metric": "top1"}, {"data": "a", "best_metric": "top1", "template": "{}"}, {2, 5, 6}, 5),
    ],
)
def test_other_settings_delete_nothing_that_was_kept(start, between, first, second, kept, best):
    start(3, **first)
    between()
    assert start(6, **second) == (kept, best)


def test_what_was_kept_outlasts_any_number_of_starts(start, capsys):
    start(3, "a", keep_every=2)
    assert start(5, "b") == ({1, 2, 5}, 5)
    assert "val is other data" in capsys.readouterr().err
    assert start(6) == ({1, 2, 5, 6}, 5)
    assert "step(s) 1, 2 stay" in capsys.readouterr().err
    assert start(6, "a") == ({1, 2, 5, 6}, 1)


def test_a_moved_set_or_an_idle_template_leaves_the_ranking_as_it_is(start, capsys):
    start(3, "a")
    assert start(6, "a-moved", template="{}") == ({1, 6}, 1)
    assert "warning" not in capsys.readouterr().err


def test_a_longer_keep_last_is_cut_only_on_request(start):
    start(4, keep_last=4)
    assert start(6, keep_last=3)[0] == {1, 2, 3, 4, 5, 6}


def test_a_set_keeps_its_name_when_another_joins_it(start, between, tmp_path):
    start(2, "a")
    between()
    assert start(6, "b a", best_metric="val/loss") == ({1, 6}, 1)
    lines = metrics(tmp_path / "run", "validation.jsonl")
    assert [line["loss"] for line in lines if line["set"] == "val"] == LOSS["a"]
    assert [line["loss"] for line in lines if line["set"] == "val1"] == LOSS["b"][2:]


def test_a_finished_run_scores_other_data_under_the_same_name(start, tmp_path):
    start(6, "a")
    assert start(6, "b") == ({1, 6}, 6)
    assert len(metrics(tmp_path / "run", "validation.jsonl")) == 8


def test_the_reports_lead_chooses_unless_a_metric_is_given(start, tmp_path):
    assert start(6, "a", lead="top1") == ({2, 6}, 2)
    assert start(6, "a", lead="top1", best_metric="loss", output=str(tmp_path / "other")) == ({1, 6}, 1)


def test_best_follows_checkpoints_that_go_away(start, tmp_path):
    assert start(5, "b", keep_last=2) == ({4, 5}, 5)
    (checkpoint_folders(tmp_path / "run")[5] / "model.safetensors").write_bytes(b"")
    assert start(6, keep_last=2) == ({5, 6, 4}, 4)  # step 5 was run again, and not scored
    shutil.rmtree(checkpoint_folders(tmp_path / "run")[4])
    assert start(6) == ({6}, None)


def test_the_best_that_can_still_be_kept_is_saved(start, tmp_path):
    start(3, "a", keep_best=0)
    assert start(6, "a", checkpoint_every=None) == ({5, 6}, 5)
    fork = {"resume_from": str(tmp_path / "run/best"), "output": str(tmp_path / "fork")}
    assert start(6, "a", **fork) == ({5, 6}, 5)


def test_a_damaged_record_or_a_folder_named_best_is_reported(start, tmp_path, capsys):
    start(3, "a", lead="top1")
    (tmp_path / "run/kept_checkpoints.json").write_text("[")
    (tmp_path / "run/best").rename(tmp_path / "link")
    shutil.copytree(checkpoint_folders(tmp_path / "run")[2], tmp_path / "run/best")
    start(4, "a", lead="top1")
    err = capsys.readouterr().err
    assert "cannot be read" in err and err.count("could not be made a link") == 1
    assert 2 in checkpoint_folders(tmp_path / "run")


@given(
    st.lists(st.tuples(st.sampled_from(["", "", "val=", "x="]), st.sampled_from("abc")), min_size=1, max_size=4),
    st.dictionaries(st.sampled_from(["val", "val1", "val2", "val3", "x"]), st.sampled_from("abc")),
)
def test_names_are_distinct_and_the_users_own_come_first(entries, earlier):
    from trainer.settings.validation_names import lasting_names

    entries = [
        (name * (name not in [other for other, _ in entries[:at]]), key) for at, (name, key) in enumerate(entries)
    ]
    names = lasting_names([f"{name}/{key}" for name, key in entries], [key for _, key in entries], earlier)
    assert len(set(names)) == len(entries)
    assert all(own in ("", f"{name}=") for (own, _), name in zip(entries, names, strict=True))
