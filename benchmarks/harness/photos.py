"""Made-up shards that cost about as much to decode and tokenize as photos with web captions."""

import io
import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.data.synthetic import caption_lengths

# Each is one token in CLIP's vocabulary.
_WORDS = "a the photo of with and on in red blue small old dog house river city field woman man tree car light".split()
_DISTINCT = 64


def photo(number: int, side: int) -> bytes:
    """A JPEG whose spectrum falls off as a photo's does; `side` is its shorter side."""
    chance = np.random.default_rng(number)
    height, width = side, side * 4 // 3 if number % 2 else side
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(chance.normal(size=(4, height, width))) / np.maximum(frequency, 1 / side) ** 1.2
    layers = np.fft.irfft2(spectrum, (height, width))
    pixels = layers[0] + 0.3 * layers[1:]
    pixels = (128 + 50 * (pixels - pixels.mean()) / pixels.std()).clip(0, 255).astype(np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def captions(count: int) -> list[str]:
    chance = np.random.default_rng(0)
    return [" ".join(chance.choice(_WORDS, length - 2)) for length in caption_lengths(np.arange(count), 77)]


def write_shards(
    folder: Path, count: int, side: int, shard_size: int = 1000, bad: Sequence[bytes] = (), bad_every: int = 100
) -> Path:
    """With `bad`, one sample in `bad_every` takes its image from there."""
    folder.mkdir(parents=True, exist_ok=True)
    photos, texts = [photo(number, side) for number in range(min(count, _DISTINCT))], captions(count)
    for first in range(0, count, shard_size):
        with tarfile.open(folder / f"{first // shard_size:05d}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(first, min(first + shard_size, count)):
                is_bad = bad and number % bad_every == 0
                image = bad[number // bad_every % len(bad)] if is_bad else photos[number % len(photos)]
                for suffix, data in (("jpg", image), ("txt", texts[number].encode())):
                    member = tarfile.TarInfo(f"{number:09d}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return folder
