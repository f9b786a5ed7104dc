import json
import subprocess

import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import trainer
from dali_pipe.index.tokens import TokenCodec
from tests.processes import torchrun
from tests.samples import TINY_MODEL, metrics, same_weights, weights, write_model
from tests.trainer.stock import CAPTIONS, ODD, assert_same, in_open_clip, in_transformers, ours, pretrained
from trainer.export import to_open_clip
from trainer.export.tokenizer_json import write_tokenizer
from trainer.models.transformers.family import PaddingTokenizer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return pretrained(folder), load_file(folder / "open_clip_model.safetensors")


@pytest.mark.parametrize(("change", "preprocess"), [({}, {}), ({"quick_gelu": True}, ODD)])
def test_exports_give_the_same_embeddings_in_stock_libraries(train, daliclip, tmp_path, change, preprocess):
    train("--lr", 3e-3, model=write_model(tmp_path / "model", TINY_MODEL | change, **preprocess))
    (tmp_path / "model/open_clip_config.json").unlink()  # the run has to carry all of it
    for format, embed in (("open_clip", in_open_clip), ("transformers", in_transformers)):
        daliclip("export", tmp_path / "run", "--format", format, "--output", tmp_path / format)
        assert_same(embed(tmp_path / format), ours(tmp_path / "run"))
        assert_same(ours(tmp_path / format), ours(tmp_path / "run"))

    train(model=f"transformers:{tmp_path / 'transformers'}", run="again")
    daliclip("export", tmp_path / "again", "--format", "open_clip", "--output", tmp_path / "back")
    assert_same(in_open_clip(tmp_path / "back"), ours(tmp_path / "again"))


def test_an_export_that_does_not_reload_right_is_discarded(train, daliclip, tmp_path, monkeypatch):
    train("--loss", "siglip")
    assert (
        "no logit bias"
        in daliclip("export", tmp_path / "run", "--format", "transformers", "--output", tmp_path / "out", expect=2).err
    )
    write = to_open_clip.write_config
    monkeypatch.setattr(
        to_open_clip, "write_config", lambda spec, folder: (spec.config.update(quick_gelu=True), write(spec, folder))
    )
    assert (
        "embeddings differ"
        in daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out", expect=3).err
    )
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def changed(run, before):
    return {name for name, tensor in weights(run).items() if not tensor.equal(before[name])}


def test_files_of_weights_in_their_usual_wrappings(base, tiny_model, train, tmp_path):
    wrappings = {
        "plain": base[1],
        "trainer": {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in base[1].items()}},
    }
    for name, content in wrappings.items():
        torch.save(content, tmp_path / name)
        assert_same(
            trainer.load(tiny_model, str(tmp_path / name), device="cpu").encode_text(CAPTIONS), ours(base[0])[1]
        )
    assert "peak lr 1e-05" in train("--pretrained", tmp_path / "plain").err

    torch.save(base[1] | {"visual.proj": torch.zeros(5, 5), "extra": torch.zeros(1)}, tmp_path / "other")
    err = train("--pretrained", tmp_path / "other", run="no", expect=2).err
    assert "such as extra" in err and "visual.proj is [5, 5] but the model has [32, 16]" in err
    torch.save({"state_dict": base[1], "args": subprocess.CompletedProcess([], 0)}, tmp_path / "objects")
    assert "could run code" in train("--pretrained", tmp_path / "objects", run="no", expect=2).err


def test_a_tag_brings_its_activation_and_preprocessing(monkeypatch):
    from trainer.models.open_clip.family import resolve

    monkeypatch.setattr(open_clip, "download_pretrained", lambda entry: "downloaded")
    spec, file = resolve("ViT-B-32", "openai")
    assert spec.config["quick_gelu"] and file == "downloaded"
    assert list(resolve("ViT-L-14", "laion2b_s32b_b82k")[0].preprocess["mean"]) == [0.5] * 3


