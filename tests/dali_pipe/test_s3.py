"""Against a real S3 server on loopback."""

import itertools
import threading

import fsspec
import pytest
import torch

from dali_pipe import Dataset, ImageTransform, InputError, Loader, StorageError
from dali_pipe.feed.feed import Feed
from dali_pipe.index.reader import Reader
from dali_pipe.storage import fs
from tests.dali_pipe.reading import read
from tests.samples import encode, picture, write_shard

pytestmark = pytest.mark.drill


def upload(bucket, files):
    fsspec.filesystem("s3").pipe({f"{bucket}/{name}": data for name, data in files.items()})


def pixels(source, tokenizer):
    loader = Loader(Dataset(source, tokenizer), 10, ImageTransform(16), device="cpu")
    return torch.cat([batch.media for batch in itertools.islice(loader, 4)])


def test_shards_and_tables_read_as_they_do_from_disk(bucket, tmp_path, pairs, tokenizer):
    for number in range(3):
        write_shard(tmp_path / f"{number}.tar", [encode(picture(10 * number + n)) for n in range(10)])
    s3 = fsspec.filesystem("s3")
    s3.put(f"{tmp_path}/", f"{bucket}/shards/", recursive=True)
    s3.put(f"{pairs.parent}/", f"{bucket}/loose/", recursive=True)
    local = pixels(tmp_path, tokenizer)
    for source in ("shards", "shards/*.tar", "shards/{0..2}.tar"):
        assert torch.equal(pixels(f"{bucket}/{source}", tokenizer), local)
    assert torch.equal(pixels(f"{bucket}/loose/pairs.jsonl", tokenizer), pixels(pairs, tokenizer))
    with pytest.raises(InputError, match="3.tar: no such file"):
        Dataset(f"{bucket}/shards/{{0..3}}.tar", tokenizer)


def test_a_read_is_retried_and_then_given_up(bucket, tmp_path, tokenizer, monkeypatch):
    s3, shard = fsspec.filesystem("s3"), str(write_shard(tmp_path / "0.tar", [encode(picture(0))]))
    s3.put(shard, f"{bucket}/0.tar")
    feed = Feed(Loader(Dataset(f"{bucket}/0.tar", tokenizer), 1).plan)
    expected = feed.batch(0).encoded
    s3.rm(f"{bucket}/0.tar")

    def pauses():
        s3.put(shard, f"{bucket}/0.tar")  # it comes back after the first failure
        yield 0

    monkeypatch.setattr(fs, "RETRY_PAUSES", pauses())
    assert feed.batch(0).encoded == expected
    s3.rm(f"{bucket}/0.tar")
    monkeypatch.setattr(fs, "RETRY_PAUSES", (0,))
    with pytest.raises(StorageError, match="0.tar"):
        feed.batch(0)


def test_loose_files_take_one_request_each_and_many_at_once(bucket, proxy, tokenizer):
    upload(bucket, {f"cat/{number:02d}.jpg": b"%d" % number for number in range(24)})
    reader = Reader(Dataset(bucket, tokenizer))
    proxy.requests.clear()
    assert [data for *_, data in reader.read_range(0, 24)] == [b"%d" % number for number in range(24)]
    assert [request.split()[0] for request in proxy.requests] == ["GET"] * 24
    together = threading.Barrier(24, timeout=10)
    proxy.before = together.wait  # no request is answered until all are under way
    assert len(set(reader._file_reads.pool.map(fs.read, [f"{bucket}/cat/{n:02d}.jpg" for n in range(24)]))) == 24


@pytest.mark.parametrize("source", ["*/*.tar", "loose"])
def test_every_request_may_fail_once(bucket, proxy, tmp_path, source):
    shard = write_shard(tmp_path / "0.tar", [b"pixels"]).read_bytes()
    upload(bucket, {"a/0.tar": shard, "b/0.tar": shard, "loose/0.jpg": b"pixels", "loose/0.txt": b"picture 0"})
    proxy.fails = lambda request: failing == len(proxy.requests)
    failing = 0
    proxy.requests.clear()
    expected = read(f"{bucket}/{source}")
    assert [(texts.captions, data) for texts, data in expected] == [(["picture 0"], b"pixels")] * (1 + ("*" in source))
    for failing in range(1, len(proxy.requests) + 1):
        proxy.requests.clear()
        assert read(f"{bucket}/{source}", index_dir=tmp_path / str(failing)) == expected


@pytest.mark.parametrize("failing", ["HEAD", "list-type", "GET /{}/a/0.tar"])
def test_a_lasting_outage_is_not_wrong_input(bucket, proxy, tmp_path, failing):
    upload(bucket, {"a/0.tar": write_shard(tmp_path / "0.tar", [b"pixels"]).read_bytes()})
    proxy.fails = lambda request: failing.format(bucket[5:]) in request
    with pytest.raises(StorageError, match=bucket):
        read(f"{bucket}/a")


@pytest.mark.parametrize("secret", ["wrong", None])
def test_bad_credentials_are_wrong_input_at_once(bucket, proxy, monkeypatch, secret):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret) if secret else monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match="0.tar: cannot be reached"):
        read(f"{bucket}/0.tar")
    assert len(proxy.requests) <= 2  # once more with credentials that were read again


def test_patterns_match_as_fsspecs_do(bucket):
    upload(bucket, dict.fromkeys(["0.tar", "a/1.tar", "a/2.txt", "a/b/3.tar", "c/b/4.tar", "c/10.tar"], b"x"))
    for pattern in [
        "*.tar",
        "*",
        "*/?.tar",
        "*/b/*.tar",
        "**/*.tar",
        "a/**/*",
        "[ab]/*",
        "*/b/3.tar",
        "no/*",
        "0.tar/*",
    ]:
        theirs = fsspec.filesystem("s3").glob(f"{bucket}/{pattern}")
        assert fs.match(f"{bucket}/{pattern}") == [f"s3://{name}" for name in sorted(theirs)], pattern


def test_a_replaced_object_is_noticed(bucket, tmp_path, tokenizer):
    old, new = (write_shard(tmp_path / "0.tar", [image]).read_bytes() for image in (b"old", b"new"))
    upload(bucket, {"0.tar": old})
    reader = Reader(Dataset(f"{bucket}/0.tar", tokenizer))
    upload(bucket, {"0.tar": old})
    assert reader.read_range(0, 1)[0][2] == b"old"
    upload(bucket, {"0.tar": new})
    with pytest.raises(InputError, match="0.tar: has changed"):
        reader.read_range(0, 1)
