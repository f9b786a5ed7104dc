"""Asking, before a command does any work, whether it may write the files that its settings name."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.sources.sets import sets_of
from dali_pipe.tools.outputs import check_outputs
from dali_pipe.tools.sheet import picture_format
from trainer.settings.setting import flag, named_places

_BEFORE_A_PATH = re.compile(r"::|\+?(?:local-dir|transformers|timm|rwkv):")


def check_outputs_of(settings: Any) -> None:
    kinds = {field.name: kind for field in dataclasses.fields(settings) if (kind := field.metadata["writes"])}
    places = named_places(settings)
    outputs = {flag(name): (path, kind) for name, kind in kinds.items() if (path := getattr(settings, name))}
    for path, kind in outputs.values():
        if kind == "picture":
            picture_format(path)
    texts = (text for name, given in places.items() if name not in kinds for text in given)
    texts = (place for text in texts for place in _places_in(text))
    check_outputs(outputs, (path for text in texts for path in _BEFORE_A_PATH.split(text) if path))


def _places_in(text: str) -> Iterator[str]:
    yield text
    with contextlib.suppress(InputError):  # the command will say what is wrong with it
        yield from (place for entry in sets_of(text) for place in entry.places.values())
