"""Made-up batches that cost nothing to produce, for measuring the step alone."""

import itertools
from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from dali_pipe.base.device import to_device
from dali_pipe.base.hashing import below, uniform
from dali_pipe.feed.packing import RowPacker
from dali_pipe.index.tokens import TokenCodec, Tokenizer
from dali_pipe.loading.batch import Batch, packing_to_device
from trainer.models.spec import ModelSpec
from trainer.models.trial_input import synthetic_images, synthetic_media
from trainer.runtime.ranks import Ranks
from trainer.settings.plan import Plan

_DISTINCT_STEPS = 32
_SENTENCE = "a photo of two red boats in the water near a city"


def caption_lengths(positions: np.ndarray, context: int, seed: int = 0) -> np.ndarray:
    """Like web captions: log-normal with a mean of 20 tokens, and about one in a hundred fills CLIP's context."""
    normal = np.sqrt(-2 * np.log1p(-uniform(seed, 1, positions))) * np.cos(2 * np.pi * uniform(seed, 2, positions))
    return np.clip(np.rint(np.exp(2.8 + 0.65 * normal)), 3, context).astype(np.int64)


def synthetic_loader_media(spec: ModelSpec, count: int, device: torch.device) -> Any:
    """As the training loader hands it over: images are in 8 bits."""
    if spec.modality == "audio":
        return synthetic_media(spec, count, device)
    options: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    return synthetic_images(spec, count, lambda shape: torch.randint(256, shape, dtype=torch.uint8, **options))


def synthetic_batch(
    media: Any, codec: TokenCodec, positions: np.ndarray, lengths: np.ndarray, device: torch.device, texts: int = 1
) -> Batch:
    """Each sample has so many `texts`, in blocks. `positions` and `lengths` have a value for each text."""
    columns = np.arange(codec.context_length)
    if (codec.vocab_size or 0) > 1000:
        tokens = 300 + below(min(codec.vocab_size or 0, 20_000) - 300, positions[:, None], columns)
    else:  # only ids that it has given are sure to exist
        known = np.array(codec.encode([_SENTENCE])[0] or [codec.pad_id])
        known = known[1:-1] if len(known) > 2 else known
        tokens = known[below(len(known), positions[:, None], columns)]
    tokens[columns >= lengths[:, None]] = codec.pad_id
    tokens[np.arange(len(tokens)), lengths - 1] = codec.end_id
    if codec.start_id is not None:
        tokens[:, 0] = codec.start_id
    samples = positions[: len(positions) // texts]
    batch = Batch(media, to_device(tokens, device), lengths, to_device(samples, device), samples)
    if texts > 1:
        batch.arrays["caption_ids"] = to_device(positions.reshape(texts, -1).T.copy(), device)
    return batch


def synthetic_batches(
    plan: Plan, spec: ModelSpec, tokenizer: Tokenizer, ranks: Ranks, start: int, packer: RowPacker | None
) -> Generator[Batch, None, None]:
    """The same few steps' batches over and over, made beforehand, as a feed would make them in its own process."""
    batch_size, global_batch_size, seed = plan.micro_batch, plan.global_batch, plan.config.seed
    codec, share, device = TokenCodec(tokenizer), global_batch_size // ranks.size, ranks.device
    media, captions = synthetic_loader_media(spec, batch_size, device), plan.config.captions_per_image

    def make(first: int) -> Batch:
        positions = (first + np.arange(batch_size) + (np.arange(captions)[:, None] << 40)).ravel()
        lengths = caption_lengths(positions, codec.context_length, seed)
        batch = synthetic_batch(media, codec, positions, lengths, device, captions)
        batch.packing = packing_to_device(packer(batch.lengths), device) if packer else None
        return batch

    offsets = range(ranks.rank * share, (ranks.rank + 1) * share, batch_size)
    steps = [[make(step * global_batch_size + offset) for offset in offsets] for step in range(_DISTINCT_STEPS)]
    for step in itertools.count(start):
        yield from steps[step % _DISTINCT_STEPS]
