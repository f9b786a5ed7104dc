"""Keys repeat, files move and come back, and near copies are no copies."""

import csv
import io
import json
import os

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dali_pipe import Dataset
from tests.dali_pipe.reading import read
from tests.samples import encode, picture, write_rows, write_shard


def inspected(daliclip, *arguments):
    return [json.loads(line) for line in daliclip("inspect", *arguments, "--jsonl").out.splitlines()]


def verdicts(daliclip, source, output, *options):
    daliclip("curate", source, "--output", output, *options)
    return [row["keep"].lower() == "true" for row in csv.DictReader(output.open())]


@pytest.mark.parametrize("name", ["keep.parquet", "keep.csv"])
def test_verdicts_follow_their_shards(daliclip, tmp_path, name):
    for shard in range(3):
        images = [encode(picture(10 * shard + n, (48, 48) if (n + shard) % 3 else (16, 16))) for n in range(9)]
        write_shard(tmp_path / f"{shard}.tar", images)
    daliclip("curate", tmp_path / "*.tar", "--min-side", 32, "--output", tmp_path / name)
    (tmp_path / "2.tar").rename(tmp_path / "moved.tar")
    found = inspected(daliclip, tmp_path / "moved.tar", tmp_path / "1.tar", "--keys", tmp_path / name)
    assert [row["width"] for row in found] == [48] * 12


def test_two_folders_of_one_camera_stay_apart(daliclip, tiny_weights, tmp_path):
    for year in (2023, 2024):
        (tmp_path / str(year)).mkdir()
        (tmp_path / f"{year}/IMG_1.jpg").write_bytes(encode(picture(year)))
    model, file = ["--model", tiny_weights], tmp_path / "e.npz"
    daliclip("embed", *model, "--data", tmp_path / "2023", tmp_path / "2024", "--output", file)
    hits = daliclip("search", file, "--image", tmp_path / "2024/IMG_1.jpg", *model, "--json").json()
    assert [hit["key"] for hit in hits] == ["2024/IMG_1.jpg", "2023/IMG_1.jpg"]


def test_paths_that_would_merge_are_refused(daliclip, tmp_path):
    (tmp_path / "1.jpg").write_bytes(encode(picture(1)))
    table = write_rows(tmp_path, [{"image": f"/gone/{kind}/1.jpg", "caption": kind} for kind in ("cats", "dogs")])
    assert "--media-root" in daliclip("inspect", table, expect=2).err


