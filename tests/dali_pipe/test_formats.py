import io
import json
import os
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dali_pipe import Dataset, ImageTransform, InputError, Loader
from dali_pipe.index.reader import Reader
from dali_pipe.index.tokens import TokenCodec
from tests.dali_pipe.reading import captions_of, read
from tests.samples import RECORDIO_MAGIC, encode, picture, write_recordio, write_shard, write_tar

JPEG = encode(picture(0))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_names_and_orders(tmp_path, format, mode):
    long = "d" * 90 + "/" + "n" * 60
    members = [
        ("./b b.TXT", "spaced"), (f"{long}.jpg", "1"), ("._b b.JPG", "litter"), ("v1.2.jpg", "2"), ("v1.3.jpg", "3"),
        ("猫.png", "4"), ("./b b.JPG", "0"), ("v1.3.txt", "three"), ("v1.2.txt", "two"), (f"{long}.txt", "long"),
        ("猫.json", '{"caption": "cat", "url": "x"}'), ("猫.cls", "7\n"), ("k.jpg", "5"), ("k.seg.png", "mask"),
        ("k.caption.txt", "field"), ("k.npy", "ignored"),
    ]  # fmt: skip
    rows = read(write_tar(tmp_path / "shard.bin", members, mode, format))
    assert [(texts.key, texts.captions, texts.labels, data) for texts, data in rows] == [
        ("b b", ["spaced"], [], b"0"),
        (long, ["long"], [], b"1"),
        ("v1.2", ["two"], [], b"2"),
        ("v1.3", ["three"], [], b"3"),
        ("猫", ["cat"], ["7"], b"4"),
        ("k", ["field"], [], b"5"),
    ]


def test_img2dataset_folder_with_one_key_in_two_shards(tmp_path):
    for number in range(2):
        write_tar(
            tmp_path / f"{number:05d}.tar", {"0.jpg": JPEG, "0.txt": f"in {number}", "0.json": '{"alt": "other"}'}
        )
        pq.write_table(pa.table({"url": ["x"], "caption": ["y"]}), tmp_path / f"{number:05d}.parquet")
        (tmp_path / f"{number:05d}_stats.json").write_text("{}")
    for source in (tmp_path, tmp_path / "*", tmp_path / "{00000..00001}.tar"):
        assert captions_of(source) == [["in 0"], ["in 1"]]
    assert captions_of(tmp_path, caption_column="alt") == [["other"], ["other"]]


def test_shards_under_any_name_are_found_in_a_folder(tmp_path):
    for number, name in enumerate(["0.tar", "1", "2.shard"]):
        write_shard(tmp_path / name, [JPEG], number)
    (tmp_path / "LICENSE").write_text("MIT")
    assert captions_of(tmp_path) == captions_of(tmp_path / "*") == [[f"picture {number}"] for number in range(3)]


def test_concatenated_tars_are_read_to_the_end(tmp_path):
    parts = [write_shard(tmp_path / f"{number}.tar", [JPEG], number).read_bytes() for number in range(2)]
    (tmp_path / "both").write_bytes(b"".join(parts))
    assert captions_of(tmp_path / "both") == [["picture 0"], ["picture 1"]]


def test_all_faulty_shards_are_reported_together(tmp_path):
    whole = write_shard(tmp_path / "0.tar", [JPEG] * 4).read_bytes()
    boundary = tarfile.open(fileobj=io.BytesIO(whole)).getmembers()[4].offset  # noqa: SIM115
    zipped = write_tar(tmp_path / "5.tar", {"0.jpg": os.urandom(9000), "0.txt": "x"}, "w:gz").read_bytes()
    for number, content in {2: b"", 3: whole[:700], 4: whole[:boundary], 5: zipped[:5000]}.items():
        (tmp_path / f"{number}.tar").write_bytes(content)
    with pytest.raises(InputError) as refusal:
        read(tmp_path / "{0..5}.tar")
    lines = dict(
        line.strip().removeprefix(f"{tmp_path}/").split(": ", 1) for line in str(refusal.value).splitlines()[1:]
    )
    assert sorted(lines) == [f"{number}.tar" for number in range(1, 6)]
    assert "no such file" in lines["1.tar"] and "empty" in lines["2.tar"]
    assert all("cut short" in lines[f"{number}.tar"] for number in (3, 4, 5))


