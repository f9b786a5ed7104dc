"""Which sample sits at each position of a run: a pure function of the seed and the global batch size.

An epoch shuffles blocks of neighbouring samples and deals the result out to lanes. A lane belongs to one slot of the
global batch and works through its blocks one at a time. So a batch draws on as many blocks as it has slots, and
however the slots are divided among ranks, each block is read by one rank, once.
"""

from collections.abc import Sequence

import numpy as np

from dali_pipe.base.hashing import below, mix, permute
from dali_pipe.index.reader import Draws

# Checkpoints record this. Any change to the samples, crops or captions drawn needs a new version beside the old one.
VERSION = 1

BLOCK = 32
WANTED_LANES = 1024
# Sets up to this size get a plain shuffle: blocks would mix them poorly, and they stay in the page cache anyway.
SMALL_SET = 8192
_WEIGHT_UNITS = 1 << 20
_EPOCH, _TURN, _LEAD, _ITEM, _ROTATION, _SOURCE, _REPLACEMENT, _BLOCK_TURN = range(8)


class Order:
    """The order of one source, or of several mixed by weight. Samples are numbered through all sources."""

    def __init__(self, sizes: Sequence[int], seed: int, slots: int, weights: Sequence[float] = ()) -> None:
        self.sizes = np.array(sizes if weights else [sum(sizes)], np.int64)
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.seed = seed
        self.slots = slots
        self.weights = list(weights)

    def draw(self, positions: np.ndarray) -> Draws:
        sources, local_positions = self._choose_sources(positions)
        columns = np.zeros((4, len(positions)), np.int64)
        for source in np.unique(sources):
            chosen = sources == source
            columns[:, chosen] = self._shuffle(int(source), local_positions[chosen])
        samples, starts, stops = columns[:3] + self.firsts[sources]
        return Draws(samples, starts, stops, columns[3].astype(bool))

    def replace(self, positions: np.ndarray, attempt: int) -> Draws:
        """Stand-ins for bad samples, from the same source."""
        sources, _ = self._choose_sources(positions)
        samples = self.firsts[sources] + below(self.sizes[sources], self.seed, _REPLACEMENT, positions, attempt)
        return Draws(samples, samples, samples + 1, np.ones(len(samples), bool))

    def _choose_sources(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each slot takes turns between the sources, so how far it is into each follows from the batch number."""
        turns, slots = np.divmod(positions, self.slots)
        last = len(self.sizes) - 1
        sources = np.full(len(positions), last)
        for source in range(last):
            share = max(1, round(self.weights[source] / sum(self.weights[source:]) * _WEIGHT_UNITS))
            # Phases spread evenly over the slots keep every single batch close to the weights.
            ranking = permute(slots, self.slots, np.repeat(mix(self.seed, _SOURCE, source), len(slots)))
            taken, rest = np.divmod(turns * share + ranking * _WEIGHT_UNITS // self.slots, _WEIGHT_UNITS)
            undecided = sources == last
            chosen = undecided & (rest + share >= _WEIGHT_UNITS)
            turns = np.where(chosen, taken, np.where(undecided, turns - taken, turns))
            sources[chosen] = source
        return sources, turns * self.slots + slots

    def _shuffle(self, source: int, positions: np.ndarray) -> Draws:
        size = int(self.sizes[source])
        epochs, places = np.divmod(positions, size)
        keys = mix(self.seed, _EPOCH, source, epochs)
        if size <= SMALL_SET:
            samples = permute(places, size, keys)
            return Draws(samples, samples, samples + 1, np.ones(len(samples), bool))

        lanes_per_slot = max(1, min(size // (2 * BLOCK * self.slots), -(-WANTED_LANES // self.slots)))
        staggered = size >= 4 * BLOCK * lanes_per_slot * self.slots
        places, starts, stops = self._deal(size, places, keys, lanes_per_slot, staggered)
        blocks = places // BLOCK
        starts, stops = np.maximum(starts, blocks * BLOCK), np.minimum(stops, (blocks + 1) * BLOCK)
        whole = blocks < size // BLOCK
        # Long lanes all begin with the end of a block. Turning such blocks makes that end any stretch of them.
        turns = below(BLOCK, keys, _BLOCK_TURN, blocks) * (staggered & whole & (stops - starts < BLOCK))
        seams = (blocks + 1) * BLOCK - turns
        past = places >= seams
        starts, stops = (
            np.where(past, np.maximum(starts, seams), starts),
            np.where(past, stops, np.minimum(stops, seams)),
        )
        ends_run = places == stops - 1
        # Each run begins at a sample of its own, or data with a short period would line up across the batch.
        places = starts + (places - starts + below(BLOCK, keys, _ITEM, starts)) % (stops - starts)

        stored_blocks = blocks.copy()
        stored_blocks[whole] = permute(blocks[whole], size // BLOCK, keys[whole])
        # The rotation gives each epoch other block boundaries.
        samples = (places + (stored_blocks - blocks - past) * BLOCK + turns + below(size, keys, _ROTATION)) % size
        starts, stops = samples - (places - starts), samples + (stops - places)
        wraps = (starts < 0) | (stops > size)
        return Draws(samples, np.where(wraps, samples, starts), np.where(wraps, samples + 1, stops), ends_run | wraps)

    def _deal(
        self, size: int, places: np.ndarray, keys: np.ndarray, lanes_per_slot: int, staggered: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Map places in the epoch to places in the shuffled blocks, with the stretch that the lane is walking."""
        lane_count = lanes_per_slot * self.slots
        full_rows, longer_lanes = divmod(size, lane_count)
        rows, columns = np.divmod(places, lane_count)
        # A slot visits its lanes in another order on each row, so that batches keep meeting new blocks.
        turns = np.where(rows < full_rows, below(lanes_per_slot, keys, _TURN, rows, columns % self.slots), 0)
        lanes = (columns + turns * self.slots) % lane_count
        lengths = full_rows + (lanes < longer_lanes)
        starts = lanes * full_rows + np.minimum(lanes, longer_lanes)
        # Long lanes start a little way in, or they might all need their next block on the same step.
        leads = below(BLOCK if staggered else 1, keys, _LEAD, lanes)
        wrapped = rows + leads >= lengths
        return (
            starts + (rows + leads) % lengths,
            np.where(wrapped, starts, starts + leads),
            starts + np.where(wrapped, leads, lengths),
        )
