"""Bringing a value to a setting's declared type. Flags, YAML files and Python all go through here."""

import contextlib
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from dali_pipe.base.errors import InputError
from dali_pipe.sources.sets import described, from_mapping, is_description
from trainer.settings.own_code import PREFIX, OwnCode

Source = Annotated[str, "or a set's description"]
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_PLACEHOLDERS: dict[Any, str] = {
    Source: "SRC",
    int: "N",
    float: "X",
    str: "TEXT",
    bool: "true|false",
    OwnCode: "py:NAME",
}
_WORDS: dict[Any, str] = {
    Source: "a source or a set",
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    OwnCode: "py:NAME",
}


def alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def item_type(kind: Any) -> Any:
    """None unless the setting takes several values."""
    return typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else None


def describe_type(kind: Any, names: dict[Any, str] = _PLACEHOLDERS, separator: str = "|") -> str:
    options = [option for option in alternatives(item_type(kind) or kind) if option is not type(None)]
    return separator.join(names.get(option) or separator.join(typing.get_args(option)) for option in options)


def convert(value: Any, kind: Any, where: str) -> Any:
    """`where` names the setting in the complaint."""
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        value = value.tolist()
    if item := item_type(kind):
        return tuple(convert(part, item, where) for part in (value if isinstance(value, list | tuple) else [value]))
    if kind == Source and isinstance(value, Mapping):
        return str(from_mapping(value, where))
    if kind == Source and isinstance(value, str) and is_description(value):
        return str(described(value))
    for option in alternatives(kind):
        with contextlib.suppress(ValueError, OverflowError):
            return _convert_to(option, value)
    raise InputError(f"{where}: expected {describe_type(kind, _WORDS, ' or ')}, not {reprlib.repr(value)}")


def _convert_to(option: Any, value: Any) -> Any:
    is_text = isinstance(value, str)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if option is type(None) and value is None:
        return None
    if option is OwnCode and is_text and value.startswith(PREFIX):
        return value if isinstance(value, OwnCode) else OwnCode(value)
    if option is OwnCode and callable(value):
        return OwnCode.of(value)
    if option in (str, Source) and isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if typing.get_origin(option) is Literal and is_text and value in typing.get_args(option):
        return value
    if option is bool and is_text and value.lower() in _TRUTH:
        return _TRUTH[value.lower()]
    if option is bool and isinstance(value, int) and value in (0, 1):
        return bool(value)
    if option is float and (is_text or is_number):
        return float(value)
    if option is int and (is_text or is_number) and float(value).is_integer():
        return int(float(value)) if is_text and not value.isdigit() else int(value)
    raise ValueError