@given(
    st.lists(
        st.lists(st.sampled_from([RECORDIO_MAGIC, b"abcd", b"x"]), max_size=6).map(b"".join), min_size=1, max_size=4
    )
)
def test_recordio_joins_parts(tmp_path_factory, tokenizer, payloads):
    records = [(tokenizer(["wow!!! ok", "second"][: 1 + number % 2]), data) for number, data in enumerate(payloads)]
    rows = read(write_recordio(tmp_path_factory.mktemp("rec") / "data.rec", records))
    assert [data for _, data in rows] == payloads
    assert [len(texts.captions) for texts, _ in rows] == [1 + number % 2 for number in range(len(payloads))]


def test_recordio_agrees_with_dalis_reader(tmp_path, tokenizer):
    from nvidia.dali import Pipeline, fn

    path = write_recordio(tmp_path / "d.rec", [(tokenizer(["a", "b", "c"]), b"abcd" + RECORDIO_MAGIC + JPEG)] * 2)
    with (pipeline := Pipeline(1, 1, None)):
        pipeline.set_outputs(*fn.readers.mxnet(path=str(path), index_path=str(path.with_suffix(".idx"))))
    theirs = np.array(pipeline.run()[0][0]).tobytes()
    path.with_suffix(".idx").unlink()
    assert [(texts.captions, data) for texts, data in read(path)] == [(["a", "b", "c"], theirs)] * 2
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="cut short"):
        read(path)


def arrays(tokenizer):
    tokens = tokenizer(["a", "b c", "d"]).numpy()
    tokens[1, 1] = 0  # a real "!"
    images = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)
    return {"images": images, "tokens": tokens, "pair_ids": np.array([-5, 2**62, -5])}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_reaches_the_model_as_stored(tmp_path, tokenizer, save):
    stored = arrays(tokenizer)
    save(tmp_path / "train.npz", **stored, protocol=np.array([{"never": "unpickled"}]))
    (batch,) = Loader(Dataset(tmp_path / "train.npz", tokenizer), 4, ImageTransform(8), train=False, device="cpu")
    assert np.array_equal(batch.media, stored["images"]) and np.array_equal(batch.tokens, stored["tokens"])
    assert batch.lengths.tolist() == [3, 4, 3] and batch.pair_ids[0] == batch.pair_ids[2] != batch.pair_ids[1]


def test_npz_mixes_with_encoded_images(tmp_path, tokenizer, pairs):
    stored = arrays(tokenizer)
    np.savez(tmp_path / "train.npz", **stored)
    dataset = Dataset([tmp_path / "train.npz", pairs], tokenizer)
    batch = next(iter(Loader(dataset, 16, ImageTransform(8), weights=[1, 1], device="cpu")))
    rows = np.flatnonzero(batch.samples < 3)
    assert len(rows) == 8 and np.array_equal(batch.media[rows], stored["images"][batch.samples[rows]])
    with pytest.raises(InputError, match=r"shape \[3, 8, 8\], but the model takes \[3, 224, 224\]"):
        Loader(dataset, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a.pop("pair_ids"), "no pair_ids"),
        (lambda a: a.update(pair_ids=np.array([{}, {}, {}])), "pair_ids must be integers"),
        (lambda a: a.update(images=a["images"][:2]), "differ in length"),
        (lambda a: a.update(images=a["images"].astype(np.uint8)), "images must be floats"),
        (lambda a: a["tokens"].__setitem__((2, 0), 101), "sample 2: .*start with 101"),
        (lambda a: a["tokens"].__setitem__((0, 1), 60_000), "outside the vocabulary"),
        (lambda a: a["tokens"].__setitem__((0, 2), 5), "lack the end token"),
        (lambda a: a["tokens"].__setitem__((0, 9), 5), "after the end token"),
    ],
)
def test_npz_is_validated(tmp_path, tokenizer, change, message):
    stored = arrays(tokenizer)
    change(stored)
    np.savez(tmp_path / "train.npz", **stored)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "train.npz")


