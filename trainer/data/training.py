"""The training data, real or synthetic, and its loader."""

import contextlib
import logging
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.feed.layout import Layout
from dali_pipe.feed.related import RelatedPlan
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.relations import Relations
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.loading.batch import Batch
from dali_pipe.loading.loader import Loader
from dali_pipe.media.transform import Transform
from dali_pipe.selection.subsets import select
from trainer.data.opening import (
    make_transform,
    open_dataset,
    refuse_mixed_splits,
    selection_of,
    source_options,
)
from trainer.data.synthetic import synthetic_batches
from trainer.models.spec import ModelSpec
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.plan import Plan
from trainer.store.checkpoint import Checkpoint

log = logging.getLogger("daliclip")


def as_format_1_read_it(
    config: TrainConfig, spec: ModelSpec, tokenizer: Tokenizer, ranks: Ranks, run: Checkpoint
) -> Dataset | None:
    """None if it is other data now. Most sets are read today as they were then, and those share today's index."""
    for is_format_1 in () if config.is_synthetic else (False, True):
        with contextlib.suppress(InputError):
            options = source_options(config, spec, is_format_1=is_format_1)
            dataset = open_dataset(config.train_data, tokenizer, options, config.index_dir, ranks)
            chosen = select(dataset, selection_of(config, is_format_1=True), tokenizer, ranks)
            if chosen.fingerprint == run.state["data_fingerprint"]:
                return chosen
    return None


def _needs_pairs_only(
    config: TrainConfig, spec: ModelSpec, tokenizer: Tokenizer, ranks: Ranks, run: Checkpoint
) -> bool:
    """Whether only the reading without roles gives the samples that a run began on."""
    for is_pairs_only in () if config.is_synthetic else (False, True):
        with contextlib.suppress(InputError):
            options = replace(source_options(config, spec), is_pairs_only=is_pairs_only)
            dataset = open_dataset(config.train_data, tokenizer, options, config.index_dir, ranks)
            chosen = select(dataset, selection_of(config), tokenizer, ranks)
            if chosen.fingerprint == run.state["data_fingerprint"] and not dataset.roles:
                return is_pairs_only
    return False


def open_training_set(
    config: TrainConfig, spec: ModelSpec, tokenizer: Tokenizer, ranks: Ranks, run: Checkpoint | None = None
) -> Dataset | None:
    if config.is_synthetic:
        return None
    is_pairs_only = bool(run and run.is_pairs_only and _needs_pairs_only(config, spec, tokenizer, ranks, run))
    options = replace(source_options(config, spec), is_pairs_only=is_pairs_only)
    dataset = open_dataset(config.train_data, tokenizer, options, config.index_dir, ranks)
    refuse_mixed_splits(dataset, ranks, "held-out samples would be trained on")
    for understood in dataset.understood:
        log.info(understood.line)
    captions, cut = dataset.total("captions"), dataset.total("cut_captions")
    log.info(
        f"data: {len(dataset):,} samples in {len(dataset.parts):,} file(s); {captions:,} captions, "
        f"{cut / max(1, captions):.1%} of them cut to {dataset.context_length} tokens"
    )
    chosen = select(dataset, selection_of(config), tokenizer, ranks)
    if chosen.selection:
        log.info(f"training on {len(chosen):,} of them")
    return chosen


def prefetch_for(asked: int, accumulation: int) -> int:
    """An accumulating step takes no new batch during its first pass, which is about a quarter of its time."""
    return max(asked, -(-accumulation // 4))


@dataclass(frozen=True)
class TrainData:
    plan: Plan
    spec: ModelSpec
    tokenizer: Tokenizer
    ranks: Ranks
    dataset: Dataset | None  # None where it is synthetic
    is_format_1: bool = False  # see `dali_pipe.base.format_1`
    relations: Relations | None = None  # where the task uses grades, titles or negatives
    layout: Layout = Layout()

    @property
    def size(self) -> int:
        return len(self.dataset) if self.dataset else 0

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint if self.dataset else "synthetic"

    def at_size(self, image_size: int) -> "TrainData":
        preprocess = self.spec.preprocess | {"size": image_size}
        if preprocess.get("max_patches"):  # as many as that square has
            preprocess["max_patches"] = (image_size // preprocess["patch_size"]) ** 2
        return replace(self, spec=replace(self.spec, preprocess=preprocess))

    def transform(self) -> Transform:
        return make_transform(self.spec, self.plan.config, self.plan.config)

    def loader(self, start: int, **options: Any) -> Loader:
        plan, config, ranks = self.plan, self.plan.config, self.ranks
        assert self.dataset
        if self.relations:  # a frozen tower's features are then of distinct images and texts, and not of samples
            arrays = dict(options.pop("arrays", {}))
            frozen = {tower: arrays.pop(tower) for tower in ("media", "text") if tower in arrays}
            options |= {"arrays": arrays, "related": RelatedPlan(self.relations, frozen)}
        return Loader(
            self.dataset,
            plan.micro_batch,
            self.transform(),
            device=ranks.device,
            seed=config.seed,
            start_step=start,
            rank=ranks.rank,
            world_size=ranks.size,
            global_batch_size=plan.global_batch,
            weights=config.train_weights,
            augment=config.augment,
            threads=config.decode_threads or ranks.cores,
            prefetch=prefetch_for(config.prefetch, plan.accumulation),
            hardware_share=config.hardware_decoder_share,
            normalize=False,
            layout=self.layout,
            buffer_bytes=int(config.read_buffer_gb * 2**30),
            **options,
        )

    def batches(self, start: int, **options: Any) -> Generator[Batch, None, None]:
        if self.dataset:
            return iter(self.loader(start, **options))
        return synthetic_batches(self.plan, self.spec, self.tokenizer, self.ranks, start, options.get("packer"))
