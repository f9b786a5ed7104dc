"""A set's classes, lists of them as they are published, and sets' descriptions."""

import json

import numpy as np
import open_clip
import pytest
from hypothesis import given
from hypothesis import strategies as st
from timm.data import ImageNetInfo

from dali_pipe import Dataset, InputError, Selection, SourceOptions, select
from dali_pipe.sources.class_lists import read_class_list
from dali_pipe.sources.class_names import distinct_labels
from dali_pipe.sources.classes import settle_classes
from dali_pipe.sources.record import Declared
from dali_pipe.sources.sets import DescribedSet, described, from_mapping
from tests.dali_pipe.reading import captions_of, read
from tests.published import write_published
from tests.samples import write_tar
from tests.teams import on_ranks

SYNSETS = ["n01440764", "n01443537", "n01484850"]


def folders(root, names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "0.jpg").write_text(name)
    return root


def words_of(labels, content, tmp_path, name="classes.txt"):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    classes = settle_classes(sorted(labels), Declared(), read_class_list(str(tmp_path / name)), name)
    return [classes.words_by_label().get(label) for label in labels]


@pytest.mark.parametrize(
    ("labels", "content", "name"),
    [
        ("012", "cat\ndog\nsea lion\n", "a.txt"),
        ("123", "cat\ndog\nsea lion\n", "a.txt"),
        (["000", "001", "002"], ["cat", "dog", "sea_lion"], "a.json"),
        ("012", {"2": "sea lion", "0": "cat", "1": "dog"}, "a.json"),
        ("012", {"sea lion": 2, "cat": 0, "dog": 1}, "a.json"),
        ("012", {"id2label": {"0": "cat", "1": "dog", "2": "sea lion"}, "width": 3}, "a.json"),
        ("012", {"0": [SYNSETS[0], "cat"], "1": [SYNSETS[1], "dog"], "2": [SYNSETS[2], "sea_lion"]}, "a.json"),
        ("357", [{"id": 7, "name": "sea lion"}, {"id": 3, "name": "cat"}, {"id": 5, "name": "dog"}], "a.json"),
        ("012", "ClassId,SignName\n2,sea lion\n0,cat\n1,dog\n", "a.csv"),
        ("012", "name\ncat\ndog\nsea lion\n", "a.csv"),
        ("012", "\ufefflabel;index\r\ndog;1\r\ncat;0\r\nsea lion;2\r\n", "a.csv"),
        (["/m/a", "/m/b", "/m/c"], 'index,mid,display_name\n0,/m/a,cat\n1,/m/b,dog\n2,/m/c,"sea lion"', "a.csv"),
        ("012", {"cat": "0", "sea lion": "2", "dog": "1"}, "a.json"),
        ("012", "path: ../a\nnames:\n  0: cat\n  1: dog\n  2: sea lion", "a.yaml"),
        ("012", ",class_id,name\n0,2,sea lion\n1,0,cat\n2,1,dog", "a.csv"),
        (["/m/a", "/m/b", "/m/c"], "LabelName,DisplayName\n/m/a,cat\n/m/b,dog\n/m/c,sea lion", "a.csv"),
        ("125", "1 cat\n2 dog\n5 sea lion", "a.txt"),
        ("123", "1 001.cat\n2 002.dog\n3 003.sea_lion", "a.txt"),
        ("123", "001 - cat\n002 - dog\n003 - sea lion", "a.txt"),
        ("012", "/c/cat 0\n/d/dog 1\n/s/sea/lion 2", "a.txt"),
        (["cat", "dog", "sea lion"], "/s/sea/lion\n/c/cat\n/d/dog", "a.txt"),
        ("123", f"{SYNSETS[0]} 3 sea_lion\n{SYNSETS[1]} 1 cat\n{SYNSETS[2]} 2 dog", "a.txt"),
        ("123", "2 dog\n1 cat\n3 sea lion\n", "a.txt"),
        (SYNSETS, f"{SYNSETS[2]} sea lion, seal\n{SYNSETS[0]} cat, Felis\n{SYNSETS[1]} dog", "a.txt"),
        (SYNSETS, "cat\ndog\nsea lion\n", "a.txt"),
        (["Cat", "dog", "sea_lion"], "sea lion\ndog\ncat\nowl\n", "a.txt"),
    ],
)
def test_class_lists_as_published(tmp_path, labels, content, name):
    assert words_of(labels, content, tmp_path, name) == ["cat", "dog", "sea lion"]


