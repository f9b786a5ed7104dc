"""Files, decoders and processes that fail."""

import io
import itertools
import logging
import os
import signal
import struct
import threading
import time

import numpy as np
import pytest
import torch
from nvidia.dali import Pipeline, fn
from PIL import Image, ImageOps

import trainer
from dali_pipe import (
    AudioTransform,
    Dataset,
    ImageTransform,
    InputError,
    Loader,
    SourceOptions,
    StorageError,
)
from dali_pipe.base.errors import Unusable
from dali_pipe.base.processes import STOP_SIGNALS
from dali_pipe.feed import process as feed_process
from dali_pipe.feed import read_ahead
from dali_pipe.feed.feed import Feed
from dali_pipe.feed.packing import RowPacker
from dali_pipe.index.reader import Reader
from dali_pipe.loading import decoder, memory
from dali_pipe.media import header_check, image_graph
from tests.samples import (
    encode,
    encode_sound,
    exif,
    metrics,
    mutated,
    picture,
    tone,
    undecodable_for_dali,
    with_segment,
    write_shard,
    write_tar,
)
from trainer.store.checkpoint import find_checkpoint

WHOLE = ImageTransform(16, resize_mode="squash", max_pixels=10**6)
GOOD = [encode(picture(number)) for number in range(64)]


def take(dataset, count, batch_size=64, transform=WHOLE, **options):
    loader = Loader(dataset, batch_size, transform, device="cpu", normalize=False, threads=4, **options)
    return list(itertools.islice(loader, count))


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def distance(pixels, image):
    return np.abs(pixels.permute(1, 2, 0).float().numpy() - image.resize((16, 16), 3)).mean()


def zeroed_tables():
    """DALI cannot read its header. Pillow skips the zeros, and falls back on the standard tables."""
    at = GOOD[0].index(b"\xff\xc4")
    return GOOD[0][:at] + bytes(200) + GOOD[0][at + 200 :]


def wrong_checksum():
    """A PNG that Pillow reads and libpng refuses."""
    data = encode(picture(0), "PNG")
    at = data.index(b"IEND") - 8
    return data[:at] + bytes(4) + data[at + 4 :]


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tokenizer):
    return Dataset(write_shard(tmp_path_factory.mktemp("clean") / "0.tar", GOOD), tokenizer)


def test_mutated_headers_crash_nothing_at_batch_64(tmp_path, tokenizer):
    image = picture(1)
    kinds = [GOOD[1], encode(image, progressive=True), with_segment(GOOD[1], 0xE1, exif(6))]
    kinds += [encode(image, "PNG"), encode(image.convert("P"), "PNG"), encode(image, "WEBP")]
    files = [zeroed_tables(), *mutated(kinds, 255, seed=0, header_bytes=700)]
    dataset = Dataset(write_shard(tmp_path / "0.tar", files), tokenizer)
    evaluation, training = take(dataset, 4, train=False), take(dataset, 4, prefetch=1)
    bad = [{int(sample.key) for batch in batches for sample in batch.bad} for batches in (evaluation, training)]
    assert bad[0] == bad[1] and 0 not in bad[0] and all(len(batch) == 64 for batch in training)
    distances = []
    for batch in evaluation:
        for number, pixels in zip(batch.samples, batch.media, strict=True):
            try:
                distances.append(distance(pixels, header_check.decode_with_pillow(files[number], 10**6)))
            except Unusable:
                continue  # DALI puts up with some damage that Pillow does not
    assert len(distances) > 40 and max(distances) < 3


def test_a_header_that_the_screening_misreads_is_caught():
    turned = with_segment(GOOD[1], 0xE1, exif(6), after_frame=True)
    raw = ImageTransform(16, mean=(0, 0, 0), std=(1 / 255,) * 3, resize_mode="squash")
    media = decoder.decode_checked(raw, [(data, 40, 48) for data in (turned, *GOOD[:62], zeroed_tables())])
    assert distance(media[0], upright(turned)) < 1.5 and distance(media[63], upright(GOOD[0])) < 1.5


@pytest.mark.parametrize("train", [True, False])
def test_exif_counts_wherever_it_stands(tmp_path, tokenizer, train):
    as_long = b"Exif\0\0MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
    files = [with_segment(GOOD[1], 0xE1, exif(turn), late) for turn in range(10) for late in (False, True)]
    files += [with_segment(files[12], 0xE1, exif(3), after_frame=True), with_segment(GOOD[1], 0xE1, as_long)]
    jpegs, pngs = (
        Dataset(write_shard(tmp_path / f"{name}.tar", images), tokenizer)
        for name, images in enumerate([files, [encode(upright(data), "PNG") for data in files]])
    )
    (ours,), (pillows,) = (take(data, 1, transform=ImageTransform(16), train=train) for data in (jpegs, pngs))
    assert not ours.bad and not ours.rescued and (ours.media.float() - pillows.media).abs().max() <= 2


