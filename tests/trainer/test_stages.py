"""Image sizes in stages, forks that change the size or the batch, and cooldowns."""

import pytest
import torch
import torch.nn.functional as F

import trainer
from dali_pipe.base.errors import InputError
from tests.samples import metrics, same_weights, weights
from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import Ranks

TABLE = "visual.positional_embedding"


class Sizes(trainer.Callback):
    def __init__(self):
        self.sizes, self.samples = [], []

    def on_step(self, run):
        self.sizes.append(run.batches[0].media.shape[-1])
        self.samples.append(run.batches[0].samples.tolist())


def config(model, data, output, **settings):
    quick = {"batch_size": 5, "device": "cpu", "tensorboard": False, "log_every": 1}
    return trainer.TrainConfig(model=model, train_data=data, output=output, **quick | settings)


@pytest.mark.parametrize(
    ("stages", "sizes"),
    [((16, 32), [16] * 4 + [32] * 4 + [48] * 2), (("16:0.1", "32:0.6"), [16] + [32] * 6 + [48] * 3)],
)
def test_sizes_rise_to_one_above_the_models_own(tiny_weights, pairs, tmp_path, stages, sizes):
    job = {"steps": 10, "early_image_size": stages, "image_size": 48, "keep_every": 3}
    trainer.train(config(tiny_weights, pairs, tmp_path / "run", **job), [seen := Sizes()])
    assert seen.sizes == sizes and sorted(sum(seen.samples, [])) == list(range(50))
    fork = tmp_path / "run/checkpoints/step-000000003"
    trainer.train(config(tiny_weights, pairs, tmp_path / "again", resume_from=fork, **job))
    assert same_weights(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize("stages", ["16:0.5 32", "16:0.5 24:0.5", "big", "16:0.0"])
def test_stages_that_make_no_sense_are_refused(train, stages):
    assert "--early-image-size" in train("--early-image-size", *stages.split(), expect=2).err


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_fork_at_another_size_keeps_the_optimizers_state(tiny_model, pairs, tmp_path, optimizer):
    job = {"steps": 4, "optimizer": optimizer, "ema_decay": 0.5, "keep_every": 2}
    trainer.train(config(tiny_model, pairs, tmp_path / "run", **job))
    source = tmp_path / "run/checkpoints/step-000000002"
    fork = config(tiny_model, pairs, tmp_path / "fork", resume_from=source, image_size=64, **job)
    run, before = assemble(fork, Ranks()), trainer.store.checkpoint.find_checkpoint(source).tensors("optimizer")
    state = {name: tensor for file, name, tensor in run.state.whole_tensors() if file == "optimizer"}
    assert run.plan.lr == 5e-4 and all(state[name].equal(before[name]) for name in before if TABLE not in name)
    if optimizer == "adamw":
        old, new = (of[f"{TABLE}/exp_avg"][1:].T for of in (before, state))
        side = int(old.shape[1] ** 0.5)
        resized = F.interpolate(old.reshape(1, -1, side, side), 2 * side, mode="bicubic", antialias=True)
        assert torch.cosine_similarity(new.flatten(), resized.flatten(), 0) > 0.99
        assert state[f"{TABLE}/exp_avg_sq"].min() >= 0
    for _ in range(2):  # the second time it has finished
        trainer.train(fork)
    assert trainer.load(tmp_path / "fork").encoder.spec.preprocess["size"] == 64
    assert weights(tmp_path / "fork", "ema")[TABLE].isfinite().all()


def test_a_fork_with_another_batch_keeps_its_length_and_schedule_in_samples(tiny_model, pairs, tmp_path):
    job = {"samples": 100, "schedule": "linear", "warmup": 0, "keep_every": 2}
    trainer.train(config(tiny_model, pairs, tmp_path / "run", **job), [first := Sizes()])
    job |= {"global_batch_size": 10, "batch_size": 10}
    fork = config(tiny_model, pairs, tmp_path / "fork", resume_from=tmp_path / "run/checkpoints/step-000000004", **job)
    trainer.train(fork, [second := Sizes()])
    assert sum(second.samples, []) == sum(first.samples[4:], [])
    lines = metrics(tmp_path / "fork")
    assert [line["samples"] for line in lines] == list(range(30, 101, 10))
    assert [line["lr"] for line in lines] == pytest.approx([line["lr"] for line in metrics(tmp_path / "run")[4::2]])
    trainer.train(
        config(tiny_model, pairs, tmp_path / "again", resume_from=tmp_path / "fork/checkpoints/step-000000006", **job)
    )
    assert same_weights(tmp_path / "fork", tmp_path / "again")
    with pytest.raises(InputError, match="A fork"):
        trainer.train(config(tiny_model, pairs, tmp_path / "run", **job))


@pytest.mark.parametrize("length", [4, 0.5])
def test_a_cooldown_is_one_short_command(train, daliclip, tmp_path, length):
    train("--schedule", "cosine", "--keep-every", 2, "--early-image-size", 16, "--text-lr", 1e-4, steps=12)
    for _ in range(2):
        daliclip("train", "--resume-from", tmp_path / "run/checkpoints/step-000000008", "--cooldown", length)
    lines, rate = metrics(tmp_path / "run-cooldown-8-12"), metrics(tmp_path / "run")[7]["lr"]
    assert {line["step"]: line["lr"] for line in lines} == pytest.approx(
        {9 + at: rate * (4 - at) / 4 for at in range(4)}
    )
    stored = trainer.store.checkpoint.find_checkpoint(tmp_path / "run-cooldown-8-12").config
    assert stored.text_lr == pytest.approx(rate / 5) and not stored.early_image_size
    longer = ["--resume-from", tmp_path / "run/checkpoints/step-000000008", "--cooldown", 6]
    assert "new one" in daliclip("train", *longer, "--output", tmp_path / "run-cooldown-8-12", expect=2).err
    assert "ended" in daliclip("train", "--resume-from", tmp_path / "run", "--cooldown", 2, expect=2).err


def test_a_fork_needs_only_its_checkpoint(train, daliclip, tmp_path):
    train("--keep-every", 2, "--lr", 3e-3, steps=4)
    daliclip("train", "--resume-from", tmp_path / "run/checkpoints/step-000000002", "--output", tmp_path / "fork")
    assert same_weights(tmp_path / "run", tmp_path / "fork")
    source = tmp_path / "run/checkpoints/step-000000002"
    for _ in range(2):
        daliclip("train", "--resume-from", source, "--output", tmp_path / "wider", "--global-batch-size", 16)
    assert [(line["step"], line["samples"]) for line in metrics(tmp_path / "wider")] == [(3, 32)]
