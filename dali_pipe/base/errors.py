"""The ways that reading data goes wrong, each handled differently."""

import errno


class InputError(Exception):
    """The user's input is wrong. The message names the file or flag and the cause."""


class StorageError(Exception):
    """A read kept failing. The sample may be fine, so it is never replaced."""


class Unusable(Exception):
    """One sample cannot be trained on. The message is the reason."""


class OutOfTime(Exception):
    """The time limit came during long work, all of which is kept."""


class CannotContinue(Exception):
    """Nothing is wrong with the input, but somebody has to act. The message says how."""


class NoRoom(CannotContinue):
    """Found before the disk is full."""


def is_complaint(error: Exception) -> bool:
    """As opposed to a crash."""
    return isinstance(error, InputError | StorageError | CannotContinue | OutOfTime) or is_disk_full(error)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory(error: Exception) -> bool:
    """DALI and torch's CPU allocator say so only in words."""
    signs = ("out of memory", "can't allocate", "bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
