"""Decoding every sample in full, which training never has to: for `inspect` and `pack`."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from dali_pipe.base.errors import Unusable
from dali_pipe.feed.feed import BadSample, ready_pixels, usable_bytes
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.index_file import Texts
from dali_pipe.index.reader import Reader, Stored
from dali_pipe.media.audio_check import decode_with_soundfile, looks_like_audio
from dali_pipe.media.header_check import decode_with_pillow
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.tools.sheet import to_picture


class Verified(NamedTuple):
    content: Image.Image | np.ndarray | None  # an array is ready-made floats; sound is not kept
    extent: dict[str, float]


def verify(stored: Stored, transform: ImageTransform, needs_captions: bool) -> Verified | BadSample:
    """Of `transform`, only its limit and its range of pixels count."""
    part, entry, _ = stored
    try:
        data = usable_bytes(stored, needs_captions)
        if shape := part.summary.pixel_shape:
            return Verified(ready_pixels(data, shape), {"width": shape[2], "height": shape[1]})
        if looks_like_audio(data):
            sound, rate = decode_with_soundfile(data, transform.max_pixels)
            return Verified(None, {"seconds": round(len(sound) / rate, 2), "sample_rate": rate})
        image = decode_with_pillow(data, transform.max_pixels, transform.pixel_range)
        return Verified(image, {"width": image.width, "height": image.height})
    except Unusable as reason:
        return BadSample(part.file.path, entry.texts().key, str(reason))


def picture_of(dataset: Dataset, number: int, transform: ImageTransform) -> tuple[Image.Image | None, Texts]:
    """For people to look at. Sound and bad samples have none."""
    (stored,) = Reader(dataset).read_range(number, number + 1)
    content = getattr(verify(stored, transform, needs_captions=False), "content", None)
    return to_picture(content) if isinstance(content, np.ndarray) else content, stored[1].texts()
