"""Made-up batches that cost nothing to produce, for measuring the step alone."""

import itertools
from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from dali_pipe.audio_features import finish_clips
from dali_pipe.audio_transform import AudioTransform
from dali_pipe.batch import Batch, packing_to_device, to_device
from dali_pipe.hashing import below, uniform
from dali_pipe.image_transform import ImageTransform
from dali_pipe.packing import RowPacker
from dali_pipe.tokens import TokenCodec, Tokenizer
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec
from trainer.runtime.ranks import Ranks

_DISTINCT_STEPS = 32


def caption_lengths(positions: np.ndarray, context: int, seed: int = 0) -> np.ndarray:
    """Like web captions: log-normal with a mean of 20 tokens, and about one in a hundred fills CLIP's context."""
    normal = np.sqrt(-2 * np.log1p(-uniform(seed, 1, positions))) * np.cos(2 * np.pi * uniform(seed, 2, positions))
    return np.clip(np.rint(np.exp(2.8 + 0.65 * normal)), 3, context).astype(np.int64)


def synthetic_media(spec: ModelSpec, count: int, device: torch.device) -> Any:
    generator = torch.Generator(device).manual_seed(0)
    if spec.modality == "audio":
        transform = AudioTransform(**spec.preprocess)
        sound = 0.1 * torch.randn(count, transform.clip_samples, device=device, generator=generator)
        return finish_clips(transform, sound, np.full(count, transform.clip_samples), np.zeros((count, 3)))
    shape = ImageTransform(**spec.preprocess).shape
    return torch.randn(count, *shape, 3, device=device, generator=generator).permute(0, 3, 1, 2)


def synthetic_loader_media(spec: ModelSpec, count: int, device: torch.device) -> Any:
    """As the training loader hands it over: images are in 8 bits."""
    if spec.modality == "audio":
        return synthetic_media(spec, count, device)
    shape, generator = ImageTransform(**spec.preprocess).shape, torch.Generator(device).manual_seed(0)
    return torch.randint(256, (count, *shape, 3), generator=generator, dtype=torch.uint8, device=device).permute(
        0, 3, 1, 2
    )


@torch.no_grad()
def feature_width(encoder: Encoder) -> int:
    """Found by trying, because each library has another name for it. Leaves the encoder in evaluation mode."""
    return encoder.eval().encode_media(synthetic_media(encoder.spec, 1, encoder.logit_scale.device)).shape[-1]


def synthetic_batch(
    media: Any, codec: TokenCodec, positions: np.ndarray, lengths: np.ndarray, device: torch.device
) -> Batch:
    columns = np.arange(codec.context_length)
    tokens = 300 + below(min(codec.vocab_size or 1000, 20_000) - 300, positions[:, None], columns)
    tokens[columns >= lengths[:, None]] = codec.pad_id
    tokens[np.arange(len(tokens)), lengths - 1] = codec.end_id
    if codec.start_id is not None:
        tokens[:, 0] = codec.start_id
    return Batch(media, to_device(tokens, device), lengths, to_device(positions, device), positions)


def synthetic_batches(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    ranks: Ranks,
    batch_size: int,
    global_batch_size: int,
    seed: int,
    start: int,
    packer: RowPacker | None = None,
) -> Generator[Batch, None, None]:
    """The same few steps' batches over and over, made beforehand, as a feed would make them in its own process."""
    codec, share, device = TokenCodec(tokenizer), global_batch_size // ranks.size, ranks.device
    media = synthetic_loader_media(spec, batch_size, device)

    def make(first: int) -> Batch:
        positions = first + np.arange(batch_size)
        batch = synthetic_batch(media, codec, positions, caption_lengths(positions, codec.context_length, seed), device)
        batch.packing = packing_to_device(packer(batch.lengths), device) if packer else None
        return batch

    offsets = range(ranks.rank * share, (ranks.rank + 1) * share, batch_size)
    steps = [[make(step * global_batch_size + offset) for offset in offsets] for step in range(_DISTINCT_STEPS)]
    for step in itertools.count(start):
        yield from steps[step % _DISTINCT_STEPS]
