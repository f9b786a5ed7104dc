"""Indexing on several ranks, and what spares reading a shard again."""

import gzip
import json
import re
import shutil
import threading
from collections import Counter

import fsspec
import numpy as np
import pytest

from dali_pipe import Dataset, InputError, Selection, SourceOptions, StorageError, select
from dali_pipe.base.errors import NoRoom
from dali_pipe.index import indexing
from dali_pipe.index.reader import Reader
from tests.samples import encode, picture, write_shard, write_tar
from tests.teams import on_ranks
from trainer.models.open_clip.files import clip_tokenizer


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(6):
        write_shard(tmp_path / f"data/{number}.tar", [bytes([number, at]) for at in range(5)], 5 * number)
    return tmp_path / "data"


@pytest.fixture
def scans(monkeypatch):
    """Each file that is read, with the thread that reads it."""
    seen, scan_samples = [], indexing.scan_samples
    monkeypatch.setattr(
        indexing, "scan_samples", lambda scan: seen.append((scan.path, threading.get_ident())) or scan_samples(scan)
    )
    return seen


def contents(dataset):
    return [(entry.texts().key, bytes(data)) for _, entry, data in Reader(dataset).read_range(0, len(dataset))]


def job(source, tokenizer, *caches, **selection):
    def work(team):
        dataset = Dataset(source, tokenizer, index_dir=caches[team.rank], team=team)
        dataset = select(dataset, Selection(**selection), tokenizer, team)
        return dataset.fingerprint, contents(dataset)

    return on_ranks(len(caches), work)


@pytest.mark.parametrize("nodes", ["aaa", "abc", "aab"])
def test_all_ranks_index_and_each_shard_is_read_once(shards, tmp_path, tokenizer, scans, nodes):
    results = job(shards, tokenizer, *(tmp_path / node for node in nodes), val_split=0.3)
    assert len({path for path, _ in scans}) == 6 and [*Counter(rank for _, rank in scans).values()] == [2, 2, 2]
    assert results == 3 * job(shards, tokenizer, tmp_path / "alone", val_split=0.3)
    scans.clear()
    assert job(shards, tokenizer, tmp_path / "new", tmp_path / nodes[-1], val_split=0.3) == results[:2] and not scans
    assert not [*tmp_path.rglob("*.tmp")]


def test_a_stopped_job_carries_on_with_what_any_node_has(shards, tmp_path, tokenizer, scans, monkeypatch):
    build = indexing.Indexer.build

    def fail_late(indexer, part, *rest):
        if part.path[-5] in "45":
            raise StorageError("gone")
        return build(indexer, part, *rest)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(indexing.Indexer, "build", fail_late)
        job(shards, tokenizer, tmp_path / "a", tmp_path / "b")
    assert len(scans) == 4
    assert [len(samples) for _, samples in job(shards, tokenizer, tmp_path / "b", tmp_path / "a")] == [30, 30]
    assert len(scans) == 6


def test_all_ranks_hear_of_all_broken_shards(shards, tmp_path, tokenizer):
    for name in ("1.tar", "2.tar"):
        (shards / name).write_bytes((shards / name).read_bytes()[:2000])

    def work(team):
        with pytest.raises(InputError, match=r"(?s)2 files cannot be used.*1\.tar.*2\.tar"):
            Dataset(shards, tokenizer, index_dir=tmp_path / str(team.rank), team=team)

    on_ranks(2, work)


def test_copies_on_nodes_are_compared(shards, tmp_path, tokenizer):
    copies = [shutil.copytree(shards, tmp_path / f"copy-{rank}") for rank in range(3)]

    def work(team):
        return Dataset(copies[team.rank], tokenizer, index_dir=tmp_path / str(team.rank), team=team).fingerprint

    assert len({*on_ranks(3, work)}) == 1
    write_shard(copies[1] / "3.tar", [b"other"])
    with pytest.raises(InputError, match="on rank 1: .*other content there"):
        on_ranks(3, work)


