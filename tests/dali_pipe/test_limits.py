"""Input past each limit in docs/data.md is refused by name, and input within it is read as it is."""

import gzip
import itertools
import os
import random
import string
import tarfile
import tracemalloc

import numpy as np
import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from dali_pipe import Dataset, InputError
from dali_pipe.feed import order
from dali_pipe.feed.order import Order
from dali_pipe.index.reader import Reader
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.sources import braces, record
from dali_pipe.sources.text import MAX_TEXT
from tests.dali_pipe.reading import read
from tests.samples import write_shard, write_tar
from trainer.tasks.classes import read_classes


def outcomes(source):
    return [data if isinstance(data, str) else texts.captions for texts, data in read(source)]


def test_long_captions_keep_their_tokens_but_are_not_tokenized_whole(tokenizer):
    word = "".join(random.Random(0).choices(string.ascii_lowercase, k=2500))
    captions = [word, f"a cat {word} dog", "a long story. " * 2000, "a" + " " * 20_000 + "cat", "猫が窓にいる" * 400]
    seen = []
    codec = TokenCodec(lambda texts, context_length=None: seen.extend(texts) or tokenizer(texts, context_length))
    seen.clear()
    assert codec.encode(captions) == [[n for n in row if n] for row in tokenizer(captions).tolist()]
    assert codec.count_cut([word]) == 1
    assert max(map(len, seen)) <= 64 * 77 and max(len(word) for text in seen for word in text.split()) <= 16 * 77


@pytest.mark.parametrize("depth", [600, 100_000])
def test_deep_json_is_a_bad_sample_or_a_clear_refusal(tmp_path, depth):
    deep, good = "[" * depth + '"x"' + "]" * depth, '{"image": "a.jpg", "caption": "cat"}'
    row = good.replace('"cat"', deep)
    files = {
        "a.jpg": "x",
        "lines.jsonl": f"{row}\n{good}\n",
        "table.tsv": f'image\tcaption\na.jpg\t["x", {deep}]\na.jpg\tcat\n',
        "coco.json": f'{{"images": [{{"id": 1}}], "annotations": [{{"image_id": 1, "caption": {deep}}}]}}',
        "deep.json": deep,
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    write_tar(tmp_path / "0.tar", {"0.jpg": "x", "0.json": row, "1.jpg": "x", "1.json": good})
    for name in ("lines.jsonl", "0.tar"):
        bad, fine = outcomes(tmp_path / name)
        assert ("nested" in bad or "valid JSON" in bad) and fine == ["cat"]
    assert outcomes(tmp_path / "table.tsv")[1] == ["cat"]
    for name in ("coco.json", "deep.json"):
        with pytest.raises(InputError, match=f"{name}: .*(nested|no JSON objects)"):
            read(tmp_path / name)
    with pytest.raises(InputError, match="deep.json: .*nested"):
        read_classes(tmp_path / "deep.json", None)


def test_the_read_buffer_holds_from_the_first_batch(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(order, "SMALL_SET", 0)
    images = [number.to_bytes(2) * 10_000 for number in range(1024)]
    reader = Reader(Dataset(write_shard(tmp_path / "0.tar", images), tokenizer), 2_000_000)
    shuffled = Order([1024], 0, 16)
    tracemalloc.start()
    for step in range(64):
        draws = shuffled.draw(np.arange(16 * step, 16 * step + 16))
        assert [data for *_, data in reader.read(draws)] == [images[number] for number in draws.samples]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1_200_000 < peak < 3_000_000 and reader._free_bytes == 2_000_000


def test_huge_members_and_files_are_bad_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_pipe.storage.checksums.of_file", lambda path: b"")  # which would read 7 GiB of holes
    sizes = {"0.jpg": 2 << 30, "1.jpg": 5 << 30, "2.jpg": 1, "2.txt": MAX_TEXT + 1, "3.jpg": 1}
    (tmp_path / "loose").mkdir()
    with open(tmp_path / "0.tar", "wb") as file:
        for name, size in sizes.items():
            member = tarfile.TarInfo(name)
            member.size = size
            file.write(member.tobuf())
            file.seek(size + -size % 512, os.SEEK_CUR)
            (tmp_path / "loose" / name).touch()
            os.truncate(tmp_path / "loose" / name, size)
        file.write(bytes(1024))
    for source in ("0.tar", "loose"):
        assert outcomes(tmp_path / source) == [*["larger than 2,048 MiB"] * 2, "its .txt is larger than 16 MiB", []]


def test_pipes_and_devices_are_never_waited_for(tmp_path):
    for name in ("0.jpg", "1.txt", "2.txt", "3.jpg", "3.txt"):
        (tmp_path / name).write_text("x")
    for name in ("0.txt", "1.jpg", "pipe"):
        os.mkfifo(tmp_path / name)
    (tmp_path / "2.jpg").symlink_to("/dev/zero")
    reason = "a pipe, socket or device, not a file"
    assert outcomes(tmp_path) == [f"its .txt is {reason}", reason, reason, ["x"]]
    with pytest.raises(InputError, match=f"pipe: is {reason}"):
        read(tmp_path / "pipe")
    write_shard(tmp_path / "0.tar", [b"x"])
    assert outcomes(tmp_path / "*") == [["picture 0"]]
    for path, message in ((tmp_path / "pipe", "names no class"), ("/dev/zero", "larger than 16 MiB")):
        with pytest.raises(InputError, match=message):
            read_classes(path, None)
    reading, writing = os.pipe()
    os.write(writing, b"cat\ndog\n")
    os.close(writing)
    assert read_classes(f"/dev/fd/{reading}", None) == ["cat", "dog"]
    os.close(reading)


def test_endless_lines_and_gzip_bombs_are_refused(tmp_path, monkeypatch):
    for name, start in (("t.csv", "image,caption\n"), ("t.jsonl", '{"image": "a.jpg", "caption": "x"}\n' * 30)):
        (tmp_path / name).write_text(start + "x" * (MAX_TEXT + 1))
        with pytest.raises(InputError, match=f"{name}: line .* is longer than"):
            read(tmp_path / name)
    monkeypatch.setattr(record, "_ALWAYS_UNPACKED", 1 << 20)
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"image,caption\n" + b"\n" * (4 << 20)))
    for source in (tmp_path / "t.gz", write_tar(tmp_path / "0.tgz", {"0.jpg": bytes(4 << 20)}, "w:gz")):
        with pytest.raises(InputError, match="gz: unpacks to more than 200 times its size"):
            read(source)


@pytest.mark.parametrize("pattern", ["{0..999999999}", "{0..999}{0..999}{0..999}", "{a,{0..9999}{0..9999}}"])
def test_a_pattern_of_too_many_names_is_refused(tmp_path, pattern):
    with pytest.raises(InputError, match="more than 1,000,000 names"):
        read(tmp_path / f"{pattern}.tar")


patterns = st.recursive(
    st.sampled_from(["x", "", "{08..11}", "{3..-2}", "{0..9..4}", "{a..c}"]),
    lambda inner: st.lists(inner, min_size=2, max_size=3).flatmap(
        lambda items: st.sampled_from(["".join(items), "{" + ",".join(items) + "}"])
    ),
    max_leaves=5,
)


@given(patterns)
def test_names_are_counted_as_braceexpand_makes_them(pattern):
    assert braces._count_names(pattern) == len(list(itertools.islice(braceexpand(pattern), 10**6)))
