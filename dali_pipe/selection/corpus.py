"""The documents that a set's queries are ranked against."""

from array import array
from typing import Any

import numpy as np

from dali_pipe.base.team import Team
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import document_id, image_id, stretches
from dali_pipe.index.index_file import name_to_id
from dali_pipe.selection.stored import cached_view


def scored_media(dataset: Dataset, team: Team) -> Dataset:
    """The samples whose media a score needs. A log's corpus outlives any selection, and has each document once."""
    if not dataset.is_ranked:
        return dataset
    whole = dataset.view(None) if "queries" in dataset.roles else dataset

    def choose() -> tuple[np.ndarray, dict[str, Any]]:
        marks = array("q")
        for number, (part, entry) in enumerate(sample for stretch in stretches(whole) for sample in stretch):
            about = number, part, entry
            marks.append(name_to_id(f"{image_id(whole, *about)} {document_id(whole, *about)} {entry.roles().title}"))
        return whole.in_whole()[np.sort(np.unique(marks, return_index=True)[1])], {}

    return cached_view(whole, ("corpus", whole.fingerprint), lambda: team.on_first(choose), team)[0]
