"""Opening the validation sets, and telling whether they are the ones that the run has scored before."""

import logging
import zlib
from dataclasses import replace
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.reader import Reader
from dali_pipe.selection.overlap import without_overlap
from dali_pipe.selection.subsets import Selection, select
from trainer.data.opening import (
    check_classes_can_be_scored,
    open_dataset,
    open_with_fitting_options,
    refuse_mixed_splits,
    selection_of,
    source_options,
)
from trainer.data.training import TrainData
from trainer.settings.validation_names import given_sets, lasting_names, named_sets, ranking_set
from trainer.store.retention_record import read_record, source_key
from trainer.store.run_folder import RunFolder

log = logging.getLogger("daliclip")
_SAMPLES_COMPARED = 128


class ValidationSet(NamedTuple):
    name: str
    dataset: Dataset
    key: str  # of the content, so that a copy elsewhere has the same one
    source_key: str
    chooses_best: bool
    overlap: int  # samples that were left out, because they are trained on
    weight: float | None  # in the mean of all sets
    stored_media: SideArray | None = None


def open_validation_sets(data: TrainData) -> list[ValidationSet]:
    config, ranks = data.plan.config, data.ranks
    given = given_sets(config.val_data, config.val_split)
    if not given:
        return []
    sets = list(named_sets(given).values())
    sources = [entry.source for entry in sets]
    datasets = [
        _open_set(str(replace(entry, name=None, weight=None)), data)
        for entry in sets[: len(sets) - bool(config.val_split)]
    ]
    overlaps = [0] * len(sources)
    for at, dataset in enumerate(datasets):
        datasets[at], overlaps[at] = _less_overlap(dataset, data)
    if config.val_split and data.dataset:
        held_out = selection_of(config, held_out=True, max_samples=None, is_format_1=data.is_format_1)
        datasets.append(select(data.dataset.view(None), held_out, data.tokenizer, ranks))
        log.info(f"holding out {len(datasets[-1]):,} samples")
    keys = ranks.on_first(lambda: [_content_key(dataset) for dataset in datasets])
    source_keys = [source_key(source, vars(config)) for source in sources]
    earlier = ranks.on_first(
        lambda: read_record(RunFolder(config.output), dict(zip(source_keys, keys, strict=True))).names
    )
    names = lasting_names(given, keys, earlier)
    place = ranking_set(config.best_metric, given, names)
    chooses_best = [other == place for other in range(len(names))]
    return list(
        map(ValidationSet, names, datasets, keys, source_keys, chooses_best, overlaps, [entry.weight for entry in sets])
    )


def _open_set(source: str, data: TrainData) -> Dataset:
    config = data.plan.config
    options = data.dataset.options if data.dataset else source_options(config, data.spec)
    try:
        dataset = open_with_fitting_options(source, data.tokenizer, options, config.index_dir, data.ranks, data.dataset)
        data.ranks.on_first(lambda: check_classes_can_be_scored(dataset, needs_prompts=config.task == "contrastive"))
    except InputError:
        if not data.is_format_1:
            raise
        options = source_options(config, data.spec, is_format_1=True)
        return open_dataset(source, data.tokenizer, options, config.index_dir, data.ranks, borrowed=True)
    if data.dataset and dataset.is_ranked and "titles" in data.dataset.roles - dataset.roles:
        log.warning(
            f"--val-data {source}: is scored without titles, which the training data has. Give it title_column."
        )
    if not data.is_format_1:
        refuse_mixed_splits(dataset, data.ranks, "--val-data would score training samples too")
    return select(dataset, Selection(), data.tokenizer, data.ranks)


def _less_overlap(dataset: Dataset, data: TrainData) -> tuple[Dataset, int]:
    """To name the training data itself is to ask for a score on it."""
    training, source = data.dataset, " ".join(dataset.sources)
    if not training or data.is_format_1 or data.plan.config.keep_overlap or dataset.is_named_in(training.sets):
        return dataset, 0
    view, count = without_overlap(training, dataset, data.tokenizer, data.ranks)
    if count and view.fingerprint == dataset.fingerprint:
        raise InputError(
            f"--val-data {source}: all its {'queries' if dataset.is_ranked else 'images'} are in the training data "
            "too. Hold some out with --val-split, or score them on purpose with --keep-overlap."
        )
    if count:
        log.info(f"--val-data {source}: {count:,} of its samples are trained on, and are left out of its scores")
    return view, count


def _content_key(dataset: Dataset) -> str:
    """The fingerprint covers all names, captions and labels but no media, so the bytes of some samples are added."""
    reader = Reader(dataset)
    numbers = sorted({len(dataset) * share // _SAMPLES_COMPARED for share in range(_SAMPLES_COMPARED)})
    media = (reader.read_range(number, number + 1)[0][2] for number in numbers)
    key = digest(dataset.fingerprint, [None if isinstance(data, str) else zlib.crc32(data) for data in media])
    classes = dataset.classes()
    is_plain = not classes.templates and classes.words == tuple(of.replace("_", " ") for of in dataset.labels())
    return key if is_plain else digest(key, classes)
