"""Layouts that data sets really have. A picture's bytes are its number here, so that each pairing is checked."""

import base64
import bz2
import io
import json
import lzma
import subprocess
import sys
import unicodedata
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dali_pipe import InputError
from dali_pipe.sources.splits import split_of_media, split_of_part
from tests.dali_pipe.reading import captions_of, read
from tests.samples import encode, picture, write_tar

A, B = "a red boat at sea", "two dogs on grass"
BOTH = [([A], b"0"), ([B], b"1")]


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, list | dict) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def pictures(pattern):
    return {pattern.format(number): str(number) for number in range(2)}


def zipped(files, compression):
    with zipfile.ZipFile(content := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def arrow(new):
    table = pa.table({"image": [b"0", b"1"], "text": [A, B], "vector": [[0.5], [1.5]]})
    with new(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def table(first, second):
    return f"image,caption\n{first},{A}\n{second},{B}\n"


TOP, PAIRS = pictures("{}.jpg"), pictures("{}.jpg") | {"0.txt": A, "1.txt": B}
COCO = {
    "images": [{"id": 0, "file_name": "0.jpg"}, {"id": "1", "file_name": "1.jpg"}],
    "annotations": [
        {"image_id": "0", "caption": A},
        {"image_id": 1, "caption": B},
        {"image_id": 1, "caption": "x", "is_rejected": True},
    ],
}
CHAT = [{"role": "user", "content": "<image> What is it?"}]
LAYOUTS = {
    "a caption file beside Images/": (
        pictures("Images/{}.jpg") | {"results.txt": table("0.jpg", "1.jpg"), "README.txt": "x"},
        "",
    ),
    "a nested table": (
        pictures("pics/{}.jpg") | {"text/Flickr.token.txt": f"pics/0.jpg#0\t{A}\npics/1.jpg#0\t{B}\n"},
        "",
    ),
    "COCO's folder": (
        pictures("val2017/{}.jpg")
        | {
            "annotations/captions_val2017.json": COCO,
            "annotations/instances_val2017.json": COCO | {"annotations": [{"bbox": []}]},
        },
        "",
    ),
    "a sibling folder": (pictures("img/x/{}.jpg") | {"texts/x/0.txt": A, "texts/x/1.txt": B}, ""),
    "latents": (PAIRS | {"0.npz": zipped({"latents.npy": "x"}, 0), "1_te.npz": zipped({"latents.npy": "x"}, 0)}, ""),
    "no extension": (pictures("images/{}.PNG") | {"t.csv": table(0, 1)}, "t.csv"),
    "numbers as ids": (TOP | {"t.json": [{"image_id": 0, "caption": A}, {"image_id": 1, "caption": B}]}, "t.json"),
    "another machine": (pictures("d/{}.jpg") | {"t.csv": table("/mnt/x/d/0.jpg", "/mnt/x/d/1.jpg")}, "t.csv"),
    "backslashes in COCO": (
        pictures("d/{}.jpg") | {"t.json": json.dumps(COCO).replace('name": "', 'name": "d\\\\')},
        "t.json",
    ),
    "accents": (
        {
            "caf\xe9/0.jpg": "0",
            unicodedata.normalize("NFD", "\xf1.jpg"): "1",
            "t.csv": table("cafe\u0301/0.jpg", "\xf1.jpg"),
        },
        "t.csv",
    ),
    "keyed by file": (TOP | {"t.json": {"0.jpg": {"caption": A}, "1.jpg": {"caption": [B]}}}, "t.json"),
    "keyed by id": (TOP | {"t.json": {"0": A, "1": B}}, "t.json"),
    "columns": (TOP | {"t.json": {"image": {"0": "0.jpg", "1": "1.jpg"}, "text": {"0": A, "1": B}}}, "t.json"),
    "under a key": (
        TOP
        | {"t.json": {"licenses": [{"id": 1}], "images": [{"file": "0.jpg", "text": A}, {"file": "1.jpg", "text": B}]}},
        "t.json",
    ),
    "messages": (
        TOP
        | {
            "t.json": [
                {
                    "images": [f"{n}.jpg"],
                    "messages": [*CHAT, {"role": "assistant", "content": [{"type": "text", "text": text}]}],
                }
                for n, text in enumerate((A, B))
            ]
        },
        "t.json",
    ),
    "a comment": (TOP | {"t.json": "# exported\n// twice\n" + json.dumps(COCO, indent=1)}, "t.json"),
    "no header": (TOP | {"t.csv": f"7,{A},0.jpg\n8,{B},1.jpg\n"}, "t.csv"),
    "spaces": (TOP | {"t.txt": f"0.jpg {A}\n\n1.jpg {B}\n"}, "t.txt"),
    "stored zip": ({"a.zip": zipped(PAIRS, zipfile.ZIP_STORED)}, ""),
    "deflated zip": ({"a.zip": zipped(PAIRS, zipfile.ZIP_DEFLATED)}, "a.zip"),
    "bzip2": (TOP | {"t.csv.bz2": bz2.compress(table("0.jpg", "1.jpg").encode(), 5)}, "t.csv.bz2"),
    "xz": (TOP | {"t.csv.xz": lzma.compress(table("0.jpg", "1.jpg").encode())}, "t.csv.xz"),
    "an Arrow file": ({"t.feather": arrow(pa.ipc.new_file)}, "t.feather"),
    "an Arrow stream": ({"data-0.arrow": arrow(pa.ipc.new_stream), "state.json": {}}, ""),
    "split folders": (
        {f"train/{name}": own for name, own in PAIRS.items()} | {"test/2.jpg": "2", "test/2.txt": "x"},
        "#train",
    ),
    "split tables": (
        TOP | {"a_val.csv": table("0.jpg", "1.jpg"), "a_train.csv": table("1.jpg", "0.jpg")},
        "#validation",
    ),
    "split keys": (
        TOP
        | {
            "t.json": {
                "train": [{"image": "0.jpg", "text": A}],
                "val": [{"image": "1.jpg", "text": B}],
                "test": [{"image": "1.jpg", "text": A}],
            }
        },
        "t.json#train,val",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_pairs(tmp_path, name):
    files, source = LAYOUTS[name]
    assert [(texts.captions, data) for texts, data in read(f"{put(tmp_path, files)}/{source}")] == BOTH


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"a.tar.zst": b"\x28\xb5\x2f\xfd" + bytes(99)}, "", "zstd -d"),
        ({"a.h5": b"\x89HDF\r\n" + bytes(99)}, "", "HDF5"),
        ({"a.zip": zipped(TOP | {"captions.txt": "x"}, 0)}, "a.zip", "captions.txt.*Unpack"),
        ({"a.zip": zipped(PAIRS, 0)[:-9]}, "a.zip", "zip archive"),
        (TOP | {"t.csv": "0.jpg,cat,red\n"}, "t.csv", "no header row"),
        (
            pictures("cat/{}.jpg") | {"x/captions.xlsx": zipped({"[Content_Types].xml": ""}, 0)},
            "",
            "captions.xlsx.*CSV",
        ),
        (
            pictures("a/{}.jpg") | pictures("b/{}.jpg") | {"t.csv": table("0.jpg", "1.jpg")},
            "t.csv",
            "could be in.*--media-root",
        ),
        (TOP | {"t.csv": table("0.jpg", "1.jpg")}, "t.csv#train", "has no splits"),
        (TOP | {"t.csv": "image,caption,split\n0.jpg,x,train\n1.jpg,y,test\n"}, "t.csv#val", "splits test, train"),
        ({}, "pipe:aws s3 cp s3://b/{0..9}.tar -", r"Give s3://b/\{0..9}.tar$"),
    ],
)
def test_what_is_not_read_is_refused_by_name(tmp_path, files, source, message):
    with pytest.raises(InputError, match=message):
        read(source if source.startswith("pipe") else f"{put(tmp_path, files)}/{source}")


