import math
import re
from pathlib import Path

import pytest

import dali_pipe
import trainer
from tests.samples import metrics, picture


def test_a_program_written_against_the_first_release(tiny_model, pairs, tmp_path):
    seen = {}

    class Watch(trainer.Callback):
        def on_log(self, run, record):
            seen[run.step] = (run.steps, run.is_logging, run.folder, run.config.lr, run.ranks.rank, run.ranks.size)
            assert record["loss"] == run.result.loss.item() and math.isfinite(run.result.grad_norm + run.result.lr)
            if run.step == 2:
                run.request_stop(75, "enough")

        def on_validation(self, run, name, report):
            seen[name] = report.metrics["samples"]

    settings = {"model": tiny_model, "train_data": (str(pairs),), "val_data": (str(pairs),), "output": str(tmp_path)}
    config = trainer.TrainConfig(**settings, steps=5, batch_size=4, log_every=2, device="cpu", tensorboard=False)
    outcome = trainer.train(config, [Watch()])
    assert (outcome.status, outcome.message[:6]) == (75, "enough")
    assert seen == {"val": 50} | dict.fromkeys((1, 2), (5, True, Path(tmp_path), 5e-4, 0, 1))
    assert trainer.load(tmp_path, device="cpu").encode_text(["a", "b"]).shape == (2, 16)
    with pytest.raises(dali_pipe.InputError, match="torchrun"):
        trainer.train(trainer.TrainConfig(**settings, nproc=2))


def example(page, beginning):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / f"docs/{page}.md").read_text(), re.S)
    return next(block for block in blocks if beginning in block)


def test_the_docs_python_runs(tiny_model, pairs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    training = example("training", "outcome = train").replace('"ViT-B-32"', f"{tiny_model!r}, steps=10, batch_size=8")
    exec(training.replace("shards/", str(pairs)).replace("runs/b32", "runs/tuned"), {})
    assert "\n10 " in capsys.readouterr().out
    picture(0).save("a.jpg"), picture(1).save("b.png")
    exec(example("using-a-model", "trainer.load"), names := {})
    assert names["similarity"].shape == (2, 2) and names["probabilities"].sum().item() == pytest.approx(1)
    exec(example("own-code", "def info_nce") + example("own-code", "class IsHarbor").replace("512", "16"), names)
    for name, code in (("loss", names["info_nce"]), ("task", names["IsHarbor"])):
        config = trainer.TrainConfig(model=tiny_model, train_data=pairs, output=name, steps=1, **{name: code})
        assert trainer.train(config).status == 0


def test_a_subclass_adds_a_weighted_loss_and_an_own_loss_scores_a_set(tiny_model, pairs, tmp_path):
    class Spread(trainer.Loss):
        whole_batch = True

        def __call__(self, outputs, batches, ranks):
            return outputs["media"].mean(0).square().sum()

        def of_set(self, outputs, ranks):
            return float(len(outputs["media"]))

    class Both(trainer.Contrastive):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.add_loss("spread", Spread(), 0.25)

    common = {"model": tiny_model, "train_data": pairs, "steps": 1, "batch_size": 8, "log_every": 1}
    trainer.train(trainer.TrainConfig(output=tmp_path / "both", task=Both, **common))
    trainer.train(trainer.TrainConfig(output=tmp_path / "alone", loss=Spread(), val_data=pairs, **common))
    (both,), (alone,) = metrics(tmp_path / "both"), metrics(tmp_path / "alone")
    assert both["loss"] == pytest.approx(both["contrastive_loss"] + 0.25 * alone["loss"])
    assert metrics(tmp_path / "alone", "validation.jsonl")[-1]["loss"] == 50
