"""Importing optional packages."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from dali_pipe.base.errors import InputError

# As in setup.cfg. The message names these, since an installed copy has no checkout to run pip in.
EXTRAS = {
    "transformers": "'transformers>=5' sentencepiece protobuf",
    "lora": "peft",
    "wandb": "wandb",
    "prometheus": "prometheus_client",
    "onnx": "onnx onnxruntime onnxscript 'transformers>=5'",
}


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"this needs daliclip's '{extra}' extra ({cause}). Run: pip install {EXTRAS[extra]}"
        ) from error


def import_extra(package: str, extra: str) -> Any:
    with needing_extra(extra):
        return importlib.import_module(package)
