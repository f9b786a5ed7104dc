"""What `eval` takes from a run: how its own data was read, and which samples it was trained on."""

import contextlib
import dataclasses
import functools
import logging
import posixpath
from typing import Any, TypeVar

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.index.catalogue import is_indexed
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.selection.overlap import without_overlap
from dali_pipe.selection.subsets import select
from dali_pipe.sources.columns import MINED_COLUMNS
from dali_pipe.sources.discover import cut_split
from dali_pipe.sources.sets import DescribedSet, described, sets_of, single_sources, split_sources
from dali_pipe.storage import fs
from trainer.data.opening import as_the_run_read_it, selection_of, source_options
from trainer.models.spec import ModelSpec
from trainer.runtime.ranks import Ranks
from trainer.settings.data import SourceSettings
from trainer.settings.passes import PassSettings
from trainer.settings.setting import flag
from trainer.store.checkpoint import Checkpoint

log = logging.getLogger("daliclip")
Settings = TypeVar("Settings", bound=PassSettings)
_READING = [field.name for field in dataclasses.fields(SourceSettings) if field.name != "index_dir"]
_INDEXED_FOR_THIS = 1_000_000  # samples; a larger training set is compared only where its index is at hand


def _files(sources: Any) -> set[str]:
    return {cut_split(source)[0] for source in split_sources(sources)}


def with_runs_reading(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Flags that were given stay. A split is only the run's if all that led to it is the same."""
    run, is_split = checkpoint.config, bool(getattr(settings, "val_split", None))
    names = []
    given, trained = _files(settings.data), _files(checkpoint.state["sources"])
    has_moved = is_split and {*map(posixpath.basename, given)} == {*map(posixpath.basename, trained)}
    if given <= trained or has_moved:
        names = [*_READING, *("where", "keys") * is_split]
        names = [name for name in names if (name, run.task) != ("classes", "probe")]  # which its head has
    validated = list(map(described, run.val_data))
    with contextlib.suppress(InputError, StorageError):  # they may have gone since
        validated += sets_of(run.val_data, with_published=True) if run.template else sets_of(run.val_data)
    if names or given <= {cut_split(source)[0] for entry in validated for source in entry.source.split("::")}:
        names += ["template"]
    usual = {field.name: field.default for field in dataclasses.fields(settings)}
    taken = {name: getattr(run, name) for name in names if getattr(settings, name) == usual[name] != getattr(run, name)}
    if is_split and "where" in names and run.val_split and settings.val_split > run.val_split:  # type: ignore[attr-defined]
        raise InputError(f"--val-split: this run held out only {run.val_split:g}, and was trained on the rest")
    if taken:
        log.info(f"as in the run: {', '.join(f'{flag(name)} {value!r}' for name, value in taken.items())}")
    of_run = [*validated, *single_sources(checkpoint.state["sources"])]
    data = tuple(str(_as_described(entry, of_run, settings, is_split)) for entry in single_sources(settings.data))
    return dataclasses.replace(settings, data=data, **taken)


def search_columns_of(checkpoint: Checkpoint, settings: PassSettings) -> dict[str, str]:
    """Those that the run read this data with, if it validated on it. As then, a set may lack them."""
    run = checkpoint.config
    columns = {name: getattr(run, name) for name in MINED_COLUMNS if getattr(run, name) and not getattr(settings, name)}
    validated = {fs.absolute(source) for entry in run.val_data for source in _files(described(entry).source)}
    return columns if columns.keys() - {"id_column"} and _files(settings.data) <= validated else {}


def _as_described(
    entry: DescribedSet, of_run: list[DescribedSet], settings: PassSettings, is_split: bool
) -> DescribedSet:
    """The run's description of a source fills in what neither this command's nor its flags say."""
    known = next((other for other in of_run if fs.absolute(other.source) == entry.source), entry)
    left_out = {"name", "weight", *(() if is_split else ("where", "keys", "max_samples"))}
    flags = vars(settings) | {"templates": getattr(settings, "template", None)}
    taken = {name: value for name, value in vars(known).items() if name not in left_out and not flags.get(name)}
    return DescribedSet(**taken | {name: value for name, value in vars(entry).items() if value})


def less_what_was_trained_on(
    dataset: Dataset, checkpoint: Checkpoint, spec: ModelSpec, tokenizer: Tokenizer, index_dir: str | None, ranks: Ranks
) -> tuple[Dataset, int]:
    run, sources = checkpoint.config, checkpoint.state["sources"]
    options = source_options(run, spec)
    is_small = checkpoint.metadata.get("epoch_size", 0) <= _INDEXED_FOR_THIS and not any(map(fs.is_remote, sources))
    try:
        if not sources or not (is_small or ranks.on_first(lambda: is_indexed(sources, tokenizer, options, index_dir))):
            return dataset, 0
        read = functools.partial(Dataset, sources, tokenizer, index_dir=index_dir, team=ranks, borrowed_options=True)
        training = as_the_run_read_it(read, options, checkpoint.is_pairs_only)
        training = select(training, selection_of(run, is_format_1=checkpoint.has_format_1_rules), tokenizer, ranks)
        view, count = without_overlap(training, dataset, tokenizer, ranks)
    except (InputError, StorageError) as error:
        log.info(f"the run's training data cannot be compared with this: {error}")
        return dataset, 0
    if count:
        fate = "they are left out" if view.fingerprint != dataset.fingerprint else "these are scores on training data"
        log.info(f"{dataset.sources[0]}: the run was trained on {count:,} of its samples, so {fate}")
    return view, count
