"""Finding the samples of a held-out set whose image, or group, is in the training data too."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import marks_of_sizes, media_sizes, read_contents, size_marks
from dali_pipe.index.metadata import CONTENT, GROUP, read_columns
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.subsets import cached_view


class Overlap(NamedTuple):
    is_trained_on: np.ndarray  # for each held-out sample
    has_media: np.ndarray


def contents_and_groups(
    dataset: Dataset, tokenizer: Tokenizer, wanted_marks: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Stretch by stretch. Where the index does not know a content, it is read, if its size is among those wanted."""
    first = 0
    for columns in read_columns(dataset.metadata_files(tokenizer), [CONTENT, GROUP]):
        start, end = first, first + len(columns[CONTENT])
        first, rows = end, np.arange(end - start)
        if dataset.selection:
            low, high = dataset.numbers.searchsorted([start, end]).tolist()
            start, end, rows = low, high, dataset.numbers[low:high] - start
        contents, groups = (columns[name].to_numpy()[rows] for name in (CONTENT, GROUP))
        if (unknown := contents == 0).any():
            if wanted_marks is not None:
                unknown &= np.isin(marks_of_sizes(media_sizes(dataset, start, end)), wanted_marks)
            contents[unknown] = read_contents(dataset, start + np.flatnonzero(unknown))
        yield contents, groups


def find_overlap(training: Dataset, held_out: Dataset, tokenizer: Tokenizer) -> Overlap:
    contents, groups = map(np.concatenate, zip(*contents_and_groups(held_out, tokenizer, None), strict=True))
    # A pair id counts only within its source, but a column that the user has named means the same in both.
    by_group = bool(training.options.group_column) and training.options.group_column == held_out.options.group_column
    known, found = contents != 0, np.zeros(len(contents), bool)
    for trained, trained_groups in contents_and_groups(training, tokenizer, np.unique(size_marks(contents[known]))):
        found |= known & np.isin(contents, trained)
        found |= (groups != 0) & np.isin(groups, trained_groups) if by_group else False
    return Overlap(found, known)


def without_overlap(training: Dataset, held_out: Dataset, tokenizer: Tokenizer) -> tuple[Dataset, int]:
    """What is left, and how many samples were trained on. If those are all, the set stays whole."""

    def choose() -> tuple[np.ndarray, dict[str, int]]:
        is_trained_on, has_media = find_overlap(training, held_out, tokenizer)
        numbers = held_out.numbers if held_out.selection else np.arange(len(held_out))
        is_left = ~is_trained_on | (not (has_media & ~is_trained_on).any())
        return numbers[is_left], {"overlap": int(is_trained_on.sum())}

    trained = training.fingerprint, [training.index_of(part).name for part in training.parts]
    view, about = cached_view(held_out, (trained, held_out.fingerprint, held_out.media_stamp()), choose)
    return view, about["overlap"]
