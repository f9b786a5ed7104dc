"""Where log lines go: rank 0's to the console and train.log, and other ranks' only when they are errors."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dali_pipe.storage.credentials import redacted

STANDARD_OUTPUT = "standard output"


class ReaderLeft(BaseException):
    """Nobody reads standard output any more, and the command has no other work."""


class _Stream:
    """stdout or stderr, which goes to /dev/null once its reader or its terminal is gone."""

    def __init__(self, stream: Any, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results
        self.is_the_only_work = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            descriptor = self._stream.fileno()
            if error.errno == errno.EPIPE or (error.errno == errno.EIO and not os.path.isfile(descriptor)):
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)
                if self.is_the_only_work:
                    raise ReaderLeft from error
            elif self._holds_results:
                raise OSError(error.errno, error.strerror, STANDARD_OUTPUT) from error


@contextlib.contextmanager
def outliving_the_console() -> Iterator[None]:
    """Inside, work goes on when nobody reads what it prints, whoever does the printing."""
    before = sys.stdout, sys.stderr
    if sys.stdout:
        sys.stdout = _Stream(sys.stdout, holds_results=True)
    if sys.stderr:
        sys.stderr = _Stream(sys.stderr, holds_results=False)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before


def end_with_the_reader() -> None:
    """For the rest of `outliving_the_console`, printing to a reader who has left raises `ReaderLeft`."""
    if isinstance(sys.stdout, _Stream):
        sys.stdout.is_the_only_work = True


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
            tqdm.write(level + record.getMessage(), sys.stderr)  # steps around a progress bar


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), ()
    return True


@contextlib.contextmanager
def logging_to(path: Path | None, rank: int = 0) -> Iterator[None]:
    logger = logging.getLogger("daliclip")
    before = logger.handlers
    logger.handlers, logger.propagate = [_Console()], False
    logger.addFilter(_redact)
    logger.setLevel(logging.INFO if rank == 0 else logging.ERROR)
    if path:
        file = logging.FileHandler(path, encoding="utf-8", delay=True, errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(file)
    try:
        yield
    finally:
        for handler in logger.handlers:
            with contextlib.suppress(OSError):
                handler.close()
        logger.handlers = before
