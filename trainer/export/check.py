"""Comparing an export, loaded by the library that it is meant for, with the model that it came from."""

import io
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dali_pipe.base.errors import CannotContinue
from dali_pipe.index.tokens import TokenCodec, Tokenizer
from dali_pipe.loading.decoder import decode_checked
from dali_pipe.media.settings import CLIP_STD
from trainer.data.opening import make_transform
from trainer.evaluation.embedding import embed_media, embed_tokens
from trainer.export.tokenizers import probe_captions, tokenizer_difference
from trainer.models.encoder import Encoder
from trainer.models.trial_input import synthetic_media
from trainer.runtime.precision import Precision
from trainer.settings.config import SourceSettings

TOLERANCE = 1e-4
_PIXEL_TOLERANCE = 1.5  # mean grey levels: DALI and Pillow round differently


def probe_image() -> Image.Image:
    """Smooth and not square, so that a wrong crop or resize mode shows and resampling noise does not.

    At three to one the centre crop's margins are whole pixels, which libraries would otherwise round differently.
    """
    coarse = np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((900, 300), Image.Resampling.BICUBIC)


class Reloaded(NamedTuple):
    """What the other library makes of `probe_image`, and of the tensor and the captions that it was given."""

    pixels: Tensor | None  # or its real patches
    media: Tensor
    text: Tensor
    tokenizer: Tokenizer
    net: Any  # for its logit scale and bias


def _logit_terms(net: Any) -> list[float]:
    return [term.item() for name in ("logit_scale", "logit_bias") if (term := getattr(net, name, None)) is not None]


class Reference:
    def __init__(self, encoder: Encoder, tokenizer: Tokenizer) -> None:
        cpu, codec = torch.device("cpu"), TokenCodec(tokenizer)
        self.spec, self._tokenizer, self.captions = encoder.spec, tokenizer, probe_captions(tokenizer)
        self._logit_terms = _logit_terms(encoder.net)
        self.input = synthetic_media(encoder.spec, 2, cpu)
        self.native_input = encoder.media.native_input(self.input)
        self._media = embed_media(encoder.eval(), self.input, Precision("fp32", cpu))
        self._text = embed_tokens(
            encoder, codec.encode(self.captions), codec.context_length, codec.pad_id, Precision("fp32", cpu)
        )

    def compare(self, reloaded: Reloaded) -> float:
        """The greatest difference between embeddings. Raises if it, or anything else that the model needs, is off."""
        pairs = (("media", self._media, reloaded.media), ("text", self._text, reloaded.text))
        differences = {name: (F.normalize(theirs, dim=-1) - ours).abs().max().item() for name, ours, theirs in pairs}
        problems = [
            f"its {name} embeddings differ by {value:.2g}"
            for name, value in differences.items()
            if not value <= TOLERANCE
        ]
        if difference := tokenizer_difference(self._tokenizer, reloaded.tokenizer):
            problems.append(difference)
        if _logit_terms(reloaded.net) != self._logit_terms:
            problems.append("it has another logit scale or bias")
        if reloaded.pixels is not None:
            transform, encoded = make_transform(self.spec, SourceSettings()), io.BytesIO()
            probe_image().save(encoded, "PNG")
            ours = decode_checked(transform, [transform.check(encoded.getvalue())])
            ours = ours["patches"][0, : ours["grids"].prod()] if isinstance(ours, dict) else ours[0]
            levels = 255 * max(self.spec.preprocess.get("std", CLIP_STD))
            if ours.shape != reloaded.pixels.shape or (ours - reloaded.pixels).abs().mean() * levels > _PIXEL_TOLERANCE:
                problems.append("it prepares images differently")
        if problems:
            raise CannotContinue(f"the export was discarded, because when reloaded {' and '.join(problems)}")
        return max(differences.values())
