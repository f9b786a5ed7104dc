"""Made-up input, for finding out about a model by running it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dali_pipe.base.errors import InputError
from dali_pipe.media.audio_features import finish_clips
from dali_pipe.media.audio_transform import AudioTransform
from dali_pipe.media.image_transform import ImageTransform
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec

_PHOTOS = ((375, 500), (500, 333), (360, 640), (400, 400), (333, 500))


def synthetic_media(spec: ModelSpec, count: int, device: torch.device) -> Any:
    generator = torch.Generator(device).manual_seed(0)
    if spec.modality == "audio":
        transform = AudioTransform(**spec.preprocess)
        sound = 0.1 * torch.randn(count, transform.clip_samples, device=device, generator=generator)
        return finish_clips(transform, sound, np.full(count, transform.clip_samples), np.zeros((count, 3)))
    return synthetic_images(spec, count, lambda shape: torch.randn(shape, device=device, generator=generator))


def synthetic_images(spec: ModelSpec, count: int, pixels: Callable[[tuple[int, ...]], torch.Tensor]) -> Any:
    transform = ImageTransform(**spec.preprocess)
    shape = (transform.max_patches, 3 * transform.patch_size**2) if transform.max_patches else (*transform.shape, 3)
    return transform.finish(pixels((count, *shape)), transform.parameters(np.resize(_PHOTOS, (count, 2)), None))


@torch.no_grad()
def feature_width(encoder: Encoder) -> int:
    """Found by trying, because each library has another name for it. Leaves the encoder in evaluation mode."""
    return encoder.eval().encode_media(synthetic_media(encoder.spec, 1, encoder.logit_scale.device)).shape[-1]


def keep_dimensions(encoder: Encoder, dim: int | None) -> Encoder:
    """For --dim."""
    if dim and dim > (width := feature_width(encoder)):
        raise InputError(f"--dim {dim}: this model's embeddings have {width} dimensions")
    encoder.media.width = encoder.text.width = dim
    return encoder