def test_position_tables_are_resized_as_open_clip_does(base, train, tmp_path):
    train("--image-size", 48, "--context-length", 100, "--lr", 1e-12, model=base[0], steps=1)
    theirs = open_clip.create_model(base[0], force_image_size=48, force_context_length=100).state_dict()
    torch.testing.assert_close(weights(tmp_path / "run"), dict(theirs))


def test_freezing(base, train, tmp_path):
    train("--freeze", "text", "--freeze-media-blocks", 1, "--lr", 1e-3, model=base[0])
    later = ("visual.transformer.resblocks.1.", "visual.ln_post", "visual.proj", "logit_scale")
    assert changed(tmp_path / "run", base[1]) == {name for name in base[1] if name.startswith(later)}

    train("--freeze", "media", "--freeze-after-epochs", 0.3, "--keep-every", 2, "--lr", 1e-3, model=base[0], run="late")
    at_two = weights(tmp_path / "late/checkpoints/step-000000002")
    assert not at_two["visual.proj"].equal(base[1]["visual.proj"])
    assert changed(tmp_path / "late", at_two) == {name for name in base[1] if not name.startswith("visual")}


def test_each_tower_and_new_parameters_have_their_own_rate(base, train, tmp_path):
    rates = ["--lr", 1e-4, "--media-lr", 1e-3, "--text-lr", 1e-2, "--new-lr", 0.1, "--loss", "siglip"]
    decays = ["--weight-decay", 0, "--text-weight-decay", 0.5]
    train(*rates, *decays, "--schedule", "constant", "--warmup", 0, model=base[0], steps=1)
    moves = {name: tensor - base[1].get(name, -10) for name, tensor in weights(tmp_path / "run").items()}
    expected = {"logit_scale": 1e-4, "visual.ln_post.bias": 1e-3, "ln_final.bias": 1e-2, "logit_bias": 0.1}
    assert {name: moves[name].abs().max().item() for name in expected} == pytest.approx(
        expected, rel=0.02
    )  # Adam's first step
    torch.testing.assert_close(
        moves["token_embedding.weight"][30_000], -0.005 * base[1]["token_embedding.weight"][30_000]
    )


def test_the_average_follows_its_formula_and_is_what_loads(train, daliclip, tmp_path):
    train("--ema-decay", 0.2, "--keep-every", 1, "--lr", 1e-2, steps=4)
    third, fourth = (tmp_path / f"run/checkpoints/step-00000000{step}" for step in (3, 4))
    expected = 0.2 * weights(third, "ema")["visual.proj"] + 0.8 * weights(fourth)["visual.proj"]
    torch.testing.assert_close(weights(fourth, "ema")["visual.proj"], expected)
    assert (
        trainer.load(tmp_path / "run", device="cpu")
        .encoder.weights()["visual.proj"]
        .equal(weights(fourth, "ema")["visual.proj"])
    )
    for file, flag in (("ema", "--ema"), ("model", "--no-ema")):
        daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / file, flag)
        exported = load_file(tmp_path / file / "open_clip_model.safetensors")
        assert exported["visual.proj"].equal(weights(fourth, file)["visual.proj"])


@pytest.mark.parametrize("adapted", [False, True])
def test_lora_trains_only_adapters_and_merges(train, daliclip, tmp_path, adapted):
    model = pretrained(tmp_path / "base", TINY_MODEL | ({"custom_text": True} if adapted else {}))
    options = ["--lora-rank", 2, "--lora-alpha", 6, "--lora-dropout", 0.1, "--lr", 1e-2, "--global-batch-size", 16]
    options += ["--activation-checkpointing", "--keep-every", 3]
    train(*options, model=model)
    adapters, before = weights(tmp_path / "run"), load_file(tmp_path / "base/open_clip_model.safetensors")
    assert sum(tensor.numel() for tensor in adapters.values()) == 6 * 2 * (32 + 16) * 2
    train(*options, "--resume-from", tmp_path / "run/checkpoints/step-000000003", model=model, run="resumed")
    assert same_weights(tmp_path / "run", tmp_path / "resumed")

    for format in ("open_clip", "peft"):
        daliclip("export", tmp_path / "run", "--format", format, "--output", tmp_path / format)
    merged, block = load_file(tmp_path / "open_clip/open_clip_model.safetensors"), "visual.transformer.resblocks.0.attn"
    update = 3 * adapters[f"{block}.qkv.lora_B.weight"] @ adapters[f"{block}.qkv.lora_A.weight"]
    torch.testing.assert_close(merged[f"{block}.in_proj_weight"], before[f"{block}.in_proj_weight"] + update)
    assert {name for name in before if not merged[name].equal(before[name])} == {
        n for n in before if n.endswith(("in_proj_weight", "out_proj.weight"))
    }
    assert f"base_model.model.{block}.qkv.lora_A.weight" in load_file(tmp_path / "peft/adapter_model.safetensors")

    save_file({name: tensor + 1 for name, tensor in before.items()}, tmp_path / "base/open_clip_model.safetensors")
    assert (
        "not the weights that"
        in daliclip("export", tmp_path / "run", "--format", "peft", "--output", tmp_path / "x", expect=2).err
    )


