"""How much is recomputed, and how many samples go at a time, on a made-up amount of memory."""

import pytest

from trainer.jobs import fitting
from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig

BATCH = 600


@pytest.fixture
def with_room_for(tiny_model, tmp_path, monkeypatch):
    """Gives the arguments of `Footprint` on a device that holds this share of a batch's activations."""
    config = TrainConfig(model=tiny_model, train_data="synthetic", output=tmp_path, steps=1, batch_size=BATCH)
    run = assemble(config, Ranks())
    arguments = run.task, run.data, run.state.precision
    monkeypatch.setattr(fitting, "takes_budget", lambda *_: True)
    monkeypatch.setattr(fitting, "free_bytes", lambda device: 0)
    empty = fitting.Footprint(*arguments)

    def device(share):
        needed = (share + empty._in_flight) * BATCH * empty._per_sample
        needed += empty._fixed + empty.loader_bytes(BATCH, BATCH)
        monkeypatch.setattr(fitting, "free_bytes", lambda device: needed / fitting._USABLE_FOR_BUDGET)
        return arguments

    return device


@pytest.mark.parametrize(("share", "kept", "said"), [(2, 1, ""), (0.62, 0.6, "60% of"), (0.1, 1, "each block")])
def test_only_what_does_not_fit_is_recomputed(with_room_for, caplog, share, kept, said):
    caplog.set_level("INFO", "daliclip")
    caplog.clear()
    assert fitting.plan_recomputing(*with_room_for(share)) == kept
    assert said in caplog.text and bool(said) == ("memory:" in caplog.text)


def test_one_pass_with_some_recomputing_beats_two(with_room_for):
    assert fitting.Footprint(*with_room_for(0.5)).largest_batch(BATCH) == BATCH
    assert fitting.Footprint(*with_room_for(0.1)).largest_batch(BATCH) < BATCH