@given(st.permutations(["cat", "dog", "owl", "sea lion", "7 up"]), st.integers(0, 1), st.sampled_from(", \t"))
def test_numbered_lines_mean_the_same_in_any_order(tmp_path_factory, names, first, separator):
    lines = sorted(
        (f"{number}{separator}{name}" for number, name in enumerate(names, first)), key=lambda line: line[2:]
    )
    labels = [str(number + first) for number in range(5)]
    assert words_of(labels, "\n".join(lines), tmp_path_factory.mktemp("list")) == names


def test_numbers_that_belong_to_the_names_stay(tmp_path):
    assert words_of("012", "1 euro\n2 euro\n3 euro", tmp_path) == ["1 euro", "2 euro", "3 euro"]
    assert words_of("71", "\n".join("0123456789"), tmp_path) == ["7", "1"]


@pytest.mark.parametrize(
    ("labels", "content", "message"),
    [
        ("12", "a\nb\nc", "from 0 or from 1"),
        ("01", "background\na\nb", "which label 'background' has"),
        ("03", "a\nb\nc", "names 3 classes, but the labels go from 0 to 3"),
        ("123", {"0": "a", "1": "b", "2": "c"}, "counts its classes from 0"),
    ],
)
def test_numbers_that_may_mean_other_classes_are_refused(tmp_path, labels, content, message):
    with pytest.raises(InputError, match=f"classes.txt: .*{message}"):
        words_of(labels, content, tmp_path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (SYNSETS[:2], ["tench", "goldfish"]),
        (["n02085620-Chihuahua", "n02085782-Japanese_spaniel"], ["Chihuahua", "Japanese spaniel"]),
        (["001 - Dog bark", "002 - Rain"], ["Dog bark", "Rain"]),
        (["001.Black_footed_Albatross", "002.ak47"], ["Black footed Albatross", "ak47"]),
        (["707-320", "737-200", "747"], ["707-320", "737-200", "747"]),
        (["a/abbey", "c/church/indoor", "m/market/indoor"], ["abbey", "church indoor", "market indoor"]),
        (["art/dog", "photo/dog"], ["dog", "dog"]),
    ],
)
def test_class_folders_are_captioned_in_words(tmp_path, names, words):
    assert captions_of(folders(tmp_path, names)) == [[f"a photo of a {word}."] for word in words]


def test_numbers_become_captions_only_through_names(tmp_path, tokenizer):
    data, names = folders(tmp_path / "set", "01"), tmp_path / "names.txt"
    write_tar(tmp_path / "0.tar", {"a.jpg": "x", "a.cls": "1", "b.jpg": "y", "b.cls": "0"})
    assert captions_of(data) == [[], []] and captions_of(data, caption_template="a {}") == [["a 0"], ["a 1"]]
    for first in ("cat", "owl", "cat"):
        names.write_text(f"{first}\ndog")
        assert captions_of(data, classes=str(names), caption_template="{}") == [[first], ["dog"]]
        assert captions_of(tmp_path / "0.tar", classes=str(names), caption_template="{}") == [["dog"], [first]]
    options = SourceOptions(classes=str(names), caption_template="{}")
    checked, other_rank = on_ranks(2, lambda team: Dataset(data, tokenizer, options, team=team))
    assert not other_rank.understood and other_rank.index_of(other_rank.parts[0]) == checked.index_of(checked.parts[0])