def test_ids_need_no_header_or_extension(daliclip, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        (tmp_path / f"photos/{number}07.jpg").write_bytes(encode(picture(number)))
    (tmp_path / "ids.tsv").write_text("".join(f"{number}07\ta thing\n" for number in range(3)))
    assert len(inspected(daliclip, tmp_path / "ids.tsv", "--media-root", tmp_path / "photos")) == 3


def product(label):
    draw = ImageDraw.Draw(image := Image.new("RGB", (600, 400), "white"))
    draw.rectangle((100, 60, 500, 340), fill="navy")
    draw.text((200, 180), f"Vitamin {label} mg", fill="white", font_size=24)
    return image


def test_a_copy_is_confirmed_against_the_one_that_is_kept(daliclip, tmp_path):
    scene = picture(5, (700, 200))
    images = [
        product("B 100"),
        product("B 700"),
        product("B 100").resize((300, 200)),
        product("B 700").resize((900, 600)),
    ]
    rows = [{"image": encode(image), "caption": "pills" * (n < 3)} for n, image in enumerate(images)]
    pan = [{"image": encode(scene.crop((n, 0, n + 400, 200)), "PNG"), "caption": "a pan"} for n in range(0, 257, 4)]
    kept = verdicts(daliclip, write_rows(tmp_path, rows + pan), tmp_path / "keep.csv", "--deduplicate")
    assert kept[:4] == [True, True, False, False] and sum(kept[4:]) > 10


def test_files_that_were_away_come_back(daliclip, tmp_path):
    table = write_rows(tmp_path / "set", [{"image": encode(picture(n)), "caption": "a"} for n in range(6)])
    (tmp_path / "set/rows.csv-4.jpg").rename(tmp_path / "away")
    with pytest.MonkeyPatch.context() as patch:  # it leaves only after the cache's name is settled
        patch.setattr(Dataset, "media_stamp", lambda *_: "the same")
        assert sum(verdicts(daliclip, table, tmp_path / "keep.csv", "--min-side", 8)) == 5
        (tmp_path / "away").rename(tmp_path / "set/rows.csv-4.jpg")
        assert all(verdicts(daliclip, table, tmp_path / "keep.csv", "--min-side", 8))


def test_chmod_keeps_the_cached_rows(tokenizer, tmp_path):
    shard = write_shard(tmp_path / "0.tar", [encode(picture(n)) for n in range(3)])
    before = Dataset(shard, tokenizer).media_stamp()
    os.chmod(shard, 0o600)
    assert Dataset(shard, tokenizer).media_stamp() == before


def test_another_vocabulary_gives_other_tokens(tmp_path):
    shard, words = write_shard(tmp_path / "0.tar", [encode(picture(0))], first=7), {"7": 5}

    def tokenizer(texts):
        return np.array([[1, words.get(text[-1:], 3), 2, 0] for text in texts])

    for words["7"] in (5, 6):
        ((_, (entry,)),) = Dataset(shard, tokenizer).entries(0, 1)
        assert entry.tokens(0).tolist()[:3] == [1, words["7"], 2]


@pytest.mark.parametrize(("dtype", "black", "white"), [("u2", 0, 4095), ("f4", -30, 0)])
def test_deep_images_get_one_range(train, daliclip, tmp_path, dtype, black, white):
    rows = []
    for number in range(8):
        values = np.linspace(black, black + (white - black) * (number + 1) / 8, 32 * 32).reshape(32, 32)
        rows.append({"image": encode(Image.fromarray(values.astype(dtype)), "TIFF"), "caption": f"scan {number}"})
    table, given = write_rows(tmp_path / "set", rows), ["--pixel-range", black, white]
    assert "--pixel-range" in train(data=table, run="refused", expect=2).err
    daliclip("pack", table, "--output", tmp_path / "packed", *given)
    brightest = [np.asarray(Image.open(io.BytesIO(data))).max() for _, data in read(tmp_path / "packed")]
    assert brightest == pytest.approx([255 * (n + 1) / 8 for n in range(8)], abs=1)
    train(*given, data=table, steps=1)
    daliclip("embed", "--model", tmp_path / "run", "--data", table, "--output", tmp_path / "e.npz")
    query = ["--image", tmp_path / "set/rows.csv-3.jpg", "--model", tmp_path / "run", "--json"]
    assert daliclip("search", tmp_path / "e.npz", *query).json()[0]["key"] == "rows.csv-3.jpg"


def test_text_that_is_not_unicode_is_never_guessed(daliclip, tiny_weights, tmp_path):
    rows = [{"image": encode(picture(n)), "caption": "żółta łódź", "label": ("łódź", "żaba")[n]} for n in range(2)]
    table = write_rows(tmp_path, rows, encoding="cp1250")
    assert "--encoding" in daliclip("inspect", table, expect=2).err
    assert inspected(daliclip, table, "--encoding", "cp1250")[0]["captions"] == ["żółta łódź"]
    (tmp_path / "classes.txt").write_text("żaba\nłódź\n", "cp1250")
    arguments = ["--model", tiny_weights, "--classes", tmp_path / "classes.txt", "--json", "--data"]
    assert "--encoding" in daliclip("eval", *arguments, write_rows(tmp_path, rows, "plain.csv"), expect=2).err
    assert list(daliclip("eval", *arguments, table, "--encoding", "cp1250").json()["per_class"]) == ["żaba", "łódź"]


def test_conditions_compare_numbers_and_lists_as_such(daliclip, tmp_path):
    cells = [(1000, 900, 2**64 - 1, '["cat", "dog"]'), (90, 800, 2**64 - 2, '["cats"]'), ("?", "?", 1, "[]")]
    rows = [
        {"image": encode(picture(0)), "caption": "a"} | dict(zip(("w", "h", "hash", "pets"), own, strict=True))
        for own in cells
    ]
    table = write_rows(tmp_path, rows)
    assert "TRY_CAST" in daliclip("inspect", table, "--where", "w > h", expect=2).err
    for condition in ("TRY_CAST(w AS DOUBLE) > TRY_CAST(h AS DOUBLE)", f"hash = {2**64 - 1}", "'cat' IN pets"):
        assert [row["key"] for row in inspected(daliclip, table, "--where", condition)] == ["rows.csv-0.jpg"]


def test_verdicts_outlive_packing_and_a_files_absence(daliclip, tmp_path):
    rows = [{"image": encode(picture(n, (90, 90) if n < 2 else (20, 20))), "caption": "a"} for n in range(8)]
    table, keys = write_rows(tmp_path / "set", rows), ["--keys", tmp_path / "keep.csv"]
    assert all(verdicts(daliclip, table, keys[1], "--min-side", 8))
    daliclip("pack", table, "--output", tmp_path / "packed", "--shorter-side", 32)
    assert len(inspected(daliclip, tmp_path / "packed", *keys)) == 8
    (tmp_path / "set/rows.csv-4.jpg").rename(tmp_path / "away")
    assert len(inspected(daliclip, table, *keys)) == 7
    (tmp_path / "away").rename(tmp_path / "set/rows.csv-4.jpg")
    assert len(inspected(daliclip, table, *keys)) == 8


def test_a_hot_pixel_does_not_settle_the_range(daliclip, tmp_path):
    values = np.full((16, 16), 2000, "u2")
    values[0, 0] = 9000
    table = write_rows(tmp_path / "set", [{"image": encode(Image.fromarray(values), "TIFF"), "caption": "a"}])
    assert "--pixel-range" in daliclip("pack", table, "--output", tmp_path / "packed", expect=2).err


def test_a_list_of_keys_replaces_only_itself(daliclip, pairs, tmp_path):
    command = ["curate", pairs, "--min-side", 8, "--output", notes := tmp_path / "notes.txt"]
    daliclip(*command), daliclip(*command)
    notes.write_text("mine")
    assert "not known as an earlier output" in daliclip(*command, expect=2).err
