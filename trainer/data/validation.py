"""Opening the validation sets, and telling whether they are the ones that the run has scored before."""

import logging
import zlib
from typing import NamedTuple

from dali_pipe.dataset import Dataset
from dali_pipe.hashing import digest
from dali_pipe.overlap import describe_overlap
from dali_pipe.reader import Reader
from dali_pipe.side_arrays import SideArray
from trainer.data.opening import open_dataset, select_samples, selection_of
from trainer.data.training import TrainData
from trainer.settings.validation_names import given_sets, lasting_names, named_sources, ranking_set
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
    stored_media: SideArray | None = None


def open_validation_sets(data: TrainData) -> list[ValidationSet]:
    config, ranks = data.plan.config, data.ranks
    given = given_sets(config.val_data, config.val_split)
    if not given:
        return []
    sources = list(named_sources(given).values())
    datasets = [
        open_dataset(source, data.tokenizer, data.spec, config, ranks, borrowed=True)
        for source in sources[: len(config.val_data)]
    ]
    for source, dataset in zip(sources, datasets, strict=False):
        remarks = [own.mixed_splits for own in dataset.understood if own.mixed_splits]
        if overlap := ranks.on_first(lambda: data.dataset and describe_overlap(data.dataset, dataset)):  # noqa: B023
            remarks.append(f"--val-data {source}: {overlap}, so its scores will flatter")
        for remark in remarks:
            log.warning(remark)
    if config.val_split and data.dataset:
        held_out = selection_of(config, held_out=True, max_samples=None)
        datasets.append(select_samples(data.dataset.view(None), held_out, data.tokenizer, ranks))
        log.info(f"holding out {len(datasets[-1]):,} samples")
    keys = ranks.on_first(lambda: [_content_key(dataset) for dataset in datasets])
    source_keys = [source_key(source, vars(config)) for source in sources]
    earlier = ranks.on_first(
        lambda: read_record(RunFolder(config.output), dict(zip(source_keys, keys, strict=True))).names
    )
    names = lasting_names(given, keys, earlier)
    place = ranking_set(config.best_metric, given, names)
    chooses_best = [other == place for other in range(len(names))]
    return list(map(ValidationSet, names, datasets, keys, source_keys, chooses_best))


def _content_key(dataset: Dataset) -> str:
    """The fingerprint covers all names, captions and labels but no media, so the bytes of some samples are added."""
    reader = Reader(dataset)
    numbers = sorted({len(dataset) * share // _SAMPLES_COMPARED for share in range(_SAMPLES_COMPARED)})
    media = (reader.read_range(number, number + 1)[0][2] for number in numbers)
    return digest(dataset.fingerprint, [None if isinstance(data, str) else zlib.crc32(data) for data in media])