def test_imagenet_has_its_names_and_prompts(tmp_path, tokenizer):
    by_synset = Dataset(folders(tmp_path / "val", SYNSETS), tokenizer).classes()
    by_number = Dataset(folders(tmp_path / "v2", ["0", "657", "744"]), tokenizer, SourceOptions(classes="imagenet"))
    prompts = tuple(template("{}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES)
    assert by_synset.templates == by_number.classes().templates == prompts
    assert by_number.classes().words == tuple(open_clip.IMAGENET_CLASSNAMES)
    assert by_number.classes().column_of == {"0": 0, "657": 657, "744": 744}  # the last two are both missiles


def test_imagenets_other_names_go_by_their_order(tmp_path):
    info = ImageNetInfo()
    synsets, synonyms, in_order = info.label_names(), info.label_descriptions(), list(range(1000))
    for names in (synonyms, [name.split(",")[0] for name in synonyms]):
        assert list(settle_classes(synsets, Declared(), read_class_list(names), "").column_of.values()) == in_order
    labels = distinct_labels(synonyms)
    for listed in ([], read_class_list("imagenet")):
        classes = settle_classes(sorted(labels), Declared(synonyms), listed, "")
        assert [classes.column_of[label] for label in labels] == in_order and len(classes.templates) == 80
        assert classes.words == tuple(open_clip.IMAGENET_CLASSNAMES)
    with pytest.raises(InputError, match="not in the set's order"):
        settle_classes(synsets, Declared(), read_class_list(sorted(synonyms)), "")


def test_a_list_for_other_data_leaves_a_sets_own_names(tmp_path, tokenizer):
    data, options = write_published(tmp_path, ["red", "blue"], [0, 1]) / "test", SourceOptions(classes=("rot", "blau"))
    assert Dataset(data, tokenizer, options).classes().words == ("rot", "blau")
    assert Dataset(data, tokenizer, options, borrowed_options=True).classes().words == ("red", "blue")


def test_classes_outlive_a_selection_and_packing(tmp_path, tokenizer, daliclip):
    data = write_published(tmp_path / "set", ["red", "owl", "red", "unseen"], [2, 1, 0], ["{c}!"]) / "test"
    whole = Dataset(data, tokenizer)
    classes = whole.classes()
    assert (classes.words, classes.templates) == (("red", "owl", "red", "unseen"), ("{}!",))
    assert [classes.column_of[texts.labels[0]] for texts, _ in read(data)] == [2, 1, 0]
    assert select(whole, Selection(max_samples=1), tokenizer).classes() == classes
    daliclip("pack", data, "--output", tmp_path / "packed", "--workers", 1)
    assert Dataset(tmp_path / "packed", tokenizer).classes() == classes


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("a|b", ["a", "b"]),
        ("Men | Shoes", ["Men | Shoes"]),
        ("3 7", ["3", "7"]),
        ('"[0, 1, 1, 0]"', ["1", "2"]),
        (f"{SYNSETS[0]} 1 2 3 4 " * 2, SYNSETS[:1]),
    ],
)
def test_several_labels_in_a_cell(tmp_path, cell, labels):
    (tmp_path / "a.jpg").write_text("x")
    (tmp_path / "t.csv").write_text(f"image,label\na.jpg,{cell}\n")
    assert read(tmp_path / "t.csv")[0][0].labels == labels


def test_coop_files_and_synset_lists(tmp_path, tokenizer):
    folders(tmp_path / "images", "ab")
    splits = {"train": [["a/0.jpg", 1, "owl"]], "test": [["b/0.jpg", 0, "sea lion"]]}
    (tmp_path / "split_zhou.json").write_text(json.dumps(splits))
    test = Dataset(f"{tmp_path}/split_zhou.json#test", tokenizer)
    assert (len(test), test.labels(), test.classes().words) == (1, ["sea lion"], ("sea lion", "owl"))
    (tmp_path / "map.txt").write_text(f"images/a/0.jpg {SYNSETS[1]}\n")
    assert Dataset(tmp_path / "map.txt", tokenizer).classes().words == ("goldfish",)


def test_datacomps_subsets_select_by_uid(tmp_path, tokenizer):
    halves = [(2**64 - 1 - number, number) for number in range(4)]
    fields = {f"{n}.json": json.dumps({"uid": f"{high:016x}{low:016x}"}) for n, (high, low) in enumerate(halves)}
    shard = write_tar(tmp_path / "0.tar", sorted((fields | {f"{n}.jpg": "x" for n in range(4)}).items()))
    np.save(tmp_path / "subset.npy", np.array(halves[1::2], "u8,u8"))
    chosen = select(Dataset(shard, tokenizer), Selection(keys=str(tmp_path / "subset.npy")), tokenizer)
    assert chosen.in_whole().tolist() == [1, 3]


TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1, max_size=20).filter(lambda t: t != "~")


@given(TEXTS, TEXTS, st.lists(TEXTS, min_size=1, max_size=3))
def test_a_description_reads_back_from_its_text(column, where, classes):
    entry = DescribedSet(
        "s3://a/{0..9}.tar#test", caption_column=column, where=where, classes=tuple(classes), weight=2.0
    )
    assert described(str(entry)) == entry


def test_a_description_keeps_no_secret_and_names_its_mistakes():
    assert "hunter2" not in str(from_mapping({"source": "https://me:hunter2@a.test/b.tar?k=hunter2", "name": "x"}, "-"))
    for given_set, message in (({"source": "a", "clases": "b"}, "Did you mean classes"), ({"name": "a"}, "a source")):
        with pytest.raises(InputError, match=f"suite.yaml: .*{message}"):
            from_mapping(given_set, "suite.yaml")
