"""Using a trained model from Python."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.base.processes import usable_cores
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import encode_known
from dali_pipe.media.header_check import Bytes
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.sources.class_lists import read_templates
from dali_pipe.sources.class_names import are_of_imagenet, imagenet_templates, words_for
from trainer.data.opening import make_transform
from trainer.evaluation.embedding import embed_media, embed_tokens
from trainer.evaluation.zero_shot import class_prompts
from trainer.models.registry import Blueprint, trained_model
from trainer.runtime.precision import Precision
from trainer.settings.config import ModelSettings, SourceSettings

Media = str | os.PathLike | bytes | Image.Image | np.ndarray | Tensor
_BATCH = 64


class Model:
    """Gives unit-length float32 embeddings on the CPU, with the preprocessing that the model was trained for."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self.encoder = blueprint.build().to(device).eval()
        self._codec = TokenCodec(blueprint.tokenizer())
        self._transform = make_transform(blueprint.spec, SourceSettings())
        self._precision = Precision("fp32", device)

    def encode_text(self, texts: str | Sequence[str]) -> Tensor:
        codec, texts = self._codec, [texts] if isinstance(texts, str) else list(texts)
        if not texts:
            return self.encode_text("")[:0]
        tokens = encode_known(texts, codec)
        chunks = (tokens[start : start + _BATCH] for start in range(0, len(tokens), _BATCH))
        return torch.cat(
            [
                embed_tokens(self.encoder, chunk, codec.context_length, codec.pad_id, self._precision).cpu()
                for chunk in chunks
            ]
        )

    def encode_image(self, images: Media | Sequence[Media]) -> Tensor:
        """Each image is a path, a file's bytes, a Pillow image, or an array or tensor, which may hold a batch.

        Arrays have their channels first or last, and are uint8 or floats from 0 to 1. Floats of the model's own input
        shape that go below 0 count as normalised already.
        """
        if not isinstance(transform := self._transform, ImageTransform):
            return self.encode_audio(images)
        items = _listed(images, batch_dimensions=4)
        ready = [item for item in items if isinstance(item, np.ndarray) and item.shape == (3, *transform.shape)]
        if (
            len(ready) == len(items)
            and not transform.max_patches
            and any(item.dtype.kind == "f" and item.min() < 0 for item in ready)
        ):
            parts = (torch.from_numpy(np.stack(ready[at : at + _BATCH])).float() for at in range(0, len(ready), _BATCH))
            return torch.cat(
                [embed_media(self.encoder, part.to(self._precision.device), self._precision).cpu() for part in parts]
            )
        return self._encode_media([_as_picture(item) if isinstance(item, np.ndarray) else item for item in items])

    def encode_audio(self, clips: Media | Sequence[Media], sample_rate: int | None = None) -> Tensor:
        """Each clip is a path, a file's bytes, or one channel of floats at `sample_rate` (default: the model's)."""
        if isinstance(self._transform, ImageTransform):
            return self.encode_image(clips)
        rate = sample_rate or self._transform.sample_rate  # type: ignore[attr-defined]
        items = _listed(clips, batch_dimensions=2)
        return self._encode_media([_as_wave(item, rate) if isinstance(item, np.ndarray) else item for item in items])

    def classify(self, media: Media | Sequence[Media], classes: Sequence[str], templates: Sequence[str] = ()) -> Tensor:
        """Zero-shot probabilities [samples, classes]. Each template has {} for the class, and several are averaged."""
        if isinstance(classes, str) or not classes:
            raise InputError("classes must be a list of names")
        templates = [templates] if isinstance(templates, str) else templates
        words = [words_for(name) for name in classes]
        usual = imagenet_templates() if are_of_imagenet(classes) else ()
        encode_known(words, self._codec)
        prompts = class_prompts(words, read_templates(templates) or usual, self.encoder.spec.modality)
        texts = self.encode_text(prompts).unflatten(0, (len(classes), -1))
        return (
            self.encoder.logit_terms()[0].item() * self.encode_image(media) @ F.normalize(texts.mean(1), dim=-1).T
        ).softmax(1)

    def _encode_media(self, items: Sequence[Media]) -> Tensor:
        from dali_pipe.loading.decoder import decode_checked

        if not items:  # only the model knows how wide its embeddings are
            return self._encode_media([self._transform.good_file()])[:0]
        parts, device = [], self._precision.device
        for start in range(0, len(items), _BATCH):
            chunk = items[start : start + _BATCH]
            try:
                media = decode_checked(self._transform, [self._check(item, False) for item in chunk], usable_cores())
            except Unusable as reason:
                for item in chunk:  # only to name it
                    self._check(item, True)
                raise InputError(f"an input: {reason}") from reason
            media = (
                {name: value.to(device) for name, value in media.items()}
                if isinstance(media, dict)
                else media.to(device)
            )
            parts.append(embed_media(self.encoder, media, self._precision).cpu())
        return torch.cat(parts)

    def _check(self, item: Any, distrust: bool) -> tuple[Bytes, int, int]:
        try:
            if isinstance(item, Image.Image):
                encoded = io.BytesIO()
                ImageOps.exif_transpose(item.convert("RGB") if item.mode in ("CMYK", "YCbCr") else item).save(
                    encoded, "PNG", compress_level=0
                )
                return self._transform.check(encoded.getvalue(), distrust)
            return self._transform.check(item if isinstance(item, bytes) else Path(item).read_bytes(), distrust)
        except (Unusable, OSError) as error:
            raise InputError(f"{item if isinstance(item, str | os.PathLike) else 'an input'}: {error}") from error


def _listed(given: Any, batch_dimensions: int) -> list[Any]:
    """One item for each sample, with tensors as arrays."""
    is_one = isinstance(given, Media) and getattr(given, "ndim", 0) != batch_dimensions
    items = [given] if is_one else list(given)
    return [
        (item.float() if item.is_floating_point() else item).numpy(force=True) if isinstance(item, Tensor) else item
        for item in items
    ]


def _as_picture(array: np.ndarray) -> Image.Image:
    is_first = array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4)
    pixels = array.transpose(1, 2, 0) if is_first else array
    if pixels.size and pixels.dtype.kind == "f" and -0.01 <= pixels.min() <= pixels.max() <= 1.01:
        pixels = np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)
    if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an array of {array.dtype} and the shape {list(array.shape)} is no image: expected uint8, or floats from "
            "0 to 1, with 1, 3 or 4 channels"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _as_wave(sound: np.ndarray, rate: int) -> bytes:
    import soundfile

    if sound.ndim != 1 or sound.dtype.kind != "f":
        raise InputError(f"an array of {sound.dtype} and the shape {list(sound.shape)} is not one channel of floats")
    soundfile.write(encoded := io.BytesIO(), sound.astype(np.float32), rate, "FLOAT", format="WAV")
    return encoded.getvalue()


def load(
    model: str | os.PathLike | Callable,
    pretrained: str | None = None,
    *,
    device: torch.device | str | None = None,
    trust_code: bool = False,
    dim: int | None = None,
) -> Model:
    """`model` is a run folder, a checkpoint, or anything else that --model takes."""
    blueprint = trained_model(ModelSettings(model=model, pretrained=pretrained, trust_code=trust_code))  # type: ignore[arg-type]
    blueprint.dim = dim
    return Model(blueprint, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