@pytest.mark.drill
def test_lora_on_two_compiled_ranks_follows_one_eager_rank(base, train, pairs, tmp_path):
    options = (
        "--lora-rank 2 --lr 1e-2 --global-batch-size 16 --batch-size 4 --activation-checkpointing --log-every 1".split()
    )
    train(*options, model=base[0], steps=4)
    # The aot_eager backend traces and partitions as Inductor does, without minutes of C++ compilation.
    (tmp_path / "script.py").write_text(
        "import torch\nfrom launch.cli import main\ntorch.compiler.set_stance(force_backend='aot_eager')\nmain()\n"
    )
    job = [
        "--model",
        base[0],
        "--train-data",
        pairs,
        "--output",
        tmp_path / "two",
        "--steps",
        "4",
        "--compile",
        "--device",
        "cpu",
    ]
    subprocess.run([*torchrun(2), tmp_path / "script.py", "train", *job, *options], check=True, timeout=300)
    for name in ("loss", "grad_norm"):
        one, two = ([line[name] for line in metrics(tmp_path / run)] for run in ("run", "two"))
        assert two == pytest.approx(one, rel=1e-3)


def test_lora_mistakes(base, train):
    assert (
        "nope matches no linear layer"
        in train("--lora-rank", 2, "--lora-targets", "c_fc", "nope", model=base[0], expect=2).err
    )
    assert "Give --pretrained" in train("--lora-rank", 2, expect=2).err


def test_siglip_keeps_its_tokenizer_loss_and_padding(train, daliclip, tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("google/siglip-base-patch16-224")
    except OSError:
        pytest.skip("the model hub cannot be reached")
    texts, padding = (
        ["", "?!", "Two DOGS' owner,\x0b½ asleep ", "piña ﬁeld 日本 😀", "long " * 99],
        PaddingTokenizer(tokenizer, 64),
    )
    write_tokenizer(TokenCodec(padding), tmp_path)
    served = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    assert [own.ids for own in served] == padding(texts).tolist()

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SiglipConfig(text_config=sizes, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (transformers.SiglipModel(config), tokenizer, images):
        part.save_pretrained(tmp_path / "base")
    assert_same(ours(tmp_path / "base"), in_transformers(tmp_path / "base"))

    train("--lora-rank", 2, "--lr", 3e-2, "--activation-checkpointing", model=f"transformers:{tmp_path / 'base'}")
    assert (
        json.loads((tmp_path / "run/checkpoints/step-000000006/state.json").read_text())["config"]["loss"] == "siglip"
    )
    for format in ("transformers", "peft"):
        daliclip("export", tmp_path / "run", "--format", format, "--output", tmp_path / format)
    assert_same(in_transformers(tmp_path / "transformers"), ours(tmp_path / "run"))
    assert_same(in_transformers(tmp_path / "base", tmp_path / "peft"), ours(tmp_path / "run"))
    assert F.cosine_similarity(ours(tmp_path / "run")[1], ours(tmp_path / "base")[1]).min() < 0.999
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "open_clip")
