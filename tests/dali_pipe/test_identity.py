"""Nothing that is stored may be taken for current once the data under it has changed."""

import json
import os
import shutil
import time

import pytest

from dali_pipe import Dataset, InputError
from dali_pipe.index.indexing import Indexer
from dali_pipe.index.reader import Reader
from tests.dali_pipe.reading import captions_of, read
from tests.samples import encode, picture, write_shard, write_tar


def rewrite(path, old, new):
    """In place, keeping the size and the modification time."""
    before = path.stat()
    time.sleep(0.02)  # a file's times move in ticks
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def forbid_building(monkeypatch):
    return lambda: monkeypatch.setattr(Indexer, "build", lambda *_: pytest.fail("it was built again"))


@pytest.mark.parametrize("source", ["0.tar", "t.csv", "loose"])
def test_a_rewrite_that_keeps_size_and_time_is_indexed_again(tmp_path, source):
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose/a.jpg").write_bytes(b"x")
    (tmp_path / "loose/a.txt").write_text("cat")
    (tmp_path / "t.csv").write_text("image,caption\nloose/a.jpg,cat\n")
    write_tar(tmp_path / "0.tar", {"a.jpg": "x", "a.txt": "cat"})
    assert captions_of(tmp_path / source, index_dir=tmp_path / "cache") == [["cat"]]
    for old, new in (("cat", "dog"), ("dog", "owl")):
        rewrite(tmp_path / source.replace("loose", "loose/a.txt"), old.encode(), new.encode())
        assert captions_of(tmp_path / source, index_dir=tmp_path / "cache") == [[new]]


@pytest.mark.parametrize("way", ["renamed over", "in place"])
def test_a_shard_replaced_while_it_is_read_is_refused_by_name(tmp_path, tokenizer, way):
    shard = write_shard(tmp_path / "0.tar", [b"old"])
    Dataset(shard, tokenizer, index_dir=tmp_path / "cache")
    reader = Reader(Dataset(shard, tokenizer, index_dir=tmp_path / "cache"))
    assert reader.read_range(0, 1)[0][2] == b"old"
    if way == "in place":
        rewrite(shard, b"old", b"new")
    else:
        time.sleep(0.02)
        write_shard(tmp_path / "next", [b"new"]).replace(shard)
    Dataset(shard, tokenizer, index_dir=tmp_path / "cache")  # another job's new index must not vouch for it
    with pytest.raises(InputError, match="0.tar: has changed since it was indexed"):
        reader.read_range(0, 1)


def test_a_shard_with_the_same_content_is_still_read(tmp_path, tokenizer, forbid_building):
    images = [bytes([number]) * 50_000 for number in range(5)]
    shard = write_shard(tmp_path / "0.tar", images)
    reader = Reader(Dataset(shard, tokenizer))
    forbid_building()
    time.sleep(0.02)
    shard.chmod(0o600)
    assert [data for _, data in read(shard)] == images
    shutil.copyfile(shard, tmp_path / "copy").replace(shard)
    assert [reader.read_range(number, number + 1)[0][2] for number in range(5)] == images


def test_another_nodes_copy_is_read_with_the_first_nodes_index(tmp_path, tokenizer):
    reader = Reader(Dataset(shard := write_shard(tmp_path / "0.tar", [b"old"]), tokenizer))
    os.utime(shard, (1, 1))
    assert reader.read_range(0, 1)[0][2] == b"old"
    rewrite(shard, b"old", b"new")
    with pytest.raises(InputError, match="has changed"):
        reader.read_range(0, 1)


def test_a_shard_that_changes_while_it_is_indexed_is_refused(tmp_path, tokenizer):
    shard = write_shard(tmp_path / "0.tar", [b"old"])

    def tokenize_and_rewrite(texts):
        if texts == ["picture 0"]:
            rewrite(shard, b"picture", b"drawing")
        return tokenizer(texts)

    with pytest.raises(InputError, match="0.tar: changed while it was being indexed"):
        Dataset(shard, tokenize_and_rewrite)


def test_a_tables_files_follow_the_working_directory(tmp_path, monkeypatch, forbid_building):
    (tmp_path / "t.csv").write_text("image,caption\na.jpg,x\n")
    for place in ("one", "two"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "a.jpg").write_text(place)
        monkeypatch.chdir(tmp_path / place)
        assert read(tmp_path / "t.csv")[0][1] == place.encode()
        forbid_building()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="--media-root"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("old_plan", [False, True])
def test_pack_carries_on_only_from_the_same_pictures(tmp_path, daliclip, old_plan):
    for place, first in (("one", 0), ("other", 4)):
        (tmp_path / place / "cat").mkdir(parents=True)
        for number in range(4):
            (tmp_path / place / f"cat/{number}.jpg").write_bytes(encode(picture(first + number)))
    output = tmp_path / "out"

    def pack(place, expect=0):
        return daliclip("pack", tmp_path / place, "--output", output, "--shard-size", 2, "--workers", 1, expect=expect)

    pack("one")
    kept, last = (output / "000000.tar").stat().st_mtime_ns, (output / "000001.tar").read_bytes()
    (output / "000001.tar").unlink()
    if old_plan:
        plan = json.loads((output / "pack.json").read_text())
        del plan["media"]
        (output / "pack.json").write_text(json.dumps(plan))
    assert "packed from other data" in pack("other", expect=2).err
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    pack("copy")
    assert (output / "000000.tar").stat().st_mtime_ns == kept and (output / "000001.tar").read_bytes() == last
    shutil.copy(tmp_path / "other/cat/0.jpg", tmp_path / "copy/cat/0.jpg")
    assert "packed from other data" in pack("copy", expect=2).err
