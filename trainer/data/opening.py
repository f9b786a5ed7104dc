"""Opening data on all ranks, and the preprocessing that suits a model."""

import dataclasses
from typing import Any

from dali_pipe.audio_transform import AudioTransform
from dali_pipe.dataset import Dataset, Sources
from dali_pipe.errors import InputError
from dali_pipe.image_transform import ImageTransform
from dali_pipe.selection import Selection, select
from dali_pipe.sources.record import SourceOptions
from dali_pipe.tokens import Tokenizer
from dali_pipe.transform import Transform
from trainer.models.spec import ModelSpec
from trainer.runtime.ranks import Ranks
from trainer.settings.config import AugmentationSettings, SourceSettings


def _shared_fields(settings: Any, target: type) -> dict[str, Any]:
    values = {field.name: getattr(settings, field.name, None) for field in dataclasses.fields(target)}
    return {name: value for name, value in values.items() if value is not None}


def source_options(settings: SourceSettings, spec: ModelSpec) -> SourceOptions:
    return SourceOptions(**_shared_fields(settings, SourceOptions), prefer_audio=spec.modality == "audio")


def make_transform(
    spec: ModelSpec, settings: SourceSettings, augmentation: AugmentationSettings | None = None
) -> Transform:
    """The model's own preprocessing, with the user's augmentation when training."""
    kind = AudioTransform if spec.modality == "audio" else ImageTransform
    return kind(**spec.preprocess | _shared_fields(augmentation, kind) | _shared_fields(settings, kind))


def open_dataset(
    sources: Sources,
    tokenizer: Tokenizer,
    spec: ModelSpec,
    settings: SourceSettings,
    ranks: Ranks,
    borrowed: bool = False,
) -> Dataset:
    """Rank 0 checks the files and indexes. The others trust its fingerprint, and index only if their cache lacks it."""
    options = source_options(settings, spec)

    def open_here(expected: str | None) -> Dataset:
        dataset = Dataset(
            sources, tokenizer, options, settings.index_dir, fingerprint=expected, borrowed_options=borrowed
        )
        if expected and dataset.fingerprint != expected:
            raise InputError(f"{' '.join(dataset.sources)}: has other content there than on rank 0")
        return dataset

    return ranks.first_then_all(open_here, lambda dataset: dataset.fingerprint)


def selection_of(settings: Any, **others: Any) -> Selection:
    return Selection(**_shared_fields(settings, Selection) | others)


def select_samples(dataset: Dataset, selection: Selection, tokenizer: Tokenizer, ranks: Ranks) -> Dataset:
    def select_here(expected: str | None) -> Dataset:
        view = select(dataset, selection, tokenizer)
        if expected and view.fingerprint != expected:
            raise InputError(f"{' '.join(dataset.sources)}: other samples are selected there than on rank 0")
        return view

    return dataset if selection == Selection() else ranks.first_then_all(select_here, lambda view: view.fingerprint)
