"""What is settled before a model is built, and how much a run reads and holds."""

import collections
import weakref

import pytest

from tests.samples import same_weights
from trainer.data.training import TrainData
from trainer.engine.step import Stepper
from trainer.models.registry import Blueprint
from trainer.store.checkpoint import Checkpoint


@pytest.mark.parametrize(
    "options, message",
    [
        ("--lr 0.1", "--allow-change lr"),
        ("--optimizer sgd", "cannot be resumed"),
        ("--steps 1", "already past"),
        ("--steps 3", "--new-schedule"),
        ("--batch-size 3", "does not divide"),
        ("--val-data absent.csv", "absent.csv"),
    ],
)
def test_a_refusal_builds_no_model(train, monkeypatch, options, message):
    train(steps=2)
    monkeypatch.setattr(Blueprint, "build", lambda self: pytest.fail("a model was built"))
    assert message in train(*options.split(), steps=2, expect=2).err


def test_a_resume_reads_each_tensor_once(train, monkeypatch, tmp_path):
    options = "--task", "probe", "--ema-decay", 0.9, "--checkpoint-every", 1
    train(*options, steps=2)
    counts, read = collections.Counter(), Checkpoint.tensors

    def counted(checkpoint, file, *choice):
        tensors = read(checkpoint, file, *choice)
        counts.update((file, name) for name in tensors)
        return tensors

    monkeypatch.setattr(Checkpoint, "tensors", counted)
    train(*options, "--resume-from", tmp_path / "run/checkpoints/step-000000001", steps=2, run="again")
    assert set(counts.values()) == {1} and same_weights(tmp_path / "run", tmp_path / "again")


def test_an_accumulating_step_makes_room_for_the_next(train, monkeypatch):
    taken, held, batches, forward = [], [], TrainData.batches, Stepper._forward

    def watched(*arguments, **options):
        for batch in batches(*arguments, **options):
            taken.append(weakref.ref(batch))
            yield batch

    def counting(*arguments):
        held.append((len(taken), sum(batch() is not None for batch in taken)))
        return forward(*arguments)

    monkeypatch.setattr(TrainData, "batches", watched)
    monkeypatch.setattr(Stepper, "_forward", counting)
    train("--global-batch-size", 64, steps=2)
    # Eight cached passes, and then seven replays that each follow the taking of one more batch.
    assert [count for count, _ in held[:15]] == [8] * 8 + list(range(9, 16))
    assert max(alive for _, alive in held) <= 9 and len(taken) == 16