def test_base64_and_labels(tmp_path):
    jpeg = encode(picture(0))
    cells = [base64.urlsafe_b64encode(jpeg).decode(), f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"]
    put(tmp_path, {"t.tsv": "".join(f"{cell}\t{A}\n" for cell in cells), "list.txt": "0.jpg 3\n1.jpg 10\n"} | TOP)
    assert [data for _, data in read(tmp_path / "t.tsv")] == [jpeg] * 2
    assert [(texts.labels, texts.captions) for texts, _ in read(tmp_path / "list.txt")] == [(["3"], []), (["10"], [])]


def test_folder_names_become_captions_only_where_they_are_classes(tmp_path):
    classes = pictures("train/{}.jpg") | pictures("bus/{}.jpg") | {"bus/0.json": {"takenAt": 1}, "words.txt": "bus"}
    assert (
        captions_of(put(tmp_path / "vehicles", classes)) == [["a photo of a bus."]] * 2 + [["a photo of a train."]] * 2
    )
    assert captions_of(put(tmp_path / "bare", pictures("Images/{}.jpg"))) == [[], []]
    boxes = pictures("images/{}.jpg") | {"labels/0.txt": "0 0.5 0.5 1 1"}
    assert captions_of(put(tmp_path / "boxes", boxes)) == [[], []]


def test_clip_benchmarks_notes_are_read_and_followed(tmp_path):
    put(tmp_path, {"classnames.txt": "cat\ndog\n", "test/nshards.txt": "1"})
    write_tar(tmp_path / "test/0.tar", {"0.jpg": "0", "0.cls": "1", "0.txt": "one\ntwo"})
    assert [(texts.labels, texts.captions) for texts, _ in read(tmp_path / "test")] == [(["dog"], ["one\ntwo"])]
    put(tmp_path, {"classnames.txt": "cat\nowl\n", "dataset_type.txt": "retrieval\n"})
    assert [(texts.labels, texts.captions) for texts, _ in read(tmp_path / "test")] == [(["owl"], ["one", "two"])]


@pytest.mark.parametrize("where", ["names", "folders", "fields"])
def test_held_out_shards_never_train_unasked(train, daliclip, tmp_path, where):
    for split, numbers in (("train", range(8)), ("test", range(8, 10))):
        name = {"names": f"{split}-000.tar", "folders": f"{split}/0.tar", "fields": f"{numbers[0]}.tar"}[where]
        fields = json.dumps({"caption": split} | ({"split": split} if where == "fields" else {}))
        put(tmp_path / "set", {name: ""})
        write_tar(
            tmp_path / "set" / name,
            [own for n in numbers for own in ((f"{n}.jpg", encode(picture(n))), (f"{n}.json", fields))],
        )
    assert "holds the splits test, train" in train(data=tmp_path / "set", expect=2).err
    assert "holds the splits test, train" in daliclip("inspect", tmp_path / "set").out
    assert captions_of(f"{tmp_path}/set#train") == [["train"]] * 8 and len(read(f"{tmp_path}/set#all")) == 10
    assert "data: 2 samples" in train(data=f"{tmp_path}/set#test", steps=1).err


@given(
    st.sampled_from(["train", "val", "test"]),
    st.sampled_from(["", "2017", "_images", "-01"]),
    st.from_regex(r"[a-c]{1,5}", fullmatch=True),
)
def test_a_split_is_a_whole_word(split, ending, word):
    assert split_of_media(f"{split}{ending}/{word}/1.jpg") == split_of_part(f"x/{word}_{split}{ending}.csv") == split
    assert split_of_media(f"{split}_{word}/{split}_{word}.jpg") is split_of_part(f"{word}{split}.csv") is None


def test_what_is_passed_over_is_reported(daliclip, tmp_path):
    scan = encode(Image.fromarray(np.full((8, 8), 4000, np.uint16)), "PNG")
    put(tmp_path, {"a.png": scan, "a.txt": A, "b.heic": b"\0\0\0\x18ftypheic" + bytes(50), "b.txt": B, "c.dcm": "x"})
    said = daliclip("inspect", tmp_path, expect=2).err
    assert "--pixel-range" in said and "HEIC" in said and "Not used: c.dcm" in said


def test_the_reference_layouts(shared, daliclip, tmp_path, monkeypatch):
    subprocess.run([sys.executable, shared / "make_layouts.py", tmp_path], check=True)
    refused = {"chinese_clip_pair", "zip_beside_metadata", "twelve_bit_scans"}
    for case in sorted(tmp_path.iterdir()):
        expected = json.loads((case / "expected.json").read_text())
        monkeypatch.chdir(case)
        result = daliclip(
            "inspect", expected["source"], "--jsonl", *expected["flags"], expect=2 * (case.name in refused)
        )
        found = sorted(json.loads(line)["captions"] for line in result.out.splitlines())
        assert found == expected["captions"] or any(
            word in result.err for word in expected.get("or_message", ["--pixel-range"])
        ), case.name


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("order", [1, -1])
def test_a_line_break_in_the_first_row_of_a_table_without_a_header(tmp_path, separator, order):
    rows = ('"a red\ndisc"', "0.jpg"), ("a blue disc", "1.jpg")
    text = "".join(separator.join(row[::order]) + "\n" for row in rows)
    found = read(f"{put(tmp_path, TOP | {'t.csv': text})}/t.csv")
    assert [texts.captions for texts, _ in found] == [["a red\ndisc"], ["a blue disc"]]
