"""Indexing's own tar reader and CLIP tokenizer, against the libraries that they stand in for."""

import io
import tarfile
import zlib

import numpy as np
import open_clip
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness.web_shards import web_captions
from dali_pipe import Dataset, InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.sources import tar
from dali_pipe.storage import checksums
from tests.samples import write_shard
from trainer.models.open_clip.files import clip_tokenizer

MEMBERS = st.lists(
    st.tuples(
        st.sampled_from(
            ["a.jpg", "./b.txt", "é.jpg", "x" * 100, "y" * 60 + "/" + "z" * 60, "folder/", "link", "symlink"]
        ),
        st.sampled_from([0, 1, 511, 512, 513, 5000, 70_000]),
        st.sampled_from([7, 7.5, 1.7e9 + 0.25]),
    ),
    min_size=1,
    max_size=8,
)


def archive_of(members, format):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for number, (name, size, time) in enumerate([("first", 3, 0), *members]):
            member = tarfile.TarInfo(f"{number}{name}"[-100:] if "/" not in name else name)
            member.mtime, member.linkname = time, "0first" * name.endswith("link")
            member.type = {"folder/": tarfile.DIRTYPE, "link": tarfile.LNKTYPE, "symlink": tarfile.SYMTYPE}.get(
                name, b"0"
            )
            member.size = size * member.isfile()
            archive.addfile(member, io.BytesIO(np.random.default_rng(number).bytes(member.size)))
    return file.getvalue()


@given(MEMBERS, st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]), st.booleans())
def test_members_are_tarfiles_and_each_byte_is_heard_once(members, format, listens):
    content, heard = archive_of(members, format), []
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        files = [member for member in archive if member.isfile() or member.islnk()]
        theirs = [(member.name.removeprefix("./"), archive.extractfile(member).read()) for member in files]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tar, "_WINDOW", 2048)
        file = tar.OnePass(io.BytesIO(content), (lambda data: heard.append(bytes(data))) if listens else None)
        ours = [(name, bytes(file.view(offset, size))) for name, offset, size in tar.members("", file)]
        file.finish()
    assert ours == theirs and b"".join(heard) == content * listens and not any(len(data) % 2048 for data in heard[:-1])


@given(st.integers(0, 511), st.sampled_from([1, 2, 3]))
def test_a_damaged_header_is_refused(place, block):
    content = bytearray(archive_of([("a.jpg", 0, 7)] * 3, tarfile.USTAR_FORMAT))
    content[512 * (1 + block) + place] ^= 1 if not 148 <= place < 156 else 64
    if place != 155:  # the byte after the checksum's end means nothing
        with pytest.raises(InputError, match="damaged"):
            list(tar.members("", tar.OnePass(io.BytesIO(content))))


def test_a_shard_is_read_once_for_its_index_and_its_checksums(tmp_path, tokenizer, monkeypatch):
    shard = write_shard(
        tmp_path / "0.tar", [np.random.default_rng(size).bytes(size) for size in (5, 3_000_000, 70_000)]
    )
    monkeypatch.setattr(checksums, "of_file", lambda path: pytest.fail("it was read again"))
    (part,), content = (dataset := Dataset(shard, tokenizer)).parts, shard.read_bytes()
    stored = checksums.stored(dataset.index_of(part), part.summary.checksums_at, 0, len(content))
    assert np.frombuffer(stored, "<u4").tolist() == [
        zlib.crc32(content[at : at + 65536]) for at in range(0, len(content), 65536)
    ]


PIECES = [
    "<end_of_text>",
    "<START_OF_TEXT>",
    "'s",
    "'LL",
    "&amp;amp;",
    "&lt;",
    "Ã©",
    "ﬁ",
    "\x1b[0m",
    "\r\n",
    " ",
    "a",
    "9",
]


@given(
    st.lists(
        st.lists(st.sampled_from(PIECES) | st.text(max_size=6) | st.text(st.characters(max_codepoint=127))).map("".join)
    )
)
def test_any_text_gets_open_clips_ids(captions):
    codec, slow = TokenCodec(clip_tokenizer(12)), TokenCodec(clip_tokenizer(12))
    slow.is_quick = False
    assert codec.is_quick and codec.encode_many(captions) == (ids := slow.encode_many(captions))
    full = [caption for caption, own in zip(captions, ids, strict=True) if len(own) == 12]
    assert codec.count_cut(full) == slow.count_cut(full)


def test_web_captions_get_open_clips_ids():
    codec, captions = TokenCodec(theirs := open_clip.get_tokenizer("ViT-B-32")), web_captions(3000, 0)
    assert codec.is_quick and codec.encode_many(captions) == [theirs.encode(text, True) for text in captions]
    for changed in ({"clean": "canonicalize"}, {"reduction_mask": "simple"}, {"additional_special_tokens": ["<x>"]}):
        assert not TokenCodec(open_clip.SimpleTokenizer(**changed)).is_quick
