"""Finding images that are the same but for their size or encoding, without comparing all pairs.

Each image is a small thumbnail. Sorted by random projections of it, copies end up as neighbours, and only neighbours
are compared. Those are only suspects: each is then held against the image that is kept, at a size where print shows.
"""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageFilter

_SIDE, _COLOUR_SIDE = 16, 4
_GREY = _SIDE**2
_PIXELS = _GREY + 2 * _COLOUR_SIDE**2
ROW_BYTES = _PIXELS + 8  # the width and the height come last
SORTS, NEIGHBOURS, _NEAR_BITS, _MOST_COMPARED = 12, 3, 10, 8
# In grey levels: the difference that rounding leaves, and its share of an image's contrast that resampling adds.
_NOISE, _NOISE_SHARE, _COLOUR_NOISE = 1.0, 0.06, 4.0
# The longer side at which two images are compared, and the grey levels by which their blurred pixels may differ.
_CLOSE_SIDE, _BLUR, _WORST_PIXEL, _USUAL_PIXEL = 1024, 1.2, 20, 3.0


def thumbnail(image: Image.Image) -> np.ndarray:
    grey, *colours = image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("YCbCr").split()
    planes = [grey, *(plane.reduce(_SIDE // _COLOUR_SIDE) for plane in colours)]
    return np.frombuffer(b"".join(plane.tobytes() for plane in planes) + struct.pack("<II", *image.size), np.uint8)


def sizes(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:, _PIXELS:]).view("<u4").astype(np.int64)


@functools.cache
def _planes() -> np.ndarray:
    return np.random.default_rng(0).normal(size=(2 * 7 * 8, SORTS * 64)).astype(np.float32)


def sort_keys(rows: np.ndarray) -> np.ndarray:
    """[sorts, images]. They follow edges, since most photos agree in being brighter at the top."""
    grey = rows[:, :_GREY].reshape(-1, _SIDE, _SIDE).astype(np.float32)
    grey = grey[:, ::2] + grey[:, 1::2]
    grey = grey[:, :, ::2] + grey[:, :, 1::2]
    edges = np.hstack([np.diff(grey, axis=axis).reshape(len(grey), -1) for axis in (1, 2)])
    return np.packbits(edges @ _planes() > 0, axis=1).view(">u8").T.astype(np.uint64, order="C")


def near_neighbours(checks: np.ndarray) -> np.ndarray:
    """[2, pairs] of places in a sort, at which another sort's keys are near too."""
    steps = range(1, NEIGHBOURS + 1)
    firsts = [np.flatnonzero(np.bitwise_count(checks[:-step] ^ checks[step:]) <= _NEAR_BITS) for step in steps]
    return np.hstack([[first, first + step] for first, step in zip(firsts, steps, strict=True)])


def are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = np.square(first[:, :_PIXELS].astype(np.float32) - second[:, :_PIXELS])
    allowed = _NOISE + _NOISE_SHARE * first[:, :_GREY].std(axis=1, dtype=np.float32)
    return (squares[:, :_GREY].mean(1) <= allowed**2) & (squares[:, _GREY:].mean(1) <= _COLOUR_NOISE**2)


def is_copy(first: Image.Image, second: Image.Image) -> bool:
    """The blur takes away what JPEG and resampling add, and leaves a changed letter."""
    smaller = min(first.size, second.size, key=lambda size: size[0] * size[1])
    width, height = (max(1, round(side * min(1, _CLOSE_SIDE / max(smaller)))) for side in smaller)
    size = width, height
    one, other = (
        np.asarray(image.convert("L").resize(size, Image.Resampling.BICUBIC).filter(ImageFilter.GaussianBlur(_BLUR)))
        for image in (first, second)
    )
    difference = np.abs(one.astype(np.int16) - other)
    return bool(difference.max() <= _WORST_PIXEL and difference.mean() <= _USUAL_PIXEL)


def confirmed_copies(
    group: Sequence[int], rows: np.ndarray, picture_of: Callable[[int], Image.Image | None]
) -> Iterator[tuple[int, int]]:
    """Each copy with its original. `group` has the suspects' rows, the best first."""
    picture, kept = functools.lru_cache(16)(picture_of), [group[0]]

    def are_same(original: int, suspect: int) -> bool:
        first, second = picture(original), picture(suspect)
        return first is not None and second is not None and is_copy(first, second)

    for suspect in group[1:]:
        thumbnails = rows[kept]
        distances = np.abs(thumbnails[:, :_PIXELS].astype(np.int16) - rows[suspect, :_PIXELS]).sum(1)
        alike = np.flatnonzero(are_alike(thumbnails, rows[[suspect]]))
        nearest = (kept[at] for at in alike[np.argsort(distances[alike], kind="stable")][:_MOST_COMPARED])
        if (original := next((original for original in nearest if are_same(original, suspect)), None)) is None:
            kept.append(suspect)
        else:
            yield suspect, original
