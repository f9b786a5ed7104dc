"""Reading a validation set with those of the training data's options that fit it."""

import contextlib
import dataclasses
import posixpath
from collections.abc import Callable

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.option_checks import chosen_options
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


def _has_files_beside_it(options: SourceOptions, read: Callable[[SourceOptions], Dataset], lender: Dataset) -> bool:
    """A table in a folder of its own means the files there, though --media-root may have some of their names."""
    lenders = {posixpath.dirname(part.file.path) for part in lender.parts}
    with contextlib.suppress(InputError):
        parts = read(_fitting(_without(options, "media_root"), read)).parts
        return all(part.summary.base == posixpath.dirname(part.file.path) not in lenders for part in parts)
    return False


def fitting_options(
    options: SourceOptions, read: Callable[[SourceOptions], Dataset], lender: Dataset | None
) -> SourceOptions:
    is_apart = lender and options.media_root and _has_files_beside_it(options, read, lender)
    return _fitting(_without(options, "media_root") if is_apart else options, read)


def _fitting(options: SourceOptions, read: Callable[[SourceOptions], Dataset]) -> SourceOptions:
    """The encoding is tried last, since a wrong one raises no error."""
    errors = []
    for dropped in (["encoding"], ["encoding", "separator"], [], ["separator"]):
        try:
            fitting = _less_what_fails(_without(options, *dropped), read) if chosen_options(options) else options
            is_garbled = options.encoding and any(part.summary.findings.undecoded for part in read(fitting).parts)
            return dataclasses.replace(fitting, encoding=options.encoding) if is_garbled else fitting
        except InputError as error:
            errors.append(error)
    raise errors[1]
