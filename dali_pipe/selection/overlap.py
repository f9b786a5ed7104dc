"""Finding the samples of a held-out set whose image is in the training data too."""

from collections.abc import Iterator

import numpy as np

from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import marks_of_sizes, media_sizes, read_contents, size_marks
from dali_pipe.index.metadata import CONTENT, read_columns
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.subsets import cached_view


def _contents(dataset: Dataset, tokenizer: Tokenizer, wanted_marks: np.ndarray | None) -> Iterator[np.ndarray]:
    """Stretch by stretch. Where the index does not know a content, it is read, if its size is among those wanted."""
    first = 0
    for columns in read_columns(dataset.metadata_files(tokenizer), [CONTENT]):
        start, end = first, first + len(columns[CONTENT])
        first, rows = end, np.arange(end - start)
        if dataset.selection:
            low, high = dataset.numbers.searchsorted([start, end]).tolist()
            start, end, rows = low, high, dataset.numbers[low:high] - start
        contents = columns[CONTENT].to_numpy()[rows]
        if (unknown := contents == 0).any():
            if wanted_marks is not None:
                unknown &= np.isin(marks_of_sizes(media_sizes(dataset, start, end)), wanted_marks)
            contents[unknown] = read_contents(dataset, start + np.flatnonzero(unknown))
        yield contents


def without_overlap(training: Dataset, held_out: Dataset, tokenizer: Tokenizer) -> tuple[Dataset, int]:
    """What is left, and how many samples were trained on. If those are all, the set stays whole."""

    def choose() -> tuple[np.ndarray, dict[str, int]]:
        contents = np.concatenate(list(_contents(held_out, tokenizer, None)))
        has_media, is_trained_on = contents != 0, np.zeros(len(contents), bool)
        for trained in _contents(training, tokenizer, np.unique(size_marks(contents[has_media]))):
            is_trained_on |= has_media & np.isin(contents, trained)
        is_left = ~is_trained_on | (not (has_media & ~is_trained_on).any())
        return held_out.in_whole()[is_left], {"overlap": int(is_trained_on.sum())}

    trained = training.fingerprint, [training.index_of(part).name for part in training.parts]
    view, about = cached_view(held_out, (trained, held_out.fingerprint, held_out.media_stamp()), choose)
    return view, about["overlap"]
