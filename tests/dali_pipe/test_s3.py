"""Against a real S3 server, which .ci/run starts on loopback."""

import itertools
import os
import uuid

import fsspec
import pytest
import torch

from dali_pipe import Dataset, ImageTransform, InputError, Loader, StorageError, storage
from dali_pipe.feed import Feed
from tests.samples import encode, picture, write_shard


@pytest.fixture
def bucket(monkeypatch):
    endpoint = os.environ.get("DALICLIP_TEST_S3")
    if not endpoint:
        pytest.skip("DALICLIP_TEST_S3 is not set")
    settings = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    name = f"test-{uuid.uuid4().hex[:8]}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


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

    monkeypatch.setattr(storage, "RETRY_PAUSES", pauses())
    assert feed.batch(0).encoded == expected
    s3.rm(f"{bucket}/0.tar")
    monkeypatch.setattr(storage, "RETRY_PAUSES", (0,))
    with pytest.raises(StorageError, match="0.tar"):
        feed.batch(0)
