"""How a command ends: one message however many ranks there are, and the promised exit status."""

import atexit
import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from dali_pipe.errors import InputError, StorageError, is_out_of_memory
from dali_pipe.hashing import digest
from dali_pipe.processes import STOP_SIGNALS
from trainer.logs import logging_to
from trainer.outcome import CRASHED, NEEDS_ATTENTION, RUN_AGAIN, WRONG_INPUT, CannotContinue

_STATUS = {InputError: WRONG_INPUT, StorageError: RUN_AGAIN, CannotContinue: NEEDS_ATTENTION}
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Connection was likely closed")


def _ranks() -> Any:
    module = sys.modules.get("trainer.ranks")
    return module and module.joined_ranks()


def _rank() -> int:
    return int(
        os.environ.get("RANK") or (os.environ.get("SLURM_STEP_NUM_TASKS") and os.environ.get("SLURM_PROCID")) or 0
    )


def say_once(message: str) -> None:
    ranks = _ranks()
    if ranks.is_first_to_say(digest(message)) if ranks else _rank() == 0:
        print(message, file=sys.stderr, flush=True)
    else:
        time.sleep(1)  # a launcher kills all ranks when one leaves, and the speaker should finish first


def exit_status(command: Callable[[], int]) -> int:
    try:
        with logging_to(None, _rank()):
            return command()
    except (InputError, StorageError, CannotContinue) as error:
        say_once(f"error: {error}")
        return _STATUS[type(error)]
    except BrokenPipeError:  # as in `daliclip inspect --jsonl | head`
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        return _unexpected(error)


def _unexpected(error: Exception) -> int:
    text, ranks = str(error), _ranks()
    if is_out_of_memory(error):
        say_once(
            "error: out of memory. Lower --batch-size (with --global-batch-size fixed, the result stays the same), "
            "or try --batch-size auto, --activation-checkpointing or --fsdp."
        )
        return WRONG_INPUT
    if any(sign in text for sign in _LOST_PEER) and isinstance(error, RuntimeError):
        time.sleep(2)  # the rank that failed first has the real story
        print(f"error: rank {_rank()} lost contact with another rank", file=sys.stderr)
    elif isinstance(error, OSError) and error.strerror and not ranks:
        print(f"error: {error.filename or 'a file'}: {error.strerror}", file=sys.stderr)
        return WRONG_INPUT
    else:
        print(
            (f"rank {ranks.rank} failed:\n" if ranks and ranks.size > 1 else "") + traceback.format_exc(),
            file=sys.stderr,
        )
    return CRASHED


def leave_quietly_on_signals() -> None:
    """Before the loop takes these signals over there is nothing to save."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(RUN_AGAIN))


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, which can hang on a collective whose peers are gone."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if status != CRASHED:
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
