"""Where log lines go: rank 0's to the console and train.log, and other ranks' only when they are errors."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
            tqdm.write(level + record.getMessage(), sys.stderr)  # steps around a progress bar


@contextlib.contextmanager
def logging_to(path: Path | None, rank: int = 0) -> Iterator[None]:
    logger = logging.getLogger("daliclip")
    before = logger.handlers
    logger.handlers, logger.propagate = [_Console()], False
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
