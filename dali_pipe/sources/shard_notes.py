"""The files that clip_benchmark keeps beside or above its shards, and that say how to read them."""

import posixpath
from typing import NamedTuple

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources import text
from dali_pipe.storage import fs

NOTES = ("classnames.txt", "zeroshot_classification_templates.txt", "dataset_type.txt")


class ShardNotes(NamedTuple):
    classes: list[str]  # a .cls holds a line's number
    templates: list[str]
    kind: str  # retrieval has a caption a line, and multilabel a vector of 0 and 1 in each .npy

    @classmethod
    def of(cls, folder: str, encoding: str | None) -> "ShardNotes":
        classes, templates, kind = (_lines(folder, name, encoding) for name in NOTES)
        while classes and not classes[-1]:
            classes.pop()
        return cls(classes, [line.replace("{c}", "{}") for line in templates if line], "".join(kind[:1]).lower())


def _lines(folder: str, name: str, encoding: str | None) -> list[str]:
    for path in (fs.join(place, name) for place in (folder, posixpath.dirname(folder)) if place.strip("/")[-1:] != ":"):
        try:
            if fs.stat(path):
                return [line.strip() for line in text.decode(fs.read_whole(path, text.MAX_TEXT), encoding).splitlines()]
        except UnicodeError as error:
            raise InputError(f"{path}: {text.NOT_UNICODE}") from error
        except Unusable as error:
            raise InputError(f"{path}: cannot be read: {error}") from error
        except InputError:  # the rights may end at the shards' own folder
            continue
    return []
