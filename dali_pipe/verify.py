"""Decoding every sample in full, which training never has to: for `inspect` and `pack`."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from dali_pipe.audio_screening import decode_with_soundfile, looks_like_audio
from dali_pipe.errors import Unusable
from dali_pipe.feed import BadSample, ready_pixels
from dali_pipe.reader import Stored
from dali_pipe.screening import decode_with_pillow


class Verified(NamedTuple):
    content: Image.Image | np.ndarray | None  # an array is ready-made floats; sound is not kept
    extent: dict[str, float]


def verify(stored: Stored, max_pixels: int, needs_captions: bool) -> Verified | BadSample:
    part, entry, data = stored
    try:
        if isinstance(data, str):
            raise Unusable(data)
        if needs_captions and not entry.caption_count:
            raise Unusable("no caption")
        if shape := part.summary.pixel_shape:
            return Verified(ready_pixels(data, shape), {"width": shape[2], "height": shape[1]})
        if looks_like_audio(data):
            sound, rate = decode_with_soundfile(data, max_pixels)
            return Verified(None, {"seconds": round(len(sound) / rate, 2), "sample_rate": rate})
        image = decode_with_pillow(data, max_pixels)
        return Verified(image, {"width": image.width, "height": image.height})
    except Unusable as reason:
        return BadSample(part.found.path, entry.texts().key, str(reason))