def test_class_folders_and_templates(tmp_path):
    for name in ("sea_lion/1.JPG", "cat/2.png", "cat/.hidden.jpg", "cat/._2.png", "__MACOSX/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(JPEG)
    assert [(t.labels, t.captions) for t, _ in read(tmp_path)] == [
        (["cat"], ["a photo of a cat."]),
        (["sea_lion"], ["a photo of a sea lion."]),
    ]
    assert captions_of(tmp_path, caption_template="{} {x}") == [["cat {x}"], ["sea lion {x}"]]


def test_an_end_token_that_also_pads_is_kept():
    codec = TokenCodec(lambda texts: np.array([[1, *[5] * len(text[:2]), 9, 9, 9][:4] for text in texts]))
    assert codec.encode(["", "a", "abcdef"]) == [[1, 9], [1, 5, 9], [1, 5, 5, 9]]


def test_a_folder_with_several_tables_asks_which(shared):
    with pytest.raises(InputError, match="test.jsonl, train.jsonl, val.jsonl"):
        read(shared / "data/ucm")


def write_everywhere(folder, rows, tokenizer):
    """`rows` are (file name, bytes, captions). Returns a source for each format."""
    for place in ("coco/val2017", "beside", "hub"):
        (folder / place).mkdir(parents=True)
        for name, data, texts in rows:
            (folder / place / name).write_bytes(data)
            if place == "beside":
                (folder / place / name).with_suffix(".txt").write_text("\n".join(texts))
    flat = [(name, text) for name, _, texts in rows for text in texts]
    (folder / "hub/metadata.jsonl").write_text(
        "\n".join(json.dumps({"file_name": name, "text": text}) for name, text in flat)
    )
    (folder / "table.csv").write_text("image,caption\n" + "\n".join(f'hub/{name},"{text}"' for name, text in flat))
    (folder / "coco/annotations").mkdir()
    coco = {
        "images": [{"id": name, "file_name": name} for name, _, _ in rows],
        "annotations": [{"image_id": name, "caption": text} for name, text in flat],
    }
    (folder / "coco/annotations/captions_val2017.json").write_text(json.dumps(coco))
    karpathy = [
        {"filepath": "val2017", "filename": n, "split": "test", "sentences": [{"raw": t} for t in ts]}
        for n, _, ts in rows
    ]
    (folder / "coco/dataset.json").write_text(json.dumps({"images": [*karpathy, karpathy[0] | {"split": "train"}]}))
    hub_table = pa.table(
        {"image": [{"bytes": data, "path": name} for name, data, _ in rows], "captions": [row[2] for row in rows]}
    )
    pq.write_table(hub_table, folder / "data.parquet", row_group_size=50)
    members = [
        item
        for name, data, texts in rows
        for item in ((name, data), (f"{name[:-4]}.json", json.dumps({"text": texts})))
    ]
    write_tar(folder / "data.tar", members)
    write_recordio(folder / "data.rec", [(tokenizer(texts), data) for _, data, texts in rows])
    names = "beside hub table.csv coco/annotations/captions_val2017.json coco/dataset.json#test "
    names += "data.parquet data.tar data.rec"
    return [folder / name for name in names.split()]


def pairs_in(source, tokenizer):
    dataset = Dataset(source, tokenizer)
    stored = Reader(dataset).read_range(0, len(dataset))
    return sorted(
        (bytes(data), entry.tokens(n).tolist()) for _, entry, data in stored for n in range(entry.caption_count)
    )


def test_ucm_gives_the_same_pairs_in_every_format(shared, tmp_path, tokenizer, daliclip):
    source = shared / "data/ucm/val.jsonl"
    records = [json.loads(line) for line in source.read_text().splitlines()]
    rows = [(os.path.basename(r["image"]), (source.parent / r["image"]).read_bytes(), r["captions"]) for r in records]
    expected = sorted((data, [49406, *tokenizer.encode(text), 49407]) for _, data, texts in rows for text in texts)
    daliclip("pack", source, "--output", tmp_path / "packed", "--shard-size", 64)
    for other in (source, tmp_path / "packed", *write_everywhere(tmp_path, rows, tokenizer)):
        assert pairs_in(other, tokenizer) == expected, other
    with pytest.raises(InputError, match="splits test, train"):
        read(tmp_path / "coco/dataset.json")

    pixels = np.stack(
        [np.asarray(Image.open(io.BytesIO(data)).resize((16, 16)), "f4").transpose(2, 0, 1) for _, data, _ in rows]
    )
    tokens = tokenizer([text for _, _, texts in rows for text in texts]).numpy()
    np.savez(tmp_path / "data.npz", images=pixels.repeat(5, 0), tokens=tokens, pair_ids=np.arange(len(tokens)) // 5)
    as_floats = {data: image.tobytes() for (_, data, _), image in zip(rows, pixels, strict=True)}
    assert pairs_in(tmp_path / "data.npz", tokenizer) == sorted((as_floats[data], ids) for data, ids in expected)


def test_hugging_face_class_names(tmp_path):
    features = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pa.table(
        {"image": [{"bytes": JPEG, "path": None}] * 2, "label": [1, 0]}, metadata={"huggingface": json.dumps(features)}
    )
    pq.write_table(table, tmp_path / "train-00000-of-00001.parquet")
    assert captions_of(tmp_path, caption_template="a {}") == [["a dog"], ["a cat"]]
