"""No source option is ignored in silence, and no encoding is assumed in silence."""

import dataclasses
import logging
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dali_pipe import Dataset, InputError, SourceOptions
from dali_pipe.sources import text
from dali_pipe.sources.columns import MINED_COLUMNS
from tests.dali_pipe.reading import captions_of, read
from tests.samples import write_recordio, write_tar
from trainer.tasks.classes import read_classes

MEMBERS = {"0.jpg": "photo", "0.png": "mask", "0.txt": "cat", "0.cls": "3", "0.json": '{"alt": "dog", "kind": "k"}'}


@pytest.fixture
def warned(monkeypatch):
    """The messages since the last call."""
    messages, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("daliclip")
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.setLevel(logging.INFO)
    return lambda: "\n".join(messages.pop(0) for _ in list(messages))


@pytest.mark.parametrize("option", ["caption_column", "label_column", "media_column"])
@pytest.mark.parametrize("source", ["0.tar", "folder"])
def test_a_column_that_the_samples_lack_is_an_error(tmp_path, option, source):
    write_tar(tmp_path / "0.tar", MEMBERS)
    (tmp_path / "folder").mkdir()
    for name in ("0.jpg", "0.txt"):
        (tmp_path / "folder" / name).write_text("x")
    for _ in ("built", "from the cache"):
        with pytest.raises(InputError, match=f"{source}: .* lack .* --{option.replace('_', '-')} 'typo'.* 'txt'"):
            read(tmp_path / source, **{option: "typo"})


def test_columns_that_the_samples_have_are_used_without_a_word(tmp_path, warned):
    shard = write_tar(tmp_path / "0.tar", MEMBERS)
    ((texts, data),) = read(shard, caption_column="alt", label_column="kind", media_column="png", encoding="utf-8")
    assert (texts.captions, texts.labels, data) == (["dog"], ["k"], b"mask")
    ((texts, data),) = read(shard, caption_column="txt", label_column="cls")
    assert (texts.captions, texts.labels, data) == (["cat"], ["3"], b"photo")
    plain = write_tar(tmp_path / "1.tar", {name: MEMBERS[name] for name in ("0.jpg", "0.txt", "0.cls")})
    assert captions_of(plain, caption_column="none", caption_template="a {}", classes=tuple("wxy")) == [["a y"]]
    assert not warned()


def test_a_column_that_other_data_has_is_a_warning(tmp_path, tokenizer, warned):
    having = write_tar(tmp_path / "0.tar", MEMBERS)
    lacking, options = write_tar(tmp_path / "1.tar", {"0.jpg": "x", "0.txt": "y"}), SourceOptions(caption_column="alt")
    for sources, borrowed in (([having, lacking], False), (tmp_path, False)):
        Dataset(sources, tokenizer, options, borrowed_options=borrowed)
        assert "1 of its samples lack the field that --caption-column 'alt' names" in warned()


def test_every_idle_option_is_named(tmp_path, tokenizer, warned):
    source = write_recordio(tmp_path / "0.rec", [(tokenizer(["a"]), b"x")])
    for name in (
        field.name for field in dataclasses.fields(SourceOptions) if field.default is None and "class" not in field.name
    ):
        for _ in ("built", "from the cache"):
            if name in (*MINED_COLUMNS, "group_column"):  # going on without them would give other keys or positives
                with pytest.raises(InputError, match=f"lack the field that --{name.replace('_', '-')}"):
                    read(source, **{name: "utf-8"})
                continue
            read(source, **{name: "{} utf-8" if name == "caption_template" else "utf-8"})
            assert re.search(f"--{name.replace('_', '-')} '.*utf-8' has no effect on {source}", warned())
    (tmp_path / "a.jpg").write_bytes(b"x")
    (tmp_path / "t.csv").write_text("file,b,c\na.jpg,,cat\n")
    columns = {"media_column": "file", "caption_column": "b", "label_column": "c", "caption_template": "{}"}
    read(tmp_path / "t.csv", **columns, separator=",", encoding="ascii", media_root=str(tmp_path))
    assert not warned()


def test_class_folders_get_the_template_of_their_media(tmp_path, warned):
    for name in ("dog/1.jpg", "rain/1.wav"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(b"x")
    assert captions_of(tmp_path) == [["a photo of a dog."], ["This is a sound of rain."]]
    assert captions_of(tmp_path, caption_template="") == [[], []] and not warned()
    with pytest.raises(InputError, match="has no {} for the label"):
        read(tmp_path, caption_template="a {label}")


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff\ufffe"), max_size=30))
@example("ÀÉÎÕÜ")
@example("20°C")
def test_unicode_reads_back(content):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert text.decode(content.encode(encoding)) == content
    for encoding in ("utf-16-le", "utf-16-be"):
        latin = "a caption with no byte order mark: " + content
        assert text.decode(latin.encode(encoding)) == latin


@pytest.mark.parametrize("content", ["café", "it’s", "20°C", "½ × ¾", "Größe", "ação", "naïve – “quoted” … €5"])
def test_short_western_text_is_not_taken_for_utf16(content):
    with pytest.raises(UnicodeError):
        text.decode(content.encode("cp1252"))
    assert text.decode(content.encode("cp1252"), "cp1252") == content


def test_no_encoding_is_assumed(tmp_path, warned):
    (tmp_path / "a.jpg").write_bytes(b"x")
    (tmp_path / "t.csv").write_text("image,caption\na.jpg,café\n", "cp1252")
    write_tar(tmp_path / "0.tar", {"0.jpg": "x", "0.txt": "café".encode("cp1252")})
    for source in ("t.csv", "0.tar") * 2:
        with pytest.raises(InputError, match=f"{source}: .*is not Unicode.*--encoding"):
            read(tmp_path / source)
        assert captions_of(tmp_path / source, encoding="cp1251") == [["cafй"]] and not warned()
        with pytest.raises(InputError, match="--encoding hex: no such encoding"):
            read(tmp_path / source, encoding="hex")
    (tmp_path / "classes").write_text("café\nthé\n", "cp1252")
    assert read_classes(tmp_path / "classes", "cp1252") == ["café", "thé"]
    with pytest.raises(InputError, match="is not Unicode"):
        read_classes(tmp_path / "classes", None)


def test_the_first_line_that_is_not_unicode_is_named(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"x")
    head = b"image,caption\n" + b"a.jpg,plain\n" * 50
    (tmp_path / "mixed").write_bytes(head + "a.jpg,é\n".encode() + head + "a.jpg,é\n".encode("cp1252"))
    with pytest.raises(InputError, match="line 104 is not Unicode"):
        read(tmp_path / "mixed")
