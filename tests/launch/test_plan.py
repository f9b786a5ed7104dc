"""daliclip plan, against the run that it foretells."""

import shlex

import pytest

from launch.commands.from_open_clip import translate
from tests.families import write_composed, write_siglip
from tests.samples import checkpoint_folders, encode, metrics, picture, write_model, write_shard
from tests.trainer.test_captions import COCA
from trainer.data import surveying


def test_it_agrees_with_the_run(train, daliclip, tiny_model, pairs, tmp_path):
    flags = ["--ema-decay", 0.9, "--captions-per-image", 2, "--early-image-size", 16]
    job = ["--model", tiny_model, "--train-data", pairs, "--batch-size", 8, "--samples", 80, *flags]
    plan = daliclip("plan", *job, "--json").json()
    assert (plan["steps"], plan["samples"]) == (10, 50) and "estimated_hours" not in plan
    train(*flags, steps=10)
    size = sum(file.stat().st_size for file in checkpoint_folders(tmp_path / "run")[10].glob("*.safetensors"))
    assert plan["checkpoint_gb"] * 2**30 == pytest.approx(size, rel=0.02)
    photos = [file.stat().st_size for file in pairs.parent.rglob("*.jpg")]
    assert plan["bytes_per_sample"] == pytest.approx(sum(photos) / len(photos), rel=0.02)
    given = daliclip("plan", *job, "--json", "--nproc", 2, "--samples-per-second", 0.01).json()
    assert (given["steps"], given["estimated_hours"]) == (5, pytest.approx(80 / 0.02 / 3600))
    measured = daliclip("plan", tmp_path / "run", "--json").json()
    assert measured["samples_per_s"] == metrics(tmp_path / "run")[-1]["samples_per_s_total"]
    assert "an estimate" in daliclip("plan", tmp_path / "run").out


def test_it_covers_each_family(daliclip, tmp_path):
    models = [write_siglip(tmp_path / "siglip"), write_composed(tmp_path), write_model(tmp_path / "coca", COCA)]
    for model in [*models, "RWKV-CLIP-tiny", "CLAP-mini"]:
        lora = ["--lora-rank", 2] * ("siglip" in model)
        plan = daliclip("plan", "--model", model, "--steps", 1, "--json", *lora).json()
        assert plan["flops"] > 0 < plan["memory_gb"] < 1


def test_of_many_large_shards_it_reads_one(daliclip, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(surveying, "_INDEXED_WHOLE", 0)
    size = write_shard(tmp_path / "0.tar", [encode(picture(at)) for at in range(10)]).stat().st_size
    for number in (1, 2):
        (tmp_path / f"{number}.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:1000].ljust(size, b"?"))
    plan = daliclip("plan", "--model", tiny_model, "--train-data", tmp_path / "*.tar", "--epochs", 64, "--json").json()
    assert (plan["samples"], plan["steps"], plan["is_extrapolated"]) == (30, 30, True)


def test_b32s_work_and_memory(daliclip):
    """open_clip's model profile has 8.82 GFLOPs for an image. The counting runtime's peak is 10.8 GiB."""
    job = ["plan", "--model", "ViT-B-32", "--steps", 1, "--batch-size", 512, "--json"]
    plan, small = daliclip(*job).json(), daliclip(*job, "--gpu", 10).json()
    assert plan["flops"] / 512 == pytest.approx(3 * (8.82 + 5.96 * 20 / 77) * 1e9, rel=0.1)
    assert plan["memory_gb"] == pytest.approx(10.8, rel=0.1) and plan["fits"]
    assert small["activations_kept"] < 1 and small["batch_that_fits"] < plan["batch_that_fits"]
    assert "H100" in daliclip(*job, "--gpu", "H1000", expect=2).err


@pytest.mark.parametrize("scheduler", [[], ["--scheduler", "kubernetes", "--image", "ours"]])
def test_submit_refuses_what_cannot_fit(daliclip, tmp_path, scheduler):
    job = f"-- --model ViT-L-14 --train-data synthetic --steps 9 --batch-size 4096 --output {tmp_path}/run".split()
    assert "--global-batch-size 32768" in daliclip("submit", "--dry-run", *scheduler, *job, expect=2).err
    if not scheduler:
        daliclip("submit", "--dry-run", "--gpu", "B200", *job)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model coca_ViT-B-32 --coca-caption-loss-weight 1 --coca-contrastive-loss-weight 2", "--caption-loss 0.5"),
        ("--model naflex_ViT-B-16 --use-naflex", "--max-patches 196"),
        ("--model naflex_ViT-B-16 --use-naflex --naflex-seq-lens 64 256", "--max-patches 256"),
        ("--json-text-key 'a;b;c' --json-text-key-probs 0.2 0.8", "--caption-column a:0.2,b:0.8,c:0"),
    ],
)
def test_open_clips_pretraining_flags(theirs, ours):
    commands, _ = translate(shlex.split(f"python -m open_clip_train.main --train-data a.tar {theirs}"))
    assert ours in " ".join(commands[0])
