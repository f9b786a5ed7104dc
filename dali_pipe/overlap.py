"""Noticing validation samples that are in the training data too."""

import itertools

import numpy as np

from dali_pipe.dataset import Dataset
from dali_pipe.metadata import GROUP, NAME, metadata_path, read_columns
from dali_pipe.reader import Reader

_STRETCHES_SEEN, _COMPARED = 128, 32


def _hashes(dataset: Dataset) -> np.ndarray:
    """Of the first two million samples at most, and only where the index has them: each name's and each group's."""
    paths = (metadata_path(dataset.index_of(part)) for part in dataset.parts[:_STRETCHES_SEEN])
    stretches = read_columns(list(itertools.takewhile(lambda path: path.exists(), paths)), [NAME, GROUP])
    found = [[own[NAME].to_numpy(), own[GROUP].to_numpy()] for own in itertools.islice(stretches, _STRETCHES_SEEN)]
    hashes = np.concatenate([np.zeros((2, 0), np.int64), *found], axis=1)
    return hashes[:, dataset.numbers[: dataset.numbers.searchsorted(hashes.shape[1])]] if dataset.selection else hashes


def describe_overlap(training: Dataset, validation: Dataset) -> str | None:
    """Equal names only raise a suspicion, which the bytes of some of them confirm."""
    (names, groups), (held_names, held_groups) = _hashes(training), _hashes(validation)
    suspects, order = np.flatnonzero(np.isin(held_names, names)), np.argsort(names)
    tried, same = suspects[:: len(suspects) // _COMPARED + 1].tolist(), 0
    readers = Reader(training), Reader(validation)
    for sample in tried:
        first, end = (names.searchsorted(held_names[sample], side, order) for side in ("left", "right"))  # type: ignore[call-overload]
        own = readers[1].read_range(sample, sample + 1)[0][2]
        twins = (readers[0].read_range(other, other + 1)[0][2] for other in order[first:end][:4].tolist())
        same += not isinstance(own, str) and any(own == twin for twin in twins)
    if same:
        about = "about " * (len(tried) < len(suspects))
        return f"{about}{len(suspects) * same // len(tried):,} of its samples have an image that is trained on"
    if training.options.group_column and (count := np.isin(held_groups, groups[groups != 0]).sum()):
        return f"{count:,} of its samples belong to a group that is trained on"
    return None
