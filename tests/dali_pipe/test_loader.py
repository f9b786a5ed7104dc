import itertools
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from dali_pipe import Dataset, ImageTransform, InputError, Loader, StorageError
from dali_pipe.feed.feed import Feed
from dali_pipe.index.reader import Spreader
from dali_pipe.media.header_check import plain_size
from dali_pipe.storage import fs
from tests.samples import encode, picture, undecodable_for_dali, write_shard, write_tar

pytest.importorskip("nvidia.dali")

TRANSFORM = ImageTransform(16, crop_scale=(0.3, 1), flip=0.5, color_jitter=(0.3, 0.3, 0.3, 0.1), max_pixels=10_000)
GOOD = [encode(picture(number)) for number in range(40)]
BAD = {
    3: b"",
    7: GOOD[0][:-200],
    11: b"<html>404</html>",
    19: encode(picture(0, (200, 200))),
    23: undecodable_for_dali(),
}


def take(dataset, count, batch_size, device="cpu", **options):
    return list(itertools.islice(Loader(dataset, batch_size, TRANSFORM, device=device, **options), count))


def assert_same(first, second):
    for name in ("media", "tokens", "pair_ids"):
        assert torch.equal(*(torch.cat([getattr(batch, name) for batch in batches]) for batches in (first, second)))


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory, tokenizer):
    images = [BAD.get(number, image) for number, image in enumerate(GOOD)]
    return Dataset(write_shard(tmp_path_factory.mktemp("spoiled") / "0.tar", images), tokenizer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_do_not_depend_on_ranks_threads_or_restarts(spoiled, device):
    whole = take(spoiled, 7, 12, device)
    ranks = [
        take(spoiled, 14, 2, device, rank=rank, world_size=3, global_batch_size=12, threads=1) for rank in range(3)
    ]
    assert_same(whole, [batch for step in range(7) for rank in ranks for batch in rank[2 * step : 2 * step + 2]])
    assert_same(whole[4:], take(spoiled, 3, 12, device, start_step=4, prefetch=1))


def test_bad_samples_are_replaced_in_training_and_dropped_in_evaluation(spoiled):
    assert plain_size(BAD[23]), "this one has to get past the screening"
    epoch = take(spoiled, 5, 8)
    evaluation = list(Loader(spoiled, 8, TRANSFORM, train=False, device="cpu"))
    good = [number for number in range(40) if number not in BAD]
    assert set(np.concatenate([batch.samples for batch in epoch])) == set(good)
    assert np.concatenate([batch.samples for batch in evaluation]).tolist() == good
    for batches in (epoch, evaluation):
        reasons = {int(bad.key): bad.reason.split(":")[0] for batch in batches for bad in batch.bad}
        assert reasons == {
            3: "empty file",
            7: "damaged or cut short",
            11: "a web page or other markup, not an image",
            19: "too many pixels",
            23: "damaged or cut short",
        }
        assert all(len(batch.media) == len(batch.tokens) == len(batch) for batch in batches)


def test_a_bad_replacement_is_not_counted(tmp_path, tokenizer):
    dataset = Dataset(write_shard(tmp_path / "0.tar", [b"junk"] * 30 + GOOD[:10]), tokenizer)
    assert len(Feed(Loader(dataset, 40, TRANSFORM).plan).batch(0).bad) == 30


def test_each_draw_picks_one_of_the_captions(pairs, tokenizer):
    batches = take(Dataset(pairs, tokenizer), 4, 50, describe=True)
    rows = [(info, tokens) for batch in batches for info, tokens in zip(batch.info, batch.tokens, strict=True)]
    picks = [tokenizer(info.captions).tolist().index(tokens.tolist()) for info, tokens in rows]
    assert 0.35 < np.mean(picks) < 0.65


def test_long_captions_keep_their_end_token_and_are_counted(tmp_path, tokenizer):
    members = {f"{n}.{kind}": data for n in (75, 76, 200) for kind, data in (("jpg", GOOD[0]), ("txt", "cat " * n))}
    dataset = Dataset(write_tar(tmp_path / "0.tar", members), tokenizer)
    assert (take(dataset, 1, 3)[0].tokens[:, -1] == 49407).all() and dataset.total("cut_captions") == 2


def test_no_usable_samples_is_an_error(tmp_path, tokenizer):
    with pytest.raises(InputError, match="0.tar: found almost no usable samples.*not an image"):
        take(Dataset(write_shard(tmp_path / "0.tar", [b"junk"] * 9), tokenizer), 1, 4)
    with pytest.raises(InputError, match="--caption-column"):
        take(Dataset(write_tar(tmp_path / "1.tar", {"0.jpg": GOOD[0]}), tokenizer), 1, 4)


def test_a_storage_error_is_never_papered_over(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(fs, "RETRY_PAUSES", (0, 0))
    plan = Loader(Dataset(write_shard(tmp_path / "0.tar", GOOD), tokenizer), 40, TRANSFORM).plan
    os.truncate(tmp_path / "0.tar", 5000)
    with pytest.raises(StorageError, match="0.tar: reading failed 3 times"):
        Feed(plan).batch(0)


@pytest.fixture(scope="module")
def large(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("large")
    shard = write_shard(folder / "00.tar", GOOD * 25)
    for number in range(1, 32):
        os.link(shard, folder / f"{number:02d}.tar")
    return Dataset(folder, tokenizer)


def test_64_ranks_read_the_data_about_once(large, monkeypatch):
    sizes, read = [], fs.read
    monkeypatch.setattr(fs, "read", lambda path, offset, size: sizes.append(size) or read(path, offset, size))
    for rank in range(64):
        batches = Feed(Loader(large, 4, TRANSFORM, rank=rank, world_size=64).plan).batches(0)
        assert sum(len(batch.samples) for batch in itertools.islice(batches, 125)) == len(large) / 64
    assert len(sizes) <= len(large) / 10 and sum(sizes) <= 1.2 * sum(part.file.size for part in large.parts)


def test_the_read_buffer_changes_no_sample(large):
    feeds = [Feed(Loader(large, 64, TRANSFORM, buffer_bytes=size).plan) for size in (1 << 30, 100_000)]
    roomy, tight = ([batch.encoded for batch in itertools.islice(feed.batches(490), 20)] for feed in feeds)
    assert roomy == tight and roomy[3] == feeds[0].batch(493).encoded


def test_more_shards_than_open_files_are_allowed(tmp_path):
    shard = write_shard(tmp_path / "0.tar", GOOD[:2])
    for number in range(1, 1000):
        os.link(shard, tmp_path / f"{number}.tar")
    program = f"""
import itertools, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from dali_pipe import Dataset, ImageTransform, Loader
from trainer.models.open_clip.files import clip_tokenizer
loader = Loader(Dataset({str(tmp_path)!r}, clip_tokenizer()), 500, ImageTransform(8), device="cpu")
print(len({{n for batch in itertools.islice(loader, 4) for n in batch.samples}}))
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300).stdout == "2000\n"
    )


@pytest.mark.gpu
def test_batches_stay_intact_while_the_consumer_lags(pairs, tokenizer):
    dataset = Dataset(pairs, tokenizer)
    expected = [batch.media.sum().item() for batch in take(dataset, 30, 16, "cuda")]
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in itertools.islice(Loader(dataset, 16, TRANSFORM, device="cuda"), 30):
            torch.cuda._sleep(50_000_000)
            sums.append(batch.media.sum())
        assert [value.item() for value in sums] == expected


def test_reads_spread_over_threads_only_while_storage_is_slow():
    spreader = Spreader(8)

    def threads_used(pause):
        return set(spreader.map(lambda _: (pause and time.sleep(pause), threading.get_ident())[1], range(16)))

    assert len(threads_used(0.005)) > 2
    assert {threading.get_ident()} in [threads_used(0) for _ in range(200)]
