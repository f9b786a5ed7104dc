"""Merging models, and the folders that other libraries load."""

import json
import os
import shutil
import subprocess
import sys

import open_clip
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainer
from tests.families import write_composed, write_siglip
from tests.samples import TINY_MODEL, metrics, picture, weights, with_weights, write_model
from tests.search_logs import write_log

QUERY = "red green"


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return write_siglip(tmp_path_factory.mktemp("siglip") / "model")


def assert_same_query(vector, model, query=QUERY):
    torch.testing.assert_close(
        torch.as_tensor(vector).flatten(), trainer.load(model).encode_text(query)[0], atol=1e-5, rtol=0
    )


def test_a_merge_is_the_weighted_mean_and_goes_where_a_model_goes(train, daliclip, tiny_weights, pairs, tmp_path):
    train("--lr", 1e-2, "--checkpoint-every", 2, "--loss", "siglip", model=tiny_weights, steps=4)
    early, merged = tmp_path / "run/checkpoints/step-000000002", tmp_path / "merged"
    daliclip("merge", tmp_path / "run", early, tiny_weights, "--weights", 5, 2, 1, "--output", merged)
    base, parts = (
        load_file(f"{tiny_weights[10:]}/open_clip_model.safetensors"),
        (weights(tmp_path / "run"), weights(early)),
    )
    for name, tensor in weights(merged).items():
        total = 5 * parts[0][name].double() + 2 * parts[1][name]
        torch.testing.assert_close(
            tensor.double(), (total + base[name]) / 8 if name in base else total / 7, atol=1e-6, rtol=1e-5
        )
    daliclip("eval", "--model", merged, "--data", pairs)
    daliclip("export", merged, "--format", "open_clip", "--output", tmp_path / "exported")
    train(model=merged, run="further", steps=1)
    assert "Give it as --model" in train("--resume-from", merged, run="fork", expect=2).err
    assert "not an empty folder" in daliclip("merge", tmp_path / "run", "--output", merged, expect=2).err


def test_a_lora_run_merges_with_its_base(train, daliclip, tiny_weights, tmp_path):
    train("--lora-rank", 2, "--lr", 1e-2, model=tiny_weights)
    daliclip("merge", tmp_path / "run", "--weights", 0.3, 0.7, "--output", tmp_path / "merged")
    tuned, base = (trainer.load(of).encoder.weights() for of in (tmp_path / "run", tiny_weights))
    shutil.rmtree(tmp_path / "run")
    merged = trainer.load(tmp_path / "merged").encoder.weights()
    torch.testing.assert_close(merged, {name: 0.3 * tuned[name] + 0.7 * base[name] for name in base})
    assert any(not tuned[name].equal(base[name]) for name in base)


def test_other_architectures_are_refused(daliclip, tiny_weights, siglip, tmp_path):
    """The count of heads shows in no tensor's shape."""
    heads = write_model(tmp_path / "heads", TINY_MODEL | {"text_cfg": TINY_MODEL["text_cfg"] | {"heads": 1}})
    pixels = write_model(tmp_path / "pixels", TINY_MODEL, mean=[0, 0, 0])
    for other, cause in (
        (siglip, "architectures"),
        (with_weights(heads), "architectures"),
        (with_weights(pixels), "mean"),
    ):
        assert cause in daliclip("merge", tiny_weights, other, "--output", tmp_path / "merged", expect=2).err
    assert not (tmp_path / "merged").exists()
    daliclip("merge", tiny_weights, tiny_weights, "--output", tmp_path / "merged")
    assert_same_query(trainer.load(tmp_path / "merged").encode_text(QUERY), tiny_weights)


@pytest.mark.parametrize("family", ["siglip", "tiny_weights"])
def test_sentence_transformers_gives_our_vectors_for_a_lone_query(daliclip, tmp_path, request, family):
    library, model = pytest.importorskip("sentence_transformers"), request.getfixturevalue(family)
    daliclip("export", model, "--format", "transformers", "--output", tmp_path / "out")
    theirs = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert_same_query(theirs.encode(QUERY), model)
    assert_same_query(theirs.encode([QUERY, "blue " * 200])[0], model)
    image = picture(0, (32, 32))
    assert theirs.encode(image) @ trainer.load(model).encode_image(image)[0].numpy() == pytest.approx(1, abs=1e-4)
    assert_same_query(trainer.load(tmp_path / "out").encode_text(QUERY), model)


def test_siglip_converts_there_and_back(daliclip, siglip, tmp_path):
    daliclip("export", siglip, "--format", "open_clip", "--output", tmp_path / "there")
    name = f"local-dir:{tmp_path / 'there'}"
    assert_same_query(
        open_clip.create_model(name).eval().encode_text(open_clip.get_tokenizer(name)([QUERY]), True), siglip
    )
    daliclip("export", name, "--format", "transformers", "--output", tmp_path / "back")
    torch.testing.assert_close(*(load_file(f"{of}/model.safetensors") for of in (tmp_path / "back", siglip[13:])))


