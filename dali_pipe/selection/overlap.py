"""Finding the samples of a held-out set whose image, or in a search log whose query, is in the training data too."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np

from dali_pipe.base.hashing import digest
from dali_pipe.base.team import Team
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import marks_of_sizes, read_contents, stretches
from dali_pipe.index.index_file import name_to_id
from dali_pipe.index.metadata import CONTENT, GROUP, whole_columns
from dali_pipe.index.stretches import metadata_stretches
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.stored import cached_view
from dali_pipe.sources.judgements import read_judged
from dali_pipe.sources.roles import query_name

_MOST_PLAIN_PAIRS = 1_000_000  # among more captions, a query is bound to occur by chance


def _contents(
    dataset: Dataset, tokenizer: Tokenizer, places: Sequence[int] | None = None, wanted_marks: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Stretch by stretch. Where the index does not know a content, it is read, if its size is among those wanted."""
    whole = dataset.view(None)
    for stretch in metadata_stretches(dataset, tokenizer, [CONTENT], places):
        contents = stretch.columns[CONTENT].to_numpy()[rows := stretch.selected()]
        if (unknown := contents == 0).any():
            if wanted_marks is not None:
                unknown &= np.isin(marks_of_sizes(stretch.media_sizes()[rows]), wanted_marks)
            contents[unknown] = read_contents(whole, stretch.first + rows[unknown])
        yield contents


def _are_trained_on(contents: np.ndarray, training: Dataset, tokenizer: Tokenizer, team: Team) -> np.ndarray:
    """Each rank looks through some of the training data."""
    distinct, places = np.unique(contents, return_inverse=True)

    def look() -> np.ndarray:
        seen, own = np.zeros(len(distinct), bool), team.share(range(len(training.parts)))
        for trained in _contents(training, tokenizer, own, np.unique(distinct[distinct != 0] >> 32)):
            nearest = distinct.searchsorted(trained).clip(max=len(distinct) - 1)
            seen[nearest[distinct[nearest] == trained]] = True
        return seen

    return np.logical_or.reduce(team.gather(team.on_all(look)))[places] & (contents != 0)


def _queries(dataset: Dataset, tokenizer: Tokenizer) -> np.ndarray:
    if "queries" not in dataset.roles:  # a log may have been made into plain pairs
        captions = (text for stretch in stretches(dataset) for _, entry in stretch for text in entry.texts().captions)
        return np.fromiter((name_to_id(query_name(text)) for text in captions), np.int64)
    return whole_columns(dataset.metadata_files(tokenizer), [GROUP])[0][dataset.in_whole()]


def _without_judged_queries(trained: np.ndarray, held_out: Dataset) -> tuple[Dataset, int]:
    given = held_out.sets[0]
    judged = read_judged(str(given.queries), str(given.judgements), held_out.source_options[0].encoding)
    names = np.array([name_to_id(query_name(query.text)) for query in judged.queries.values() if not query.media])
    seen = names[np.isin(names, trained)]
    if len(seen) in (0, len(judged.queries)):
        return held_out, len(seen)
    view = copy.copy(held_out)
    view.left_out_queries, view.fingerprint = frozenset(seen.tolist()), digest(view.fingerprint, seen.tolist())
    return view, len(seen)


def without_overlap(training: Dataset, held_out: Dataset, tokenizer: Tokenizer, team: Team) -> tuple[Dataset, int]:
    """What is left, and how many samples were trained on. If those are all, the set stays as it is."""
    is_judged = bool(held_out.sets[0].queries) or "grades" in held_out.roles
    if is_judged and "queries" not in training.roles and len(training) > _MOST_PLAIN_PAIRS:
        return held_out, 0
    if held_out.sets[0].queries:
        return team.on_all(lambda: _without_judged_queries(_queries(training, tokenizer), held_out))

    def choose_queries() -> tuple[np.ndarray, dict[str, int]]:
        queries = _queries(held_out, tokenizer)
        is_trained_on = np.isin(queries, _queries(training, tokenizer)) & (queries != 0)
        is_left = ~is_trained_on | is_trained_on[queries != 0].all()
        return held_out.in_whole()[is_left], {"overlap": int(is_trained_on.sum())}

    def choose() -> tuple[np.ndarray, dict[str, int]]:
        contents = team.on_first(lambda: np.concatenate(list(_contents(held_out, tokenizer))))
        has_media, is_trained_on = contents != 0, _are_trained_on(contents, training, tokenizer, team)
        is_left = ~is_trained_on | (not (has_media & ~is_trained_on).any())
        return held_out.in_whole()[is_left], {"overlap": int(is_trained_on.sum())}

    both = training.fingerprint, list(map(training.name_of, training.parts)), held_out.fingerprint
    if is_judged or "queries" in held_out.roles & training.roles:
        view, about = cached_view(held_out, both, lambda: team.on_first(choose_queries), team)
    else:
        view, about = cached_view(held_out, (both, team.on_first(held_out.media_stamp)), choose, team)
    return view, about["overlap"]
