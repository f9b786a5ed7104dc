"""Finding images that are the same but for their size or encoding, without comparing all pairs.

Each image is a small thumbnail. Sorted by random projections of it, copies end up as neighbours, and only neighbours
are compared. Those are only suspects: each is then held against the image that is kept, at a size where print shows.
"""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageFilter

from dali_pipe.base.components import components

_SIDE, _COLOUR_SIDE = 16, 4
_GREY = _SIDE**2
_PIXELS = _GREY + 2 * _COLOUR_SIDE**2
ROW_BYTES = _PIXELS + 8  # the width and the height come last
_SORTS, _NEIGHBOURS, _AT_ONCE, _MOST_COMPARED = 12, 3, 1 << 15, 8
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


def _sort_keys(rows: np.ndarray) -> np.ndarray:
    """[sorts, images]. They follow edges, since most photos agree in being brighter at the top."""
    planes = np.random.default_rng(0).normal(size=(2 * 7 * 8, _SORTS * 64)).astype(np.float32)
    keys = np.empty((_SORTS, len(rows)), np.uint64)
    for start in range(0, len(rows), _AT_ONCE):
        grey = rows[start : start + _AT_ONCE, :_GREY].reshape(-1, 8, 2, 8, 2).astype(np.float32).sum((2, 4))
        edges = np.hstack([np.diff(grey, axis=axis).reshape(len(grey), -1) for axis in (1, 2)])
        keys[:, start : start + _AT_ONCE] = np.packbits(edges @ planes > 0, axis=1).view(">u8").T
    return keys


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    squares = np.square(first[:, :_PIXELS].astype(np.float32) - second[:, :_PIXELS])
    allowed = _NOISE + _NOISE_SHARE * first[:, :_GREY].std(axis=1, dtype=np.float32)
    return (squares[:, :_GREY].mean(1) <= allowed**2) & (squares[:, _GREY:].mean(1) <= _COLOUR_NOISE**2)


def duplicate_groups(rows: np.ndarray) -> np.ndarray:
    """For each thumbnail, the first of those that are copies of each other."""
    keys, links = _sort_keys(rows), [np.zeros((2, 0), np.int64)]
    for key, check in zip(keys, np.roll(keys, 1, 0), strict=True):
        order = np.argsort(key, kind="stable")
        for step in range(1, _NEIGHBOURS + 1):
            pairs = np.stack([order[:-step], order[step:]])
            pairs = pairs[:, np.bitwise_count(check[pairs[0]] ^ check[pairs[1]]) <= 10]
            for part in np.array_split(pairs, pairs.shape[1] // _AT_ONCE + 1, axis=1):
                links.append(part[:, _are_alike(rows[part[0]], rows[part[1]])])
    return components(len(rows), *np.concatenate(links, axis=1))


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
        alike = np.flatnonzero(_are_alike(thumbnails, rows[[suspect]]))
        nearest = (kept[at] for at in alike[np.argsort(distances[alike], kind="stable")][:_MOST_COMPARED])
        if (original := next((original for original in nearest if are_same(original, suspect)), None)) is None:
            kept.append(suspect)
        else:
            yield suspect, original
