"""Weights as other people's code saves them."""

import argparse
import json
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trainer
from benchmarks.harness.models import save_model
from dali_pipe import InputError
from tests.samples import TINY_MODEL

BESIDE = {
    "optimizer": {"lr": np.cos(1.0), "rates": np.ones(2), "state": defaultdict(dict, a={})},
    "args": argparse.Namespace(logs=Path("a")),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("key", "prefix"), [("model_state_dict", ""), ("unusual", "module."), ("state_dict", "clip.")])
def test_training_checkpoints_load(tiny_model, tiny_weights, tmp_path, key, prefix, zipped):
    weights = load_file(f"{tiny_weights.partition(':')[2]}/open_clip_model.safetensors")
    stored = {key: {prefix + name: tensor for name, tensor in weights.items()}} | BESIDE
    torch.save(stored, tmp_path / "epoch_3.pt", _use_new_zipfile_serialization=zipped)
    loaded = trainer.load(tiny_model, str(tmp_path / "epoch_3.pt"), device="cpu")
    assert loaded.encode_text("a cat").equal(trainer.load(tiny_weights, device="cpu").encode_text("a cat"))


def test_refusals_name_their_cause(tiny_model, tmp_path):
    class Toucher:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "touched"))

    torch.save({"state_dict": {"a": torch.ones(1)}, "extra": Toucher()}, tmp_path / "object.pt")
    torch.save({"student": {"a": torch.ones(1)}, "teacher": {"a": torch.ones(1)}}, tmp_path / "two.pt")
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), tmp_path / "script.pt")
    for name, cause in (("object", "shutil.copyfile"), ("two", "'student' and 'teacher'"), ("script", "TorchScript")):
        with pytest.raises(InputError, match=f"{name}.pt: .*{cause}"):
            trainer.load(tiny_model, str(tmp_path / f"{name}.pt"))
    assert not (tmp_path / "touched").exists()


def test_folders_of_sentence_transformers_and_of_the_trainer(tmp_path):
    config = TINY_MODEL | {"vision_cfg": TINY_MODEL["vision_cfg"] | {"image_size": 224, "patch_size": 56}}
    save_model(config, inner := tmp_path / "0_CLIPModel", through_transformers=True)
    expected = trainer.load(inner, device="cpu").encode_text("a cat")
    (tmp_path / "modules.json").write_text(json.dumps([{"path": inner.name, "type": "models.CLIPModel"}]))
    (checkpoint := inner / "checkpoint-500").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(inner / name, checkpoint)
    for folder in (tmp_path, checkpoint):
        assert trainer.load(folder, device="cpu").encode_text("a cat").equal(expected)
    shutil.copy(inner / "preprocessor_config.json", checkpoint)
    with pytest.raises(InputError, match="or its tokenizer.*--pretrained"):
        trainer.load(checkpoint.rename(tmp_path / "checkpoint-500"))
