"""The files that clip_benchmark and `pack` keep beside or above their shards, and that say how to read them."""

import json
import posixpath
from typing import NamedTuple

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.sources import text
from dali_pipe.sources.record import Declared
from dali_pipe.storage import fs

PACKED_CLASSES = "packed-classes.json"
NOTES = ("classnames.txt", "zeroshot_classification_templates.txt", "dataset_type.txt", PACKED_CLASSES)


class ShardNotes(NamedTuple):
    declared: Declared  # a .cls holds a class's number, and in a multi-label set a .npy has a 0 or a 1 for each
    caption_per_line: bool

    @property
    def say_something(self) -> bool:
        return any(self.declared) or self.caption_per_line

    @classmethod
    def of(cls, folder: str, encoding: str | None) -> "ShardNotes":
        classes, templates, kind, packed = (_lines(folder, name, encoding) for name in NOTES)
        while classes and not classes[-1]:
            classes.pop()
        templates, kind = [line.replace("{c}", "{}") for line in templates if line], [line.lower() for line in kind[:1]]
        try:
            declared = Declared(**json.loads("".join(packed))) if packed else None
        except (ValueError, TypeError) as error:
            raise InputError(f"{folder}/{PACKED_CLASSES}: is damaged: {error}") from error
        return cls(declared or Declared(classes, templates, kind == ["multilabel"], classes), kind == ["retrieval"])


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
