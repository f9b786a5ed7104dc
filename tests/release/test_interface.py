import math
from pathlib import Path

import pytest

import dali_pipe
import trainer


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
