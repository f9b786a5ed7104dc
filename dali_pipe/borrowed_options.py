"""Reading a validation set with those of the training data's options that fit it."""

import dataclasses
from collections.abc import Callable

from dali_pipe.dataset import Dataset
from dali_pipe.errors import InputError
from dali_pipe.option_checks import chosen_options
from dali_pipe.sources.record import SourceOptions


def _without(options: SourceOptions, *names: str) -> SourceOptions:
    return dataclasses.replace(options, **dict.fromkeys(names))  # type: ignore[arg-type]


def _less_what_fails(options: SourceOptions, read: Callable[[SourceOptions], Dataset]) -> SourceOptions:
    try:
        unfit = list(filter(read(options).lacking, chosen_options(options)))
    except InputError as error:  # which names the flag that would put it right
        if not (unfit := [name for name in chosen_options(options) if f"--{name.replace('_', '-')}" in str(error)]):
            raise
    return _less_what_fails(_without(options, *unfit), read) if unfit else options


def fitting_options(options: SourceOptions, read: Callable[[SourceOptions], Dataset]) -> SourceOptions:
    """The encoding is tried last, since a wrong one raises no error."""
    errors = []
    for dropped in (["encoding"], ["encoding", "separator"], [], ["separator"]):
        try:
            return _less_what_fails(_without(options, *dropped), read) if chosen_options(options) else options
        except InputError as error:
            errors.append(error)
    raise errors[1]
