"""Opening the validation sets, and telling whether they are the ones that the run has scored before."""

import zlib
from typing import NamedTuple

from dali_pipe.dataset import Dataset
from dali_pipe.hashing import digest
from dali_pipe.reader import Reader
from dali_pipe.side_arrays import SideArray
from trainer.data.opening import open_dataset
from trainer.data.training import TrainData
from trainer.settings.validation_names import lasting_names, named_sources, ranking_set
from trainer.store.retention_record import read_record, source_key
from trainer.store.run_folder import RunFolder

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
    sources = list(named_sources(config.val_data).values())
    if not sources:
        return []
    datasets = [open_dataset(source, data.tokenizer, data.spec, config, ranks, borrowed=True) for source in sources]
    keys = ranks.on_first(lambda: [_content_key(dataset) for dataset in datasets])
    source_keys = [source_key(source, vars(config)) for source in sources]
    earlier = ranks.on_first(
        lambda: read_record(RunFolder(config.output), dict(zip(source_keys, keys, strict=True))).names
    )
    names = lasting_names(config.val_data, keys, earlier)
    place = ranking_set(config.best_metric, config.val_data, names)
    chooses_best = [other == place for other in range(len(names))]
    return list(map(ValidationSet, names, datasets, keys, source_keys, chooses_best))


def _content_key(dataset: Dataset) -> str:
    """The fingerprint covers all names, captions and labels but no media, so the bytes of some samples are added."""
    reader = Reader(dataset)
    numbers = sorted({len(dataset) * share // _SAMPLES_COMPARED for share in range(_SAMPLES_COMPARED)})
    media = (reader.read_range(number, number + 1)[0][2] for number in numbers)
    return digest(dataset.fingerprint, [None if isinstance(data, str) else zlib.crc32(data) for data in media])
