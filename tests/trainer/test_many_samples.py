"""The passes that keep nothing in memory for each sample, against plain ways that do."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from benchmarks.harness.ranks import free_port
from dali_pipe import Dataset, ImageTransform, Selection, SideArray, SourceOptions, select
from dali_pipe.base.errors import NoRoom
from dali_pipe.base.hashing import uniform
from dali_pipe.index.index_file import name_to_id
from dali_pipe.storage.cache import Cache
from dali_pipe.storage.database import database
from dali_pipe.tools import duplicates
from dali_pipe.tools.judging import Checks, judged
from dali_pipe.tools.verdict_file import write_verdicts
from dali_pipe.tools.verdicts import KEPT, TOO_SMALL, Findings, Verdicts
from dali_pipe.tools.verify import picture_of
from tests.samples import encode, metrics, picture, same_weights, write_jsonl, write_shard, write_tar
from tests.teams import on_ranks
from trainer.data.filling import fill, media_keys, stretch_by_stretch
from trainer.features import embedding_search
from trainer.features.embedding_pass import EmbeddingPass


def test_families_are_the_components_of_names_contents_and_groups(tmp_path, tokenizer):
    names, contents, groups = np.random.default_rng(0).integers(1, [[900], [900], [3000]], (3, 400))
    groups *= groups < 300
    members = [("jpg", lambda at: str(contents[at])), ("json", lambda at: json.dumps({"g": int(groups[at]) or None}))]
    for first in (0, 200):
        listed = [(f"{names[at]}.{kind}", make(at)) for at in range(first, first + 200) for kind, make in members]
        write_tar(tmp_path / f"{first}.tar", listed)
    shares = (names[:, None] == names) | (contents[:, None] == contents) | ((groups[:, None] == groups) & (groups > 0))
    family = connected_components(coo_matrix(shares))[1]
    own = np.array(
        [-name_to_id(str(group)) if group else name_to_id(str(name)) for name, group in zip(names, groups, strict=True)]
    )
    expected = np.flatnonzero(uniform(105, [own[family == of].min() for of in family]) < 0.4)
    dataset = Dataset(tmp_path, tokenizer, SourceOptions(group_column="g"))
    held_out = select(dataset, Selection(val_split=0.4, held_out=True), tokenizer)
    assert held_out.in_whole().tolist() == expected.tolist() and np.bincount(family).max() > 8


def test_a_split_scores_at_most_so_many_and_no_sample_changes_sides(train, daliclip, tmp_path, tokenizer, monkeypatch):
    data = write_jsonl(tmp_path / "data", 100)
    train("--val-split", 0.5, "--keep-every", 3, data=data, run="earlier")
    trained = {*select(Dataset(data, tokenizer), Selection(val_split=0.5), tokenizer).in_whole()}
    monkeypatch.setattr("dali_pipe.selection.splitting.MOST_HELD_OUT", 10)
    monkeypatch.setenv("DALICLIP_INDEX_DIR", str(tmp_path / "cache"))
    said = train("--val-split", 0.5, "--resume-from", tmp_path / "earlier/checkpoints/step-000000003", data=data).err
    assert "holding out 10 samples" in said and f"other {90 - len(trained)} go unused" in said
    assert same_weights(tmp_path / "run", tmp_path / "earlier")
    scores = daliclip("eval", "--model", tmp_path / "run", "--data", data, "--val-split", 0.5, "--json").json()
    assert scores["loss"] == pytest.approx(metrics(tmp_path / "run", "validation.jsonl")[-1]["loss"])
    some = Selection(val_split=0.5, held_out=True, where="label = 'red'")
    assert trained.isdisjoint(select(Dataset(data, tokenizer), some, tokenizer).in_whole())


def test_tables_that_cannot_fit_are_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 10**10))
    with (
        pytest.raises(NoRoom, match="--keys needs about .* GB, and only 10.0 GB"),
        database(Cache(tmp_path), "--keys", 10**9, 99),
    ):
        pass


@settings(max_examples=30)
@example([0.25] * 30, 0.3)
@given(
    st.lists(st.sampled_from([-1, -0.0, 0, 0.25, 0.2500001, 0.5, None]), min_size=1, max_size=40), st.floats(0.01, 1)
)
def test_the_best_share_is_that_of_a_stable_sort(values, share):
    scores, kinds = np.array(values, np.float32), np.array([TOO_SMALL * (value is None) for value in values], np.uint8)
    left = np.flatnonzero(kinds == KEPT)
    expected = left[np.argsort(-scores[left], kind="stable")][: round(share * len(left))]
    with (
        database(Cache.at(None), "", 0, 0) as tables,
        tempfile.TemporaryFile() as file,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("dali_pipe.tools.verdicts._AT_ONCE", 7)
        (verdicts := Verdicts(len(values), tables, file)).add(Findings(0, kinds, scores, {}))
        verdicts.keep_best(share)
    assert np.flatnonzero(verdicts.kinds == KEPT).tolist() == sorted(expected)


@pytest.mark.parametrize(("ranks", "distinct"), [(1, 20), (3, 20), (2, 2)])
def test_verdicts_on_any_ranks_and_across_stretches(tmp_path, tokenizer, monkeypatch, ranks, distinct):
    monkeypatch.setattr("dali_pipe.tools.copies._LARGEST_GROUP", 6)
    monkeypatch.setattr("dali_pipe.tools.judging._AT_ONCE", 8)
    monkeypatch.setattr("dali_pipe.storage.database._ROWS_AT_ONCE", 5)
    images = [encode(picture(number % distinct, (64, 64))) if number % 7 else b"" for number in range(60)]
    for first in (0, 30):
        write_shard(tmp_path / f"{first}.tar", images[first : first + 30], first)
    transform = ImageTransform()

    def work(team):
        dataset = Dataset(tmp_path / "*.tar", tokenizer, index_dir=tmp_path / f"node{team.rank}", team=team)
        dataset = select(dataset, Selection(where="key <> '1'"), tokenizer, team)

        def make(samples):
            pictures = lambda span: (picture_of(samples, sample, transform)[0] for sample in span)  # noqa: E731
            return stretch_by_stretch(
                lambda span, _: [duplicates.thumbnail(of) if of else "no" for of in pictures(span)]
            )

        array = SideArray(dataset.cache.folder / "small", duplicates.ROW_BYTES, "u1")
        array = fill(array, dataset, media_keys(dataset, team), make, team, "")
        with judged(dataset, Checks(None, array, 0, True, None), transform, team) as verdicts:
            team.on_first(lambda: write_verdicts(str(tmp_path / "out.parquet"), verdicts, dataset, tokenizer))

    on_ranks(ranks, work)
    usable = [number for number in range(60) if number % 7 and number != 1]
    firsts = {number: next(other for other in usable if images[other] == images[number]) for number in usable}
    copies = {number: ("duplicate", str(first)) if first < number else (None, None) for number, first in firsts.items()}
    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert [(row["key"], row["reason"], row["duplicate_of"], row["bytes"]) for row in rows] == [
        (str(number), *copies.get(number, ("unusable: no", None)), len(images[number]))
        for number in range(60)
        if number != 1
    ]


@pytest.mark.parametrize("top", [1, 5, 40])
def test_search_is_a_full_sort_though_it_keeps_few_candidates(tmp_path, monkeypatch, top):
    for name in ("_SCORES_AT_ONCE", "_LEAST_CANDIDATES", "_MOST_CANDIDATES"):
        monkeypatch.setattr(embedding_search, name, 16)
    values = np.random.default_rng(0).integers(0, 30, 2000)
    keys, rows = np.char.add("k", values.astype(str)), np.stack([values // 2 / 16, values * 0], 1).astype(np.float32)
    keys[::37] = np.arange(len(keys[::37]))  # some that are like no other
    np.savez(tmp_path / "e.npz", key=keys, image=rows)
    order = np.argsort(-rows[:, 0], kind="stable")
    expected = list(dict.fromkeys(zip(keys[order].tolist(), rows[order, 0].tolist(), strict=True)))
    hits = embedding_search.Embeddings(str(tmp_path / "e.npz"), "image").nearest(np.float32([1, 0]), top)
    assert hits == expected[:top]


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_embed_writes_parts_and_carries_on(daliclip, tiny_weights, tmp_path, monkeypatch, request, where):
    shard = write_shard(
        tmp_path / "0.tar", [encode(picture(number)) if number != 300 else b"" for number in range(600)], 700
    )
    folder = f"{request.getfixturevalue('bucket')}/parts" if where == "bucket" else tmp_path / "parts.v2"
    embed, write = ["embed", "--model", tiny_weights, "--data", shard, "--output"], EmbeddingPass._write
    search = ["a picture", "--model", tiny_weights, "--json", "--sheet", tmp_path / "hits.png"]

    def stop_after_one(embedding, name, *rest):
        if not name.startswith("00000"):
            raise KeyboardInterrupt
        return write(embedding, name, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(EmbeddingPass, "_write", stop_after_one)
        daliclip(*embed, f"{folder}/", expect=130)
    assert "has not finished" in daliclip("search", folder, *search, expect=2).err
    assert "computing 344 of 600" in daliclip(*embed, f"{folder}/").err
    assert (
        "wrote 599 rows" in daliclip(*embed, tmp_path / "one.npz").out and not (tmp_path / "one.npz.partial").exists()
    )
    assert daliclip("search", folder, *search).json() == daliclip("search", tmp_path / "one.npz", *search).json()
    if where == "disk":
        parts, whole = [np.load(path) for path in sorted(folder.glob("*.npz"))], np.load(tmp_path / "one.npz")
        assert (
            whole["key"].tolist() == [str(number) for number in range(700, 1300) if number != 1000] and len(parts) == 3
        )
        assert all(np.array_equal(np.concatenate([part[name] for part in parts]), whole[name]) for name in whole)
        (own := folder / ".notes.tmp").touch()
        assert "computing" not in daliclip(*embed, f"{folder}/").err
        own.unlink()  # so it is still there
        monkeypatch.setattr(
            "torch.nn.functional.gelu", lambda values, **_: values.relu()
        )  # the same weights, other code
        assert "computing 600 of 600" in daliclip(*embed, f"{folder}/").err
        daliclip(*embed, f"{folder}/", "--max-samples", 5)
        assert len([*folder.iterdir()]) == 2 and "other files in it" in daliclip(*embed, tmp_path, expect=2).err


@pytest.mark.drill
def test_nodes_without_a_shared_disk_give_what_one_rank_gives(daliclip, tiny_weights, tmp_path):
    for first in range(0, 600, 150):
        write_shard(tmp_path / f"{first}.tar", [encode(picture(n % 500)) for n in range(first, first + 150)], first)
    common = ["--model", tiny_weights, "--device", "cpu", "--where", "key <> '3'"]
    jobs = {
        "kept.parquet": ["curate", tmp_path / "*.tar", *common, "--deduplicate", "--keep-share", 0.5],
        "all.npz": ["embed", "--data", tmp_path / "*.tar", *common],
    }
    for output, arguments in jobs.items():
        daliclip(*arguments, "--output", tmp_path / output)
        place, nodes = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}, []
        for rank in "01":
            (node := tmp_path / f"node{rank}").mkdir(exist_ok=True)
            command = [sys.executable, "-m", "launch", *map(str, arguments), "--output", output, "--index-dir", "cache"]
            nodes.append(
                subprocess.Popen(command, cwd=node, env=os.environ | place | {"RANK": rank, "LOCAL_RANK": "0"})
            )
        assert [node.wait(200) for node in nodes] == [0, 0] and os.listdir(tmp_path / "node1") == ["cache"]
    assert pq.read_table(tmp_path / "node0/kept.parquet") == pq.read_table(tmp_path / "kept.parquet")
    ours, alone = np.load(tmp_path / "node0/all.npz"), np.load(tmp_path / "all.npz")
    assert ours["key"].tolist() == alone["key"].tolist() and np.allclose(ours["image"], alone["image"], atol=1e-5)
