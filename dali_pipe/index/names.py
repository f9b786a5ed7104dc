"""What outputs call a sample: its key, and where other images have that key too, its file before it."""

import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from dali_pipe.base.hashing import mix
from dali_pipe.base.team import Team
from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.index_file import OWN_FILE, Entry, name_to_id
from dali_pipe.index.metadata import KEY
from dali_pipe.index.stretches import Stretch, metadata_stretches
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.storage.database import HASHED_KEY, database

_ROW_BYTES = 120


def _shared_folders(dataset: Dataset) -> int:
    """The length of what all parts' paths begin with."""
    return len(posixpath.commonprefix([part.file.path for part in dataset.parts]).rpartition("/")[0]) + 1


def _forms(file: str, key: str, offset: int) -> tuple[str, str, str]:
    return key, f"{file}/{key}", f"{file}/{key}@{offset}"


def _images(stretch: Stretch) -> dict[str, Any]:
    records, file = stretch.records(), name_to_id(stretch.part.file.path)
    images = np.where(records["media_id"], records["media_id"], mix(file, records["offset"])).view(np.int64)
    if (is_loose := records["place"] == OWN_FILE).any():
        images[is_loose] = list(map(hash, filter(None, stretch.files())))
    return {"key": stretch.columns[KEY], "file": np.full(len(images), file), "image": images}


def _form_needed(whole: Dataset, tokenizer: Tokenizer) -> int:
    if whole.options.id_column or next(whole.spread(1))[1].roles().document:  # the user has said what counts as one
        return 0
    with database(whole.cache, "telling keys apart", len(whole), _ROW_BYTES) as tables:
        stretches = metadata_stretches(whole, tokenizer, [KEY])
        tables.load("samples", "key UHUGEINT, file BIGINT, image BIGINT", map(_images, stretches), HASHED_KEY)
        clash = "SELECT 1 FROM samples GROUP BY {} HAVING min(image) <> max(image) LIMIT 1"
        return 1 + bool(tables.value(clash.format("key, file"))) if tables.value(clash.format("key")) else 0


class SampleNames:
    """All ranks make it together. A selection changes no name."""

    def __init__(self, dataset: Dataset, tokenizer: Tokenizer, team: Team) -> None:
        self._dataset, self._shared = dataset, _shared_folders(dataset)
        self._form = team.on_first(lambda: _form_needed(dataset.view(None), tokenizer))

    def of(self, part: Part, entry: Entry) -> str:
        return _forms(part.file.path[self._shared :], entry.texts().key, entry.offset)[self._form]

    def of_number(self, number: int) -> str:
        return self.of(*self._dataset.entry(number))


def samples_named(whole: Dataset, tokenizer: Tokenizer, names: Collection[str]) -> Iterator[tuple[str, int]]:
    """Those of the names that the set has, each with its samples' numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    endings = [name[start.end() :] for name in names for start in re.finditer("^|/", name)]
    keys = pa.array([key.encode(errors="replace") for end in endings for key in (end, end.rpartition("@")[0])])
    keys, shared = keys.cast(pa.string()), _shared_folders(whole)
    for stretch in metadata_stretches(whole, tokenizer, [KEY]):
        may_be = pc.is_in(stretch.columns[KEY], keys).to_numpy(zero_copy_only=False)
        for number in stretch.numbers[may_be].tolist():
            part, entry = whole.entry(number)
            forms = _forms(part.file.path[shared:], entry.texts().key, entry.offset)
            yield from ((name, number) for name in forms if name in names)
