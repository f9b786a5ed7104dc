import csv
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_pipe import Dataset, InputError, StorageError
from dali_pipe.index.reader import Reader
from dali_pipe.storage import fs
from tests.dali_pipe.reading import captions_of, read


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    (folder / "img").mkdir()
    for name in "ab":
        (folder / f"img/{name}.jpg").write_bytes(name.encode())
    return folder


def table(folder, content):
    path = folder / f"table-{len(list(folder.iterdir()))}"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


PLAIN = 'image,caption\nimg/a.jpg,"a café, open"\nimg/b.jpg,007\n'
SAME = {
    "plain": PLAIN,
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r"),
    "utf-16": PLAIN.encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode()),
    "semicolons": "sep=;\nFile Path;Text\nimg/a.jpg;a café, open\nimg/b.jpg;007\n",
    "open_clip": "filepath\ttitle\nimg/a.jpg\ta café, open\nimg/b.jpg\t007\n",
    "title and blanks": "My photos, 2024\n\n,\n" + PLAIN.replace("\nimg/b", "\n\n,\nimg/b") + ",,\n",
    "windows paths": PLAIN.replace("img/", ".\\img\\"),
    "drive": PLAIN.replace("img/", "C:\\Users\\me\\data\\img\\"),
    "no header": "img/a.jpg\ta café, open\nimg/b.jpg\t007\n",
    "spaces": 'image , caption\nimg/a.jpg , "a café, open" \nimg/b.jpg , 007\n',
    "pandas index": ',caption,image\n0,"a café, open",img/a.jpg\n1,007,img/b.jpg\n',
    "jsonl": '{"image": "img/a.jpg", "text": "a café, open"}\n\n{"image": "img/b.jpg", "text": ["007"]}',
    "json list": json.dumps(
        [{"file": "img/a.jpg", "caption": "a café, open"}, {"file": "img/b.jpg", "caption": "007"}], indent=1
    ),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_ways_of_saving_one_table(folder, content):
    assert [(texts.captions, data) for texts, data in read(table(folder, content))] == [
        (["a café, open"], b"a"),
        (["007"], b"b"),
    ]


cells = st.text(st.sampled_from("ab ,;|\t\"'\né猫=NA0"), min_size=1, max_size=12).filter(str.strip)


@given(
    st.lists(cells, min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_reads_back(folder, captions, separator, quoting):
    path = table(folder, "")
    with open(path, "w", newline="", encoding="utf-8") as file:
        rows = [("image", "caption"), *(("img/a.jpg", caption) for caption in captions)]
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    assert captions_of(path) == [[caption.strip()] for caption in captions]


@given(
    st.binary(max_size=80),
    st.sampled_from(
        [b"", b"image,caption\nimg/a.jpg,", b'{"image": ', b"[", b"\x1f\x8b", b"PAR1", b"\x0a\x23\xd7\xce"]
    ),
)
def test_garbage_is_read_or_refused_by_name(folder, garbage, start):
    path = table(folder, start + garbage)
    try:
        assert read(path)
    except InputError as error:
        assert str(path) in str(error)


def test_raw_tsv_keeps_stray_quotes(folder):
    content = 'image\tcaption\nimg/a.jpg\t"so it begins\nimg/b.jpg\tNA\nimg/a.jpg\tand ends"\n'
    assert captions_of(table(folder, content)) == [['"so it begins'], ["NA"], ['and ends"']]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,text,sentence\nimg/a.jpg,x,y\n", "'text' and 'sentence' could each be.*--caption-column"),
        ("bild,worte\nimg/a.jpg,x\n", "'bild', 'worte'.*--media-column"),
        ("image,worte\nimg/a.jpg,x\n", "no caption column.*--caption-column"),
        ("image,caption\nimg/a.jpg,x\nimg/b.jpg,a dog, running\n", "line 3 has 3 cells"),
        ('image,caption\nimg/a.jpg,"never closed\nimg/b.jpg,y\n', "line 2 has broken quoting"),
        ("image,caption\nimg/a.jpg,кошка на окне\n".encode("cp1251"), "line 2 is not Unicode.*--encoding"),
        ("image,caption\nelsewhere/a.jpg,x\n", "elsewhere/a.jpg.*--media-root"),
        ("image,caption\n", "no samples"),
        (b"PK\x03\x04\x14\0[Content_Types].xml", "Save the sheet as CSV"),
        ("<!DOCTYPE html><html>", "web page"),
    ],
)
def test_ambiguity_names_the_cause(folder, content, message):
    with pytest.raises(InputError, match=message):
        read(table(folder, content))


def test_flags_settle_ambiguity(folder):
    path = table(folder, "bild:eins:zwei\na.jpg:кошка:y\n".encode("cp1251"))
    options = {"media_column": "bild", "caption_column": "eins,zwei", "separator": ":", "encoding": "cp1251"}
    assert [(t.captions, data) for t, data in read(path, **options, media_root=str(folder / "img"))] == [
        (["кошка", "y"], b"a")
    ]


def test_paths_fall_back_to_the_working_directory(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    assert [data for _, data in read(table(tmp_path, PLAIN))] == [b"a", b"b"]


def test_a_broken_json_line_is_one_bad_sample(folder):
    rows = read(
        table(
            folder,
            '{"image": "img/a.jpg", "caption": "x"}\n{"image": "img/b\n{"image": "img/b.jpg", "caption": 1.50}\n',
        )
    )
    assert [(texts.key, texts.captions, data) for texts, data in rows] == [
        ("img/a.jpg", ["x"], b"a"),
        ("line 2", [], "not a valid JSON object"),
        ("img/b.jpg", ["1.50"], b"b"),
    ]


def test_equal_names_in_two_folders_are_two_images(tmp_path, tokenizer):
    for place in ("one", "two"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "a.jpg").write_text(place)
        (tmp_path / place / "metadata.csv").write_text("image,caption\na.jpg,x\n")
    dataset = Dataset(tmp_path, tokenizer)
    stored = Reader(dataset).read_range(0, 2)
    assert len({dataset.identities(n, part, entry)[0] for n, (part, entry, _) in enumerate(stored)}) == 2


def test_a_missing_file_is_a_bad_sample_but_a_missing_folder_is_an_outage(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(fs, "RETRY_PAUSES", ())
    (mount := tmp_path / "mount").mkdir()
    (mount / "a.jpg").write_text("a")
    reader = Reader(Dataset(table(mount, "image,caption\na.jpg,x\nb.jpg,y\n"), tokenizer))
    assert [data for *_, data in reader.read_range(0, 2)] == [b"a", "missing file"]
    mount.rename(tmp_path / "gone")
    with pytest.raises(StorageError, match="a.jpg"):
        reader.read_range(0, 1)


def test_rows_that_share_an_image_share_an_id_within_their_source_only(folder, tokenizer):
    path = table(folder, "image,caption\nimg/a.jpg,x\nimg/b.jpg,y\n./img/a.jpg,z\n")
    dataset = Dataset([path, path], tokenizer)
    ids = [dataset.identities(n, part, entry)[1] for n, (part, entry, _) in enumerate(Reader(dataset).read_range(0, 6))]
    assert ids[0] == ids[2] and ids[3] == ids[5] and len(set(ids)) == 4
