"""The three ways that reading data goes wrong, each handled differently."""


class InputError(Exception):
    """The user's input is wrong. The message names the file or flag and the cause."""


class StorageError(Exception):
    """A read kept failing. The sample may be fine, so it is never replaced."""


class Unusable(Exception):
    """One sample cannot be trained on. The message is the reason."""
