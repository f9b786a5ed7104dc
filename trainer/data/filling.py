"""Filling a side array for a set, part by part, so that other sets and selections share its rows."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dali_pipe.base.errors import StorageError
from dali_pipe.base.hashing import digest, digest_of_array
from dali_pipe.base.team import Team
from dali_pipe.feed.side_arrays import Rows, SideArray
from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset, file_of
from dali_pipe.index.reader import MISSING
from dali_pipe.storage.fs import cache_write
from dali_pipe.storage.handover import Disks
from trainer.data.row_store import Compute, Need, RowStore, writing

log = logging.getLogger("daliclip")

_TRIAL = "trial.json"
_NEARLY_ALL = 0.75  # of a part; then the rest is computed too, so that its rows outlast a small change of selection


def stretch_by_stretch(compute: Callable[[range, int], Rows]) -> Compute:
    """For work that shares nothing between them."""
    return lambda spans, view: (compute(span, view) for span in spans)


def is_same_trial(earlier: np.ndarray, trial: np.ndarray) -> bool:
    return earlier.shape == trial.shape and bool(np.linalg.norm(earlier - trial) <= 1e-3 * np.linalg.norm(trial))


def located(
    kind: str, describe: Callable[[], tuple[SideArray, object, np.ndarray]], dataset: Dataset, team: Team
) -> SideArray:
    """`describe` gives, on rank 0, an array, what its rows depend on but for the data, and those of a made-up input.

    A name cannot cover the code that computes the rows, so the made-up ones are kept with them.
    """
    cache, leads = dataset.cache, Disks(team, dataset.cache.folder).leads
    array, depends_on, trial = team.on_first(describe)
    name = team.broadcast(digest(depends_on), 0)

    def agrees(folder: Path) -> bool:
        cache.use(dataset.sources, [name])
        cache.pull([folder / _TRIAL])
        try:
            earlier = np.array(json.loads((folder / _TRIAL).read_bytes()))
        except (OSError, ValueError):
            return not any(folder.glob("*.rows"))
        return is_same_trial(earlier, trial)

    def keep(folder: Path) -> None:
        if not (folder / _TRIAL).exists() or not any(folder.glob("*.rows")):
            with writing(folder), cache_write(folder / _TRIAL) as file:
                file.write(json.dumps(trial.tolist()).encode())
        cache.push([folder / _TRIAL])

    folders = (cache.folder / "arrays" / f"{kind}-{name}-{revision}" for revision in itertools.count())
    folder = next(of for of in folders if all(team.gather(team.on_all(lambda: not leads or agrees(of)))))  # noqa: B023
    if not folder.name.endswith("-0") and not team.broadcast(folder.exists(), 0):
        log.warning(f"{folder.parent}: the rows stored there are stale, as the model now gives other outputs")
    team.on_all(lambda: keep(folder) if leads else None)
    return replace(array, folder=folder)


def media_keys(dataset: Dataset, team: Team) -> list[str]:
    def key(part: Part) -> str:
        return digest(
            part.summary.text_digest, dataset.media_stamp(part), dataset.source_options[part.source].media_column
        )

    return team.on_first(lambda: list(map(key, dataset.parts)))


def fill_plain(array: SideArray, need: Need, compute: Compute, dataset: Dataset, team: Team, title: str) -> SideArray:
    """For rows that are not of samples."""
    store = RowStore(array, {need.key}, dataset.cache, team, title)
    store.check_room([need], 1)
    if not store.has(need):
        store.compute([need], compute, lambda *_: None, 1)
    return store.array([(need, need.span, None, 0)], None)


def fill(
    array: SideArray,
    dataset: Dataset,
    keys: Sequence[str],
    make_compute: Callable[[Dataset], Compute],
    team: Team,
    title: str,
) -> SideArray:
    """`keys` stand for the rows of each whole part. Afterwards every rank can read all rows."""
    spans, whole_spans = dataset.spans(), dataset.view(None).spans()
    places = [at for at, span in enumerate(spans) if span]

    def is_whole(at: int) -> bool:  # a view's crop follows from the sample's number
        return not array.views and len(spans[at]) >= _NEARLY_ALL * len(whole_spans[at])

    def own_key(at: int) -> str:
        rows = dataset.in_whole(spans[at].start, spans[at].stop) - whole_spans[at].start if dataset.selection else None
        return digest(keys[at], rows is not None and digest_of_array(rows), array.views and spans[at].start)

    own_keys = team.on_first(lambda: {at: own_key(at) for at in places if not is_whole(at)})
    store = RowStore(array, {*keys, *own_keys.values()}, dataset.cache, team, title)
    chosen = {
        at: Need(key, spans[at])
        for at, key in own_keys.items()
        if array.views or not store.has(Need(keys[at], whole_spans[at]))
    }
    entire = dataset.of_parts(in_entire := [at for at in places if at not in chosen])
    whole = {at: Need(keys[at], span) for at, span in zip(in_entire, entire.spans(), strict=True)}
    rows_a_sample = dataset.total("captions") / dataset.total("samples") if array.per_caption else 1
    store.check_room([*whole.values(), *chosen.values()], rows_a_sample)
    passes = [(of, list(needs.values())) for of, needs in ((entire, whole), (dataset, chosen))]
    passes = [(samples, needs) for samples, needs in passes if not all(map(store.has, needs))]
    if not passes:
        log.info(f"{title}: using the rows stored in {array.folder}")
    for samples, needs in passes:
        _compute(store, samples, needs, make_compute(samples), rows_a_sample, None if array.per_caption else team)

    def served(at: int) -> tuple[Need, range, np.ndarray | None, int]:
        if at in chosen or len(spans[at]) == len(whole_spans[at]):
            return chosen.get(at) or whole[at], spans[at], None, spans[at].start
        return whole[at], spans[at], dataset.in_whole(spans[at].start, spans[at].stop), whole_spans[at].start

    return store.array(list(map(served, places)), dataset.selection)


def _compute(
    store: RowStore, samples: Dataset, needs: list[Need], compute: Compute, rows_a_sample: float, readers: Team | None
) -> None:
    """`readers` is the team, where it reads media."""

    def missing_file(sample: int, reason: str) -> str | None:
        return file_of(*samples.entry(sample)) if reason.startswith(MISSING) else None

    missing_before = readers.on_first(samples.count_missing_files) if readers else 0
    store.compute(needs, compute, missing_file, rows_a_sample)
    if readers:
        check_files_stayed(samples, missing_before, readers)


def check_files_stayed(dataset: Dataset, missing_before: int, team: Team) -> None:
    if team.on_first(dataset.count_missing_files) > missing_before:
        raise StorageError(
            f"{dataset.sources[0]}: some of its files went away while they were read. Run the same command again."
        )
