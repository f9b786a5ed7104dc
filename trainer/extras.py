"""Importing optional packages."""

import importlib
from typing import Any

from dali_pipe.errors import InputError


def import_extra(package: str, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise InputError(
            f"this needs the package {package} ({error}). In daliclip's checkout, run: pip install '.[{extra}]'"
        ) from error