def test_open_clips_own_siglip_takes_its_cleaning_along(daliclip, tmp_path):
    from trainer.export.siglip_layouts import config_to_open_clip

    sizes = {"hidden_size": 16, "intermediate_size": 27, "num_hidden_layers": 1, "num_attention_heads": 2}
    pieces = ["<pad>", "</s>", "<unk>", *"▁red ▁disc ▁Red ▁ _ ! a b".split()]
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": len(pieces), "hidden_act": "gelu"},
        vision_config=sizes | {"image_size": 32, "patch_size": 8, "hidden_act": "gelu"},
    )
    config = config_to_open_clip(config.to_dict())
    config["text_cfg"] |= {"hf_tokenizer_name": "someone/tokenizer", "tokenizer_kwargs": {"clean": "canonicalize"}}
    model = write_model(tmp_path / "model", config, resize_mode="squash")
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, pad_token="</s>")
    tokenizer.save_pretrained(tmp_path / "model")
    daliclip("export", with_weights(model), "--format", "transformers", "--output", tmp_path / "out")
    assert_same_query(trainer.load(tmp_path / "out").encode_text("Red_disc!"), model, "red disc")


def publish(folder, repository, cache):
    """As the hub's client leaves a repository that it has downloaded."""
    home = cache / f"models--{repository.replace('/', '--')}"
    shutil.copytree(folder, home / f"snapshots/{'0' * 40}")
    if not (folder / "config.json").exists():  # as the hub's client notes an answer of 404
        (home / f".no_exist/{'0' * 40}").mkdir(parents=True)
        (home / f".no_exist/{'0' * 40}/config.json").touch()
    (home / "refs").mkdir()
    (home / "refs/main").write_text("0" * 40)


def test_exports_load_through_the_hub_and_name_no_path(train, daliclip, siglip, tmp_path):
    composed = write_composed(tmp_path)
    words = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert").get_vocab()
    words["##～"] = words.pop("##9")  # the last of BERT's vocabulary
    transformers.BertTokenizer(vocab=words).save_pretrained(tmp_path / "bert")
    train(model=composed, steps=1)
    models = {"me/siglip": siglip, "me/composed": tmp_path / "run"}
    for name, model in models.items():
        daliclip("export", model, "--format", "open_clip", "--repository", name, "--output", tmp_path / name)
        ours = [
            file for file in (tmp_path / name).iterdir() if file.suffix != ".model"
        ]  # SentencePiece's is the base's
        assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in ours)
        publish(tmp_path / name, name, tmp_path / "hub")
    shutil.rmtree(tmp_path / "bert")
    script = (
        "import open_clip, sys\nfor name in sys.argv[2:]: print(open_clip.create_model(name).eval()"
        ".encode_text(open_clip.get_tokenizer(name)(sys.argv[1]), True).tolist())"
    )
    command = [sys.executable, "-c", script, QUERY, *(f"hf-hub:{name}" for name in models)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    printed = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert not printed.returncode, printed.stderr
    for line, model in zip(printed.stdout.splitlines(), models.values(), strict=True):
        assert_same_query(json.loads(line), model)


def test_the_card_has_settings_and_scores_and_nothing_private(train, daliclip, tiny_weights, tmp_path):
    flags = ["--val-split", 0.3, "--title-column", "name", "--title-weight", 0.25, "--matryoshka", 4, 8, "--lr", 0.003]
    train(
        *flags, "--where", "sku != 'secret'", data=write_log(tmp_path / "secret"), model=tiny_weights, run="secret-run"
    )
    daliclip("export", tmp_path / "secret-run", "--format", "transformers", "--output", tmp_path / "out")
    card, scores = (tmp_path / "out/README.md").read_text(), metrics(tmp_path / "secret-run", "validation.jsonl")
    assert f"| ndcg_10 | {scores[0]['ndcg_10']:.4g} | {scores[-1]['ndcg_10']:.4g} |" in card
    assert "| lr | 0.003 |" in card and "| matryoshka | 4, 8 |" in card and "0.25 x its title's" in card
    files = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert not any(str(tmp_path.parent).encode() in content for content in files.values()) and "secret" not in card
    assert {"vocab.json", "merges.txt"} < files.keys()  # for Transformers 4


def test_onnx_takes_a_width(daliclip, tiny_weights, tmp_path):
    import onnxruntime

    daliclip("export", tiny_weights, "--format", "onnx", "--dim", 4, "--output", tmp_path / "out")
    tokens = open_clip.get_tokenizer(tiny_weights)([QUERY]).numpy()
    (found,) = onnxruntime.InferenceSession(tmp_path / "out/text.onnx").run(None, {"tokens": tokens})
    expected = torch.nn.functional.normalize(trainer.load(tiny_weights).encode_text(QUERY)[:, :4])
    torch.testing.assert_close(
        [torch.from_numpy(found), trainer.load(tiny_weights, dim=4).encode_text(QUERY)], [expected] * 2
    )


def test_models_that_began_apart_are_not_merged(train, daliclip, tmp_path):
    for seed in (0, 1):
        train("--seed", seed, run=f"run{seed}", steps=1)
    refusal = daliclip("merge", tmp_path / "run0", tmp_path / "run1", "--output", tmp_path / "merged", expect=2)
    assert "same weights" in refusal.err and not (tmp_path / "merged").exists()