def test_another_tokenizer_reads_no_file_and_gets_the_same_index(tmp_path, tokenizer, scans):
    for name in "abz":
        (tmp_path / f"{name}.jpg").write_bytes(encode(picture(0)))
    rows = [
        {
            "image": "a.jpg",
            "query": ["é " * 9, "b"],
            "relevance": 2,
            "negative_images": ["z.jpg"],
            "negative_captions": "no",
        },
        {"image": "b.jpg", "query": "x", "relevance": "?", "document_title": "a title"},
        {"query": "lost"},
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    members = {
        "c/0.jpg": "x",
        "c/0.json": '{"a": "one", "b": "two", "pair_id": 4}',
        "c/0.cls": "cat",
        "c/1.txt": "lone",
    }
    write_tar(tmp_path / "0.tar", members | {"c/2.jpg": "y", "c/2.json": "{", "c/3.jpg": "z"})
    (tmp_path / "1.tar").write_bytes(gzip.compress((tmp_path / "0.tar").read_bytes()))
    for source, columns in (("log.jsonl", None), ("*.tar", "a:0.2,b:0.8")):
        options = SourceOptions(caption_column=columns)
        Dataset(tmp_path / source, clip_tokenizer(6), options, tmp_path / "cache")
        scans.clear()
        ours = Dataset(tmp_path / source, tokenizer, options, tmp_path / "cache")
        assert not scans
        fresh = Dataset(tmp_path / source, tokenizer, options, tmp_path / "fresh")
        assert ours.parts == fresh.parts and ours.labels() == fresh.labels()
        assert [data for *_, data in Reader(ours).read_range(0, len(ours))] == [
            data for *_, data in Reader(fresh).read_range(0, len(ours))
        ]


def test_an_index_that_cannot_fit_is_refused_after_one_file(shards, tmp_path, tokenizer, scans, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 5000))
    with pytest.raises(NoRoom, match=r"the index of 6 files needs about [\d.]+ kB, and only 5.0 kB are free"):
        Dataset(shards, tokenizer, index_dir=tmp_path / "cache")
    assert len(scans) == 1


def test_a_long_index_says_what_it_needs(shards, tmp_path, daliclip, monkeypatch):
    monkeypatch.setattr("dali_pipe.index.division.LONG_SECONDS", 0)
    said = daliclip("index", shards, "--index-dir", tmp_path / "cache").err
    assert "indexing 6 files (122.9 kB) on 1 rank(s) takes about" in said and f"kB in {tmp_path}/cache" in said


def test_a_bucket_gives_each_byte_once_and_later_only_a_listing(tmp_path, tokenizer, bucket, proxy):
    shard = write_shard(tmp_path / "0.tar", [np.random.default_rng(0).bytes(50_000)] * 2).read_bytes()
    for number in range(60):
        fsspec.filesystem("s3").pipe(f"{bucket}/set/{number:02d}.tar", shard)
    proxy.bytes_sent = 0
    job(f"{bucket}/set", tokenizer, tmp_path / "a", tmp_path / "b", max_samples=1)
    assert 1 < proxy.bytes_sent / (60 * len(shard)) < 1.15
    for source in ("set", "set/*.tar", "set/{00..59}.tar"):
        proxy.requests.clear()
        assert len(Dataset(f"{bucket}/{source}", clip_tokenizer(9), index_dir=tmp_path / "b")) == 120
        assert len(proxy.requests) < 25 and not [line for line in proxy.requests if re.search(r"/\d\d\.tar$", line)]


def test_a_tiny_file_is_no_measure_of_the_room(tmp_path, tokenizer, monkeypatch):
    write_shard(tmp_path / "large.tar", [bytes(100_000)] * 9)
    write_shard(tmp_path / "tiny.tar", [b"x"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 20_000))
    assert len(job(tmp_path / "*.tar", tokenizer, tmp_path / "a", tmp_path / "a")[0][1]) == 10


def test_a_selection_needs_no_right_to_write_to_the_bucket(shards, tokenizer, bucket, proxy):
    Dataset(shards, tokenizer, index_dir=bucket)
    proxy.refuses = lambda request, headers: (403, "AccessDenied") if request.startswith("PUT") else None
    assert len(job(shards, tokenizer, bucket, max_samples=3)[0][1]) == 3
