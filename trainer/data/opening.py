"""Opening data on all ranks, and the preprocessing that suits a model."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.index.borrowed_options import fitting_options
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.media.audio_transform import AudioTransform
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.media.transform import Transform
from dali_pipe.selection.subsets import Selection
from dali_pipe.sources import is_shard
from dali_pipe.sources.classes import ask_for_names
from dali_pipe.sources.columns import MINED_COLUMNS
from dali_pipe.sources.record import SourceOptions
from dali_pipe.sources.sets import Sources
from trainer.models.spec import ModelSpec
from trainer.runtime.ranks import Ranks
from trainer.settings.config import AugmentationSettings, SourceSettings


def _shared_fields(settings: Any, target: type) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name, None) for field in dataclasses.fields(target)}
    return {name: value for name, value in values.items() if value not in (None, ())}


def source_options(settings: SourceSettings, spec: ModelSpec, **others: Any) -> SourceOptions:
    if getattr(settings, "task", None) == "probe":  # its --classes choose among the labels, and make no captions
        others["classes"] = None
    return SourceOptions(**_shared_fields(settings, SourceOptions) | others, prefer_audio=spec.modality == "audio")


def make_transform(
    spec: ModelSpec, settings: SourceSettings, augmentation: AugmentationSettings | None = None
) -> Transform:
    """The model's own preprocessing, with the user's augmentation when training."""
    kind = AudioTransform if spec.modality == "audio" else ImageTransform
    return kind(**spec.preprocess | _shared_fields(augmentation, kind) | _shared_fields(settings, kind))


def plain_transform(
    spec: ModelSpec, settings: SourceSettings, augmentation: AugmentationSettings | None = None
) -> Transform:
    """With the model's own resize filter, where a run's settings hold the one for training too."""
    limits = SourceSettings(max_pixels=settings.max_pixels, pixel_range=settings.pixel_range)
    return make_transform(spec, limits, augmentation)


def image_transform(spec: ModelSpec, settings: SourceSettings) -> ImageTransform:
    """For the tools that decode samples themselves, whatever the model takes."""
    transform = plain_transform(spec, settings)
    return transform if isinstance(transform, ImageTransform) else ImageTransform(max_pixels=settings.max_pixels)


def open_dataset(
    sources: Sources,
    tokenizer: Tokenizer,
    options: SourceOptions,
    index_dir: str | None,
    ranks: Ranks,
    borrowed: bool = False,
) -> Dataset:
    return Dataset(sources, tokenizer, options, index_dir, team=ranks, borrowed_options=borrowed)


def as_the_run_read_it(
    read: Callable[[SourceOptions], Dataset], options: SourceOptions, is_pairs_only: bool
) -> Dataset:
    """For a run that began before columns' names made search logs. Other sets share today's index."""
    if not is_pairs_only or any(getattr(options, name) for name in MINED_COLUMNS if name != "id_column"):
        return read(options)
    with contextlib.suppress(InputError):
        if not (dataset := read(options)).roles:
            return dataset
    return read(dataclasses.replace(options, is_pairs_only=True))


def open_with_fitting_options(
    source: str,
    tokenizer: Tokenizer,
    options: SourceOptions,
    index_dir: str | None,
    ranks: Ranks,
    lender: Dataset | None,
) -> Dataset:
    """`options` were chosen for other data, so those that do not fit this are left out."""
    read = functools.partial(Dataset, source, tokenizer, index_dir=index_dir, borrowed_options=True)
    fitting = ranks.on_first(lambda: fitting_options(options, read, lender))
    return open_dataset(source, tokenizer, fitting, index_dir, ranks, borrowed=True)


def refuse_mixed_splits(dataset: Dataset, ranks: Ranks, consequence: str) -> None:
    if complaint := ranks.on_first(dataset.mixed_splits):
        raise InputError(f"{consequence}. {complaint}")


def check_classes_can_be_scored(dataset: Dataset, needs_prompts: bool) -> None:
    classes, sources = dataset.classes(), range(len(dataset.sources))
    # Shards that are sorted by class each have other labels too.
    are_whole_sets = len(dataset.parts) == len(sources) > 1 and not any(is_shard(of.file.path) for of in dataset.parts)
    labels = [{*dataset.of_source(number).labels()} for number in sources if are_whole_sets]
    differ = any(
        len(a & b) < min(len(a), len(b)) / 2 and min(len(a), len(b)) > 1 for a, b in itertools.pairwise(labels)
    )
    if classes.is_pooled or (differ and not dataset.source_options[0].classes):
        raise InputError(
            f"{' '.join(dataset.sources[:3])}: holds sets with different classes, whose scores cannot be pooled. "
            "Give each as NAME=SRC, or name the classes that they share with --classes."
        )
    if needs_prompts and classes.are_unnamed and not dataset.total("captioned"):
        raise ask_for_names(dataset.sources[0], classes)


def selection_of(settings: Any, **others: Any) -> Selection:
    return Selection(**_shared_fields(settings, Selection) | others)