def test_mutated_sound_crashes_nothing_at_batch_64(tmp_path, tokenizer):
    sound = tone(440, 16_000, 0.1)
    kinds = [encode_sound(sound, 16_000, *kind) for kind in (["WAV"], ["WAV", "FLOAT"], ["FLAC"], ["OGG"])]
    one_hertz, deafening = (
        encode_sound(tone(440, 16_000, 9), 1, "WAV"),
        encode_sound(1e30 * sound, 8000, "WAV", "FLOAT"),
    )
    files = [one_hertz, deafening, *mutated(kinds, 126, seed=0, header_bytes=100)]
    members = {f"{n}.{kind}": data for n, file in enumerate(files) for kind, data in (("wav", file), ("txt", "a"))}
    dataset = Dataset(write_tar(tmp_path / "0.tar", members), tokenizer, SourceOptions(prefer_audio=True))
    batches = take(dataset, 2, transform=AudioTransform(sample_rate=16_000, clip_samples=800), train=False)
    assert batches[0].bad[0].reason.startswith("too many samples") and batches[0].bad[1].key == "1"
    assert all(len(batch) > 5 and batch.media["waveform"].square().isfinite().all() for batch in batches)


def test_a_batch_is_decoded_in_parts_under_the_budget(clean, monkeypatch):
    (whole,) = take(clean, 1)
    sizes, joined = [], decoder._joined
    monkeypatch.setattr(memory, "PART_PIXELS", 10 * 48 * 40)
    monkeypatch.setattr(
        decoder, "_joined", lambda parts, to: sizes.append([len(part[0]) for part in parts]) or joined(parts, to)
    )
    (pieced,) = take(clean, 1)
    assert sizes[0] == [10] * 6 + [4] and pieced.media.equal(whole.media) and pieced.tokens.equal(whole.tokens)
    assert [rows.tolist() for rows in memory.parts(np.array([1, 10**9, 1, 1]))] == [[0], [1], [2, 3]]


@pytest.mark.parametrize("place", [0, 21, 63])
def test_the_pipeline_that_outlives_a_bad_file_began_with_a_whole_batch(tmp_path, tokenizer, monkeypatch, place):
    """nvImageCodec sizes the hardware decoder's quota by a pipeline's first batch."""
    files = [*GOOD[:place], undecodable_for_dali(), *GOOD[place + 1 :], *GOOD]
    dataset, runs, run = Dataset(write_shard(tmp_path / "0.tar", files), tokenizer), [], Pipeline.run

    def noted(pipeline, **inputs):
        if "tokens" in inputs:
            runs.append((pipeline, len(inputs["tokens"])))
        return run(pipeline, **inputs)

    monkeypatch.setattr(Pipeline, "run", noted)
    monkeypatch.setattr(memory, "DECODERS", 1)
    assert [len(batch) for batch in take(dataset, 2, train=False)] == [63, 64]
    assert [size for pipeline, size in runs if pipeline is runs[-1][0]] == [63, 64]


def test_a_part_outlives_the_pipeline_that_the_next_part_outgrows(clean, monkeypatch):
    (whole,) = take(clean, 1)
    monkeypatch.setattr(memory, "parts", lambda sizes: np.split(np.arange(len(sizes)), [1, 9]))
    assert take(clean, 1)[0].media.equal(whole.media)


def test_waiting_batches_are_capped_by_bytes(clean, monkeypatch):
    decoded, decode = [], decoder.Decoder.decode
    monkeypatch.setattr(decoder.Decoder, "decode", lambda self, batch: decoded.append(1) or decode(self, batch))
    monkeypatch.setattr(memory, "WAITING_BYTES", 2 * 8 * 3 * 16 * 16)
    batches = iter(Loader(clean, 8, WHOLE, train=False, device="cpu", prefetch=100, normalize=False))
    next(batches)
    time.sleep(0.2)
    assert len(decoded) <= 3 and len(list(batches)) == 7


def test_encoded_batches_are_capped_by_bytes(clean, monkeypatch):
    monkeypatch.setattr(read_ahead, "ENCODED_BYTES", 12 * len(GOOD[0]))
    made, feed = [], Feed(Loader(clean, 8, WHOLE).plan)
    ahead = read_ahead.ReadAhead((made.append(1) or batch for batch in feed.batches(0)), count=100)
    assert ahead.take(0).number == 0
    time.sleep(0.2)
    assert len(made) <= 3 and [ahead.take(at).number for at in range(1, 9)] == list(range(1, 9))
    ahead.close()


def test_the_device_bound_covers_waiting_and_whole_images(clean):
    small, floats = (Loader(clean, 512, normalize=normalize).device_bytes() for normalize in (False, True))
    batch, whole_and_cropped = 512 * 3 * 224 * 224, 2 * 3 * 64_000_000
    assert 4 * batch + 2 * whole_and_cropped < small < floats
    many = [memory.device_bytes(ImageTransform(), 512, prefetch, False) for prefetch in (3, 1000)]
    assert 0 < many[1] - many[0] <= memory.WAITING_BYTES


