"""Opening data on all ranks, and loaders that suit a model."""

import dataclasses
import logging
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from dali_pipe.audio_transform import AudioTransform
from dali_pipe.batch import Batch
from dali_pipe.dataset import Dataset, Sources
from dali_pipe.errors import InputError
from dali_pipe.image_transform import ImageTransform
from dali_pipe.loader import Loader
from dali_pipe.sources.record import SourceOptions
from dali_pipe.tokens import Tokenizer
from dali_pipe.transform import Transform
from trainer.data.synthetic import synthetic_batches
from trainer.models.spec import ModelSpec
from trainer.runtime.ranks import Ranks
from trainer.settings.config import AugmentationSettings, SourceSettings, TrainConfig

log = logging.getLogger("daliclip")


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
    opened: list[Dataset] = []

    def open_here(fingerprint: str | None = None) -> str:
        opened.append(
            Dataset(
                sources,
                tokenizer,
                source_options(settings, spec),
                settings.index_dir,
                fingerprint=fingerprint,
                borrowed_options=borrowed,
            )
        )
        return opened[0].fingerprint

    expected = ranks.on_first(open_here)
    problem = None
    try:
        if not ranks.is_first and open_here(expected) != expected:
            problem = f"{' '.join(opened[0].sources)}: rank {ranks.rank} sees other content there than rank 0 does"
    except InputError as error:
        problem = f"on rank {ranks.rank}: {error}"
    if problems := [problem for problem in ranks.gather(problem) if problem]:
        raise InputError(problems[0])
    return opened[0]


@dataclass
class TrainData:
    """The training data, real or synthetic. Batches need a `config` whose batch sizes are settled."""

    config: TrainConfig
    spec: ModelSpec
    tokenizer: Tokenizer
    ranks: Ranks
    dataset: Dataset | None

    @classmethod
    def open(cls, config: TrainConfig, spec: ModelSpec, tokenizer: Tokenizer, ranks: Ranks) -> "TrainData":
        if config.is_synthetic:
            return cls(config, spec, tokenizer, ranks, None)
        dataset = open_dataset(config.train_data, tokenizer, spec, config, ranks)
        captions, cut = dataset.total("captions"), dataset.total("cut_captions")
        log.info(
            f"data: {len(dataset):,} samples in {len(dataset.parts):,} file(s); {captions:,} captions, "
            f"{cut / max(1, captions):.1%} of them cut to {dataset.context_length} tokens"
        )
        return cls(config, spec, tokenizer, ranks, dataset)

    @property
    def size(self) -> int:
        return len(self.dataset) if self.dataset else 0

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint if self.dataset else "synthetic"

    def transform(self) -> Transform:
        return make_transform(self.spec, self.config, self.config)

    def loader(self, start: int, **options: Any) -> Loader:
        config, ranks = self.config, self.ranks
        assert self.dataset and isinstance(config.batch_size, int) and config.global_batch_size
        return Loader(
            self.dataset,
            config.batch_size,
            self.transform(),
            device=ranks.device,
            seed=config.seed,
            start_step=start,
            rank=ranks.rank,
            world_size=ranks.size,
            global_batch_size=config.global_batch_size,
            weights=config.train_weights,
            augment=config.augment,
            threads=config.decode_threads or ranks.cores,
            prefetch=max(config.prefetch, config.global_batch_size // (ranks.size * config.batch_size)),
            hardware_share=config.hardware_decoder_share,
            normalize=False,
            buffer_bytes=int(config.read_buffer_gb * 2**30),
            **options,
        )

    def batches(self, start: int, **options: Any) -> Generator[Batch, None, None]:
        if self.dataset:
            return iter(self.loader(start, **options))
        config = self.config
        assert isinstance(config.batch_size, int) and config.global_batch_size
        return synthetic_batches(
            self.spec,
            self.tokenizer,
            self.ranks,
            config.batch_size,
            config.global_batch_size,
            config.seed,
            start,
            options.get("packer"),
        )
