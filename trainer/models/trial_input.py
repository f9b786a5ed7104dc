"""Made-up input, for finding out about a model by running it."""

from typing import Any

import numpy as np
import torch

from dali_pipe.base.errors import InputError
from dali_pipe.media.audio_features import finish_clips
from dali_pipe.media.audio_transform import AudioTransform
from dali_pipe.media.image_transform import ImageTransform
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec


def synthetic_media(spec: ModelSpec, count: int, device: torch.device) -> Any:
    generator = torch.Generator(device).manual_seed(0)
    if spec.modality == "audio":
        transform = AudioTransform(**spec.preprocess)
        sound = 0.1 * torch.randn(count, transform.clip_samples, device=device, generator=generator)
        return finish_clips(transform, sound, np.full(count, transform.clip_samples), np.zeros((count, 3)))
    shape = ImageTransform(**spec.preprocess).shape
    return torch.randn(count, *shape, 3, device=device, generator=generator).permute(0, 3, 1, 2)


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