def test_a_decoder_that_fails_on_everything_is_named(clean, monkeypatch):
    def broken(encoded, crop, arguments):
        return fn.reshape(image_graph.crop_after_decoding(encoded, crop, arguments), shape=[1, 1, 3])

    built, define = [], decoder.define_pipeline
    monkeypatch.setattr(image_graph, "crop_while_decoding", broken)
    monkeypatch.setattr(decoder, "define_pipeline", lambda *arguments: built.append(1) or define(*arguments))
    with pytest.raises(StorageError, match="known to be good.*same size.*daliclip doctor"):
        take(clean, 1, prefetch=1)
    assert len(built) <= 4


def test_rescues_are_counted_and_reported(tmp_path, tokenizer, train, caplog):
    shard = write_shard(tmp_path / "0.tar", [wrong_checksum(), undecodable_for_dali(), *GOOD[:6]])
    result = train("--max-bad-share", 0.9, data=shard, steps=2)
    last = metrics(tmp_path / "run")[-1]
    assert last["bad_samples"] == 2 and last["rescued_samples"] == 2
    assert f"DALI failed on 1 sample(s) so far that are usable, such as {shard}: 0" in result.err + result.out
    logging.getLogger("daliclip").addHandler(caplog.handler)
    try:
        (batch,) = take(Dataset(shard, tokenizer), 2, train=False)
    finally:
        logging.getLogger("daliclip").removeHandler(caplog.handler)
    assert [sample.key for sample in batch.rescued] == ["0"] and distance(batch.media[0], picture(0)) < 1.5
    assert "1 sample(s) were decoded without DALI" in caplog.text


def test_a_loaded_model_takes_empty_lists_and_names_a_damaged_file(tiny_weights, tmp_path):
    model = trainer.load(tiny_weights, device="cpu")
    assert model.encode_text([]).shape == model.encode_image([]).shape == (0, 16)
    rescued, plain = model.encode_image([wrong_checksum(), picture(0)])
    torch.testing.assert_close(rescued, plain)
    (tmp_path / "bad.jpg").write_bytes(undecodable_for_dali())
    with pytest.raises(InputError, match="bad.jpg: damaged"):
        model.encode_image([*GOOD[:62], zeroed_tables(), tmp_path / "bad.jpg"])


@pytest.fixture
def feeds(monkeypatch):
    """The feed processes that the test starts."""
    started, spawn = [], feed_process._spawn

    def noted():
        child, results = spawn()
        started.append(child)
        return child, results

    monkeypatch.setattr(feed_process, "_spawn", noted)
    return started


def test_a_killed_feed_goes_on_where_it_was(clean, feeds):
    loader = Loader(clean, 64, WHOLE, packer=RowPacker(80, only_grows=True))
    process = feed_process.FeedProcess(loader.plan, 3)
    batches = process.batches()
    found = [next(batches)]
    for number in (*STOP_SIGNALS, signal.SIGKILL):
        feeds[0].send_signal(number)
    found += itertools.islice(batches, 40)  # more than the socket holds
    process.stop()
    batches.close()
    assert len(feeds) == 2 and feeds[0].returncode == -signal.SIGKILL
    for ours, unbroken in zip(found, Feed(loader.plan).batches(3), strict=False):
        assert ours.number == unbroken.number and ours.encoded == unbroken.encoded
        assert np.array_equal(ours.packing.captions, unbroken.packing.captions)


def test_a_feed_that_keeps_dying_stops_the_run_saved(train, tmp_path, feeds, monkeypatch):
    receive, received = feed_process._receive, itertools.count()

    def dying(pipe):
        if next(received) >= 3:
            feeds[-1].kill()
        return receive(pipe)

    monkeypatch.setattr(feed_process, "_receive", dying)
    result = train(steps=10_000, expect=75)
    assert "died 4 times" in result.err + result.out and len(feeds) == 4
    assert find_checkpoint(tmp_path / "run").step == metrics(tmp_path / "run")[-1]["step"] >= 3


@pytest.mark.parametrize("reads_that_work", [0, 1])
def test_closing_does_not_wait_for_a_stuck_read(tmp_path, tokenizer, monkeypatch, reads_that_work):
    """Stuck on the next batch, or on reading that one again after DALI failed on it."""
    dataset = Dataset(write_shard(tmp_path / "0.tar", [GOOD[0], undecodable_for_dali()]), tokenizer)
    stuck, freed, reads, read = threading.Event(), threading.Event(), itertools.count(), Reader.read_range

    def sticking(*arguments):
        if next(reads) > reads_that_work:
            stuck.set()
            freed.wait(60)
            stuck.clear()
        return read(*arguments)

    monkeypatch.setattr(Reader, "read_range", sticking)
    batches = iter(Loader(dataset, 1, WHOLE, train=False, device="cpu"))
    next(batches)
    assert stuck.wait(60)
    batches.close()
    assert stuck.is_set()
    freed.set()


def test_a_pass_leaves_no_threads_behind(clean):
    counts = []
    for _ in range(6):
        take(clean, 9, 8, train=False)
        counts.append(len(os.listdir("/proc/self/task")))
    assert counts[-1] <= counts[0] + 2
