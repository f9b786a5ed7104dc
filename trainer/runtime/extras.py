"""Importing optional packages."""

import importlib
from typing import Any

from dali_pipe.errors import InputError

# As in setup.cfg. The message names these, since an installed copy has no checkout to run pip in.
EXTRAS = {
    "transformers": "'transformers>=5' sentencepiece protobuf",
    "lora": "peft",
    "float8": "torchao",
    "wandb": "wandb",
}


def missing_extra(extra: str, error: ImportError) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(f"this needs daliclip's '{extra}' extra ({cause}). Run: pip install {EXTRAS[extra]}")


def import_extra(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise missing_extra(extra, error) from error
