"""Small sets with labels."""

import json

from tests.samples import COLOURS, encode, picture


def write_class_folders(folder, count, names=tuple(COLOURS), shift=0):
    """With a `shift`, the same file names hold pictures of another colour."""
    for number in range(count):
        path = folder / names[number % len(names)] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(number + shift)))
    return folder


def write_rows(path, pairs, labels):
    """The first images of `pairs`, with these labels and no captions."""
    rows = [{"image": f"{pairs.parent}/images/{number}.jpg", "tags": tags} for number, tags in enumerate(labels)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
