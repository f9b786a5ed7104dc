"""Flags that no other test would miss."""

import pytest
import torch

from tests.samples import checkpoint_folders, metrics
from trainer.data.training import TrainData
from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig


def test_the_distillation_weights_weigh_their_terms(train, tiny_weights, tmp_path):
    train("--teacher", tiny_weights, "--distill-weight", 0.25, "--distill-feature-weight", 3, "--seed", 1, steps=1)
    (line,) = metrics(tmp_path / "run")
    terms = [line[f"{name}_loss"] for name in ("contrastive", "distillation", "feature")]
    assert min(terms) > 0 and line["loss"] == pytest.approx(0.75 * terms[0] + 0.25 * terms[1] + 3 * terms[2])


def test_checkpoint_epochs(train, tmp_path):
    train("--checkpoint-epochs", 0.3)
    assert sorted(checkpoint_folders(tmp_path / "run")) == [2, 4, 6]


def test_the_noise_bound_and_the_read_buffer(tiny_model, pairs, tmp_path):
    options = {"task": "perturbation", "noise_bound": 2, "read_buffer_gb": 0.5}
    run = assemble(TrainConfig(model=tiny_model, train_data=pairs, output=tmp_path, **options), Ranks())
    assert run.task.noise_for(torch.randn(2, 16)).abs().max().item() == pytest.approx(2 / 255)
    assert TrainData.loader(run.data, 0).plan.buffer_bytes == 2**29
