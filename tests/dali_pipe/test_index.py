import json
import shutil

import numpy as np
import pytest
import webdataset
from PIL import Image

from dali_pipe import Dataset
from dali_pipe.index.reader import Reader
from tests.dali_pipe.reading import read
from tests.samples import encode, picture, write_shard
from trainer.models.open_clip.files import clip_tokenizer

IMAGES = [encode(picture(number)) for number in range(4)]


def stamps(folder, pattern="*/*.index"):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(3):
        write_shard(tmp_path / f"data/{number}.tar", IMAGES, 4 * number)
    return tmp_path / "data"


def test_only_new_changed_or_damaged_parts_are_indexed(shards, tmp_path, tokenizer):
    cache = tmp_path / "cache"
    first = Dataset(shards, tokenizer, index_dir=cache).fingerprint
    before = stamps(cache)
    write_shard(shards / "3.tar", IMAGES)
    assert len(Dataset(shards, tokenizer, index_dir=cache)) == 16
    assert before.items() < stamps(cache).items() and len(stamps(cache)) == 4
    (shards / "3.tar").unlink()
    next(iter(before)).write_bytes(b"damaged")
    dataset = Dataset(shards, tokenizer, index_dir=cache)
    assert dataset.fingerprint == first and len(Reader(dataset).read_range(0, 12)) == 12
    write_shard(shards / "1.tar", IMAGES, 100)
    assert Dataset(shards, tokenizer, index_dir=cache).fingerprint != first
    assert sorted(path.name for path in shards.iterdir()) == ["0.tar", "1.tar", "2.tar"]


def test_the_fingerprint_follows_content_and_tokenizer_but_not_place(shards, tmp_path, tokenizer):
    fingerprint = Dataset(shards, tokenizer).fingerprint
    copy = shutil.copytree(shards, tmp_path / "copy", copy_function=shutil.copyfile)
    assert Dataset(copy, tokenizer, index_dir=tmp_path / "other").fingerprint == fingerprint
    assert Dataset(shards, clip_tokenizer(32)).fingerprint != fingerprint


def test_an_edited_caption_file_is_noticed(tmp_path):
    (tmp_path / "a.jpg").write_bytes(IMAGES[0])
    for caption in ("before", "and after"):
        (tmp_path / "a.txt").write_text(caption)
        assert read(tmp_path)[0][0].captions == [caption]


def test_an_array_job_leaves_nothing_to_index(shards, tmp_path, daliclip):
    cache = tmp_path / "cache"
    for part, total in (("0/2", 2), ("1/2", 3)):
        daliclip("index", shards, "--index-dir", cache, "--part", part)
        assert len(stamps(cache)) == total
    before = stamps(cache)
    assert "12 samples in 3" in daliclip("index", shards, "--index-dir", cache).out
    assert stamps(cache) == before


def test_workers_build_the_same_index(tmp_path, tokenizer, pairs):
    table = tmp_path / "large.csv"
    table.write_text(
        "image,caption,note\n" + "".join(f"{pairs.parent}/images/0.jpg,item {n},{'x' * 900}\n" for n in range(5000))
    )
    one, two = (Dataset(table, tokenizer, index_dir=tmp_path / str(n), workers=n).fingerprint for n in (1, 2))
    assert one == two


def test_inspect_reports_samples_and_problems(tmp_path, daliclip):
    turned = Image.Exif()
    turned[0x0112] = 6
    shard = write_shard(tmp_path / "0.tar", [IMAGES[0], b"", encode(picture(1), exif=turned)])
    result = daliclip("inspect", shard, "--jsonl", "--sheet", tmp_path / "sheet.png")
    assert [json.loads(line) for line in result.out.splitlines()] == [
        {"key": "0", "captions": ["picture 0"], "width": 48, "height": 40},
        {"key": "2", "captions": ["picture 2"], "width": 40, "height": 48},
    ]
    assert "2 usable, 1 not" in result.err and f"empty file: 1\n  {shard}: 1" in result.err
    assert np.asarray(Image.open(tmp_path / "sheet.png")).std() > 10


def test_pack_validates_downsizes_and_resumes(tmp_path, daliclip):
    images = [encode(picture(0, (200, 100))), b"junk", encode(picture(2), "GIF"), IMAGES[3], IMAGES[0]]
    command = ["pack", write_shard(tmp_path / "0.tar", images), "--output", tmp_path / "out", "--shard-size", 2]
    assert "packed 4 samples" in daliclip(*command, "--shorter-side", 50).out
    paths = sorted(map(str, (tmp_path / "out").glob("*.tar")))
    theirs = list(webdataset.WebDataset(paths, shardshuffle=False).decode("pil").to_tuple("jpg;png", "txt"))
    assert [(image.size, text) for image, text in theirs] == [((100, 50), "picture 0")] + [
        ((48, 40), f"picture {n}") for n in (2, 3, 4)
    ]
    assert [texts.key for texts, _ in read(tmp_path / "out")] == ["0", "2", "3", "4"]

    before, content = stamps(tmp_path / "out", "*.tar"), (tmp_path / "out/000001.tar").read_bytes()
    (tmp_path / "out/000001.tar").unlink()
    daliclip(*command, "--shorter-side", 50)
    assert (tmp_path / "out/000001.tar").read_bytes() == content
    assert len(before.items() & stamps(tmp_path / "out", "*.tar").items()) == 2
    assert "other settings" in daliclip(*command, expect=2).err


def test_packed_tokens_are_used_only_by_their_tokenizer(tmp_path, pairs, daliclip):
    daliclip("pack", pairs, "--output", tmp_path / "out")
    for context, length in ((77, 5), (4, 4)):
        _, entry, _ = Reader(Dataset(tmp_path / "out", clip_tokenizer(context))).read_range(0, 1)[0]
        assert len(entry.tokens(0)) == length


def test_pack_is_refused_once_its_first_shard_shows_that_the_rest_cannot_fit(tmp_path, daliclip, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 0))
    command = ["pack", write_shard(tmp_path / "0.tar", IMAGES * 50), "--output", tmp_path / "out", "--shard-size", 2]
    assert "more shards needs about" in daliclip(*command, "--workers", 1, expect=3).err
