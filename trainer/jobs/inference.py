"""Using a trained model from Python."""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor

from dali_pipe.errors import InputError, Unusable
from dali_pipe.processes import usable_cores
from dali_pipe.screening import Bytes
from dali_pipe.tokens import TokenCodec
from trainer.data.opening import make_transform
from trainer.evaluation.embedding import embed_media, embed_tokens
from trainer.models.registry import Blueprint, resolve_model
from trainer.runtime.precision import Precision
from trainer.settings.config import ModelSettings, SourceSettings

Media = str | os.PathLike | bytes | Image.Image
_BATCH = 64


class Model:
    """Gives unit-length float32 embeddings on the CPU, with the preprocessing that the model was trained for."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self._encoder = blueprint.build().to(device).eval()
        self._codec = TokenCodec(blueprint.tokenizer())
        self._transform = make_transform(blueprint.spec, SourceSettings())
        self._precision = Precision("fp32", device)

    def encode_text(self, texts: str | Sequence[str]) -> Tensor:
        codec, texts = self._codec, [texts] if isinstance(texts, str) else list(texts)
        if not texts:
            return self.encode_text("")[:0]
        tokens = codec.encode(texts)
        chunks = (tokens[start : start + _BATCH] for start in range(0, len(tokens), _BATCH))
        return torch.cat(
            [
                embed_tokens(self._encoder, chunk, codec.context_length, codec.pad_id, self._precision).cpu()
                for chunk in chunks
            ]
        )

    def encode_image(self, images: Media | Sequence[Media]) -> Tensor:
        """Each image is a path, a file's bytes or a Pillow image."""
        return self._encode_media([images] if isinstance(images, Media) else list(images))

    def encode_audio(self, clips: Media | Sequence[Media]) -> Tensor:
        """Each clip is a path or a file's bytes."""
        return self.encode_image(clips)

    def _encode_media(self, items: Sequence[Media]) -> Tensor:
        from dali_pipe.decoder import decode_screened

        if not items:  # only the model knows how wide its embeddings are
            return self._encode_media([self._transform.good_file()])[:0]
        parts, device = [], self._precision.device
        for start in range(0, len(items), _BATCH):
            chunk = items[start : start + _BATCH]
            try:
                media = decode_screened(self._transform, [self._screen(item, False) for item in chunk], usable_cores())
            except Unusable as reason:
                for item in chunk:  # only to name it
                    self._screen(item, True)
                raise InputError(f"an input: {reason}") from reason
            media = (
                {name: value.to(device) for name, value in media.items()}
                if isinstance(media, dict)
                else media.to(device)
            )
            parts.append(embed_media(self._encoder, media, self._precision).cpu())
        return torch.cat(parts)

    def _screen(self, item: Media, distrust: bool) -> tuple[Bytes, int, int]:
        try:
            if isinstance(item, Image.Image):
                encoded = io.BytesIO()
                ImageOps.exif_transpose(item.convert("RGB") if item.mode in ("CMYK", "YCbCr") else item).save(
                    encoded, "PNG", compress_level=0
                )
                return self._transform.screen(encoded.getvalue(), distrust)
            return self._transform.screen(item if isinstance(item, bytes) else Path(item).read_bytes(), distrust)
        except (Unusable, OSError) as error:
            raise InputError(f"{item if isinstance(item, str | os.PathLike) else 'an input'}: {error}") from error


def load(
    model: str | os.PathLike | Callable,
    pretrained: str | None = None,
    *,
    device: torch.device | str | None = None,
    trust_code: bool = False,
) -> Model:
    """`model` is a run folder, a checkpoint, or anything else that --model takes."""
    blueprint = resolve_model(ModelSettings(model=model, pretrained=pretrained, trust_code=trust_code))  # type: ignore[arg-type]
    return Model(blueprint, torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
