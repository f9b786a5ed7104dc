"""Which of a sample's captions a step gets."""

from collections.abc import Sequence

import numpy as np

from dali_pipe.base.hashing import below, mix, uniform
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.index_file import Entry
from dali_pipe.index.relations import ABSENT

_CAPTION = 102


def choose_captions(entries: Sequence[Entry], keys: np.ndarray | None, wanted: int = 1) -> np.ndarray:
    """[wanted, samples]: distinct ones, and `ABSENT` where a sample has no more. Without keys, the first ones."""
    counts = np.array([entry.caption_count or 1 for entry in entries], np.int64)
    places = np.arange(wanted)[:, None]
    if keys is None or counts.max() < 2:
        return np.where(places < counts, places, ABSENT)
    choices = (below(counts, keys, _CAPTION).astype(np.int64) + places) % counts
    if shared := {at: shares for at in np.flatnonzero(counts > 1).tolist() if (shares := entries[at].shares())}:
        # Each caption waits an exponential time at the rate of its share, and the earliest are drawn.
        owners, sizes = np.repeat(list(shared), counts[list(shared)]), counts[list(shared)]
        starts = np.cumsum(sizes) - sizes
        within = np.arange(len(owners)) - np.repeat(starts, sizes)
        waits = -np.log1p(-uniform(keys[owners], _CAPTION, within)) / np.concatenate(list(shared.values()))
        choices[:, list(shared)] = within[np.lexsort((waits, owners))][starts + places % sizes]
    return np.where(places < counts, choices, ABSENT)


def with_repeats(choices: np.ndarray) -> np.ndarray:
    """For each place, the place whose caption it has: where a sample has too few, they come round again."""
    return np.arange(len(choices))[:, None] % (choices != ABSENT).sum(0)


def padded_tokens(dataset: Dataset, entries: Sequence[Entry], choices: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """An absent caption is one end token, which costs a packed tower next to nothing."""
    if ABSENT not in choices and all(entry.token_bytes == 2 for entry in entries):
        stored = list(map(Entry.stored_tokens, entries, choices))
        ids, lengths = np.frombuffer(b"".join(stored), "<u2"), np.fromiter(map(len, stored), np.int64) // 2
    else:
        pairs = zip(entries, choices, strict=True)
        chosen = [entry.tokens(0)[-1:] if at == ABSENT else entry.tokens(at) for entry, at in pairs]
        ids, lengths = np.concatenate(chosen), np.fromiter(map(len, chosen), np.int64)
    tokens = np.full((len(entries), dataset.context_length), dataset.pad_id, np.int64)
    tokens[np.arange(dataset.context_length) < lengths[:, None]] = ids
    return tokens, lengths


def caption_ids(tokens: np.ndarray) -> np.ndarray:
    """Equal for equal rows."""
    return tokens @ mix(_CAPTION, np.arange(tokens.shape[1])).view(np.int64)
