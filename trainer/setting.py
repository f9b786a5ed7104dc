"""Declaring a setting: its help, its range, when it has any effect, and whether a resumed run may change it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from dali_pipe.errors import InputError


class Needs(NamedTuple):
    description: str
    holds: Callable[[Any], object]


class Range(NamedTuple):
    description: str
    holds: Callable[[float], bool]


POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Range("between 0 and 1", lambda value: 0 <= value <= 1)
BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
REQUIRED: Any = dataclasses.MISSING


def setting(
    default: Any,
    help: str,
    within: Range | None = None,
    *,
    needs: Needs | None = None,
    free: bool = False,
    count: int | None = None,
) -> Any:
    """A dataclass field. A `free` one does not shape the result, so a resumed run may change it."""
    metadata = {"help": help, "within": within, "needs": needs, "free": free, "count": count}
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_settings(settings: Any) -> None:
    """Refuse values out of range, and settings that would silently do nothing."""
    for field in dataclasses.fields(settings):
        value, rules = getattr(settings, field.name), field.metadata
        if value == field.default:
            continue
        if rules["count"] and len(value) != rules["count"]:
            raise InputError(f"{flag(field.name)} takes {rules['count']} values, not {len(value)}")
        for item in value if isinstance(value, tuple | list) else [value]:
            if rules["within"] and isinstance(item, int | float) and not rules["within"].holds(item):
                raise InputError(f"{flag(field.name)} must be {rules['within'].description}, not {item}")
        if rules["needs"] and not rules["needs"].holds(settings):
            raise InputError(f"{flag(field.name)} has no effect without {rules['needs'].description}")
