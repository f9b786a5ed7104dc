"""A training set's size and weight, from one file of it where indexing them all would take long."""

from typing import NamedTuple

import numpy as np

from dali_pipe.index.catalogue import is_indexed, report_problems
from dali_pipe.index.dataset import Dataset, file_of
from dali_pipe.index.indexing import files_of
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.subsets import is_selective, select
from dali_pipe.sources.discover import discover
from dali_pipe.sources.sets import single_sources
from dali_pipe.storage import fs
from trainer.data.opening import selection_of, source_options
from trainer.models.spec import ModelSpec
from trainer.settings.config import TrainConfig

_INDEXED_WHOLE, _SAMPLES_SEEN = 1 << 28, 500  # bytes; samples


class Survey(NamedTuple):
    dataset: Dataset  # that was looked at
    scale: float  # the whole set's bytes over its
    is_selection_ignored: bool
    media_bytes: float  # of a sample
    caption_tokens: float
    index_bytes: float


def survey(config: TrainConfig, spec: ModelSpec, tokenizer: Tokenizer) -> Survey:
    sets, options, selection = single_sources(config.train_data), source_options(config, spec), selection_of(config)
    listings = [discover(entry.source) for entry in sets]
    report_problems([problem for listing in listings for problem in listing.problems])
    files = [part for listing in listings for part in listing.parts]
    total, first = sum(part.size for part in files), listings[0].parts[0]
    if (
        total <= _INDEXED_WHOLE
        or len(files) == 1
        or is_indexed(config.train_data, tokenizer, options, config.index_dir)
    ):
        dataset = select(Dataset(config.train_data, tokenizer, options, config.index_dir), selection, tokenizer)
        scale, is_ignored = 1.0, False
    else:
        dataset = Dataset(first.path, tokenizer, sets[0].options(options), config.index_dir)
        scale = total / first.size
        is_ignored = is_selective(dataset, selection) or any(of.where or of.keys or of.max_samples for of in sets)
    seen = list(dataset.spread(_SAMPLES_SEEN))
    paths = [path for sample in seen if (path := file_of(*sample))]
    sizes = [stat.size for stat in fs.stat_all(paths) if stat] + [entry.size for _, entry in seen if entry.size]
    lengths = [length for _, entry in seen for length in entry.lengths()]
    cached = (file for index in map(dataset.index_of, dataset.parts) for file in files_of(index) if file.exists())
    index_bytes = scale * sum(file.stat().st_size for file in cached)
    return Survey(dataset, scale, is_ignored, float(np.mean(sizes or 0)), float(np.mean(lengths or 1)), index_bytes)
