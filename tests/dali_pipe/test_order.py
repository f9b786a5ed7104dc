import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dali_pipe.base.hashing import digest
from dali_pipe.feed.order import Order

sizes = st.one_of(st.integers(1, 300), st.integers(8000, 70_000))
slots = st.sampled_from([1, 7, 64, 96, 1000, 4096, 20_000])


@given(sizes, slots, st.integers(0, 2**40), st.integers(0, 10**6))
def test_an_epoch_shows_each_sample_once(size, slots, seed, epoch):
    draws = Order([size], seed, slots).draw(np.arange(size) + epoch * size)
    assert np.array_equal(np.sort(draws.samples), np.arange(size))
    assert ((draws.run_starts <= draws.samples) & (draws.samples < draws.run_stops)).all()


@given(sizes, slots, st.lists(st.integers(0, 10**5), min_size=1, max_size=20))
def test_a_position_does_not_depend_on_what_else_is_drawn(size, slots, positions):
    order = Order([size, 50], 3, slots, [2, 1])
    together = order.draw(np.array(positions)).samples
    assert together.tolist() == [order.draw(np.array([position])).samples[0] for position in positions]


def test_seeds_and_epochs_differ():
    first, second = Order([20_000], 0, 64).draw(np.arange(40_000)).samples.reshape(2, -1)
    other = Order([20_000], 1, 64).draw(np.arange(20_000)).samples
    assert (first == second).mean() < 0.01 and (first == other).mean() < 0.01


@pytest.mark.parametrize("size", [2000, 10_000, 2**17, 1_000_003])
@pytest.mark.parametrize("layout", ["sorted", "periodic"])
def test_batches_mix_classes_as_well_as_a_plain_shuffle(size, layout):
    samples = Order([size], 0, 64).draw(np.arange(64 * 200)).samples.reshape(200, 64)
    classes = samples * 32 // size if layout == "sorted" else samples % 32
    expected = 32 * (1 - (31 / 32) ** 64)
    assert np.mean([len(set(batch)) for batch in classes]) > expected - 0.7


@pytest.mark.parametrize("slots", [64, 448, 4096])
def test_each_run_belongs_to_one_slot_and_ends_on_its_last_draw(slots):
    size = 200_003
    draws = Order([size], 5, slots).draw(np.arange(size) + size)
    long = draws.run_stops - draws.run_starts > 1
    starts, places = draws.run_starts[long], np.flatnonzero(long)
    assert len(set(zip(starts, places % slots, strict=True))) == len(set(starts))
    assert sorted(dict(zip(starts, places, strict=True)).values()) == places[draws.ends_run[long]].tolist()
    assert draws.ends_run.sum() < size / 10


def test_weights_hold_in_every_batch_and_sources_keep_their_epochs():
    samples = Order([100, 30_000, 500], 0, 64, [1, 2, 5]).draw(np.arange(64 * 2000)).samples
    sources = np.searchsorted([100, 30_100], samples, "right")
    assert np.allclose(np.bincount(sources) / len(sources), [1 / 8, 2 / 8, 5 / 8], atol=0.002)
    assert ((sources == 0).reshape(-1, 64).sum(1) == 8).all()
    for first, stop in ((0, 100), (100, 30_100), (30_100, 30_600)):
        assert np.ptp(np.bincount(samples, minlength=30_600)[first:stop]) <= 2


def test_version_1_never_changes():
    positions = np.concatenate([np.arange(5000), 10**12 + np.arange(5000)])
    orders = [Order([1000], 1, 64), Order([10**9 + 7], 2, 4096), Order([50_000, 300], 3, 96, [3, 1])]
    drawn = [(order.draw(positions).samples.tolist(), order.replace(positions, 1).samples.tolist()) for order in orders]
    assert digest(drawn) == "b7aef95b07b33b9caf89f744"
