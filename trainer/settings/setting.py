"""Declaring a setting: its help, its range, when it has any effect, and whether a resumed run may change it."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.storage import credentials
from trainer.settings.conversion import convert


class Needs(NamedTuple):
    """What the other settings must say for this one to act. Without it, the setting is refused."""

    description: str
    holds: Callable[[Any], object]


class Idle(NamedTuple):
    """A `Situation` in which a setting does nothing. It gets a warning, as the same command may need it elsewhere."""

    reason: str
    holds: Callable[[Any], object]


class Range(NamedTuple):
    description: str
    holds: Callable[[float], bool]


POSITIVE = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Range("between 0 and 1", lambda value: 0 <= value <= 1)
PROPER_SHARE = Range("above 0 and below 1", lambda value: 0 < value < 1)
BELOW_ONE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
REQUIRED: Any = dataclasses.MISSING
# What a resumed run may do with a setting: change it freely; with --allow-change; so too, or with a new schedule or a
# fork; with --allow-change even when it has finished, since it may name a file that has moved; or never, since it
# decides which tensors a checkpoint has, or what its position in the data means.
Resume = Literal["free", "ask", "schedule", "moved", "never"]
# With one slash, as `Path` leaves of a URL, or chained.
has_odd_scheme = re.compile(r"(?!local-dir:|transformers:|rwkv:)(file:/|[a-zA-Z][\w+-]+:(/(?!/)|:))").match


def setting(
    default: Any,
    help: str,
    within: Range | None = None,
    *,
    needs: Needs | None = None,
    idle: Idle | tuple[Idle, ...] = (),
    resume: Resume = "ask",
    count: int | None = None,
    writes: str | None = None,  # a file of a kind that `dali_pipe.tools.outputs` knows
    is_prose: bool = False,  # else its text may name an input
    is_path: bool = False,  # or a plain URL
    per_node: bool = False,  # the nodes of a job may differ in it
    per_start: bool = False,  # a run that is given by its folder does not take it from the start before
    is_common: bool = False,  # --help shows it first
) -> Any:
    """A dataclass field with its rules."""
    rules = {**locals(), "idle": (idle,) if isinstance(idle, Idle) else idle, "is_path": is_path or bool(writes)}
    return dataclasses.field(default=rules.pop("default"), metadata=rules)


def changeable(default: Any, help: str, within: Range | None = None, **rules: Any) -> Any:
    return setting(default, help, within, resume="free", **rules)


def names_with(settings: Any, rule: str, value: object = True) -> set[str]:
    return {field.name for field in dataclasses.fields(settings) if field.metadata[rule] == value}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def typed_value(field: dataclasses.Field, value: Any) -> Any:
    """The value in the field's own type. None leaves off what is off by default."""
    return field.default if value is None and not field.default else convert(value, field.type, flag(field.name))


def given_fields(settings: Any) -> list[dataclasses.Field]:
    """The fields that are not at their defaults."""
    return [field for field in dataclasses.fields(settings) if getattr(settings, field.name) != field.default]


def named_places(settings: Any) -> dict[str, list[str]]:
    """By setting, the texts that may name a file."""
    values = {
        field.name: getattr(settings, field.name) for field in given_fields(settings) if not field.metadata["is_prose"]
    }
    listed = {name: value if isinstance(value, tuple) else (value,) for name, value in values.items()}
    return {name: list(texts) for name, texts in listed.items() if texts and all(type(text) is str for text in texts)}


def _cut_secrets_off(settings: Any) -> None:
    """Here, so that nothing which stores or prints settings needs to think of them."""
    places = named_places(settings)
    for name, texts in places.items():
        credentials.remember(texts, flag(name))
        clean = tuple(map(credentials.without_secrets, texts))
        object.__setattr__(settings, name, clean if isinstance(getattr(settings, name), tuple) else clean[0])
    credentials.remember([text for texts in places.values() for text in texts], "the settings")


def check_settings(settings: Any) -> None:
    """Give the values their declared types. Refuse those out of range, and those that would silently do nothing."""
    for field in dataclasses.fields(settings):
        object.__setattr__(settings, field.name, typed_value(field, getattr(settings, field.name)))
    _cut_secrets_off(settings)
    for field in given_fields(settings):
        value, rules = getattr(settings, field.name), field.metadata
        if rules["count"] and len(value) != rules["count"]:
            raise InputError(f"{flag(field.name)} takes {rules['count']} values, not {len(value)}")
        for item in value if isinstance(value, tuple) else [value]:
            if rules["within"] and isinstance(item, int | float) and not rules["within"].holds(item):
                raise InputError(f"{flag(field.name)} must be {rules['within'].description}, not {item}")
        for text in [item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, str)]:
            if rules["is_path"] and has_odd_scheme(text):
                raise InputError(f"{flag(field.name)} {text}: must be a local path, or a URL like s3://bucket/name")
        if rules["needs"] and not rules["needs"].holds(settings):
            raise InputError(f"{flag(field.name)} has no effect without {rules['needs'].description}")


def idle_settings(settings: Any, situation: Any) -> Iterator[str]:
    """A line for each setting that was given, and does nothing in this situation."""
    for field in given_fields(settings):
        if reason := next((idle.reason for idle in field.metadata["idle"] if idle.holds(situation)), None):
            yield f"{flag(field.name)} has no effect: {reason}"
