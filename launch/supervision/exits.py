"""How a command ends: one message however many ranks there are, and the promised exit status."""

import atexit
import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from dali_pipe.base.errors import CannotContinue, InputError, StorageError, is_disk_full, is_out_of_memory
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import STOP_SIGNALS, handle_stop_signals
from dali_pipe.storage.credentials import redacted
from trainer.runtime.dist_env import read_dist_env, whole_number
from trainer.runtime.logs import STANDARD_OUTPUT, ReaderLeft, logging_to
from trainer.runtime.outcome import CRASHED, NEEDS_ATTENTION, RUN_AGAIN, WRONG_INPUT, CannotConnect

_STATUS = {InputError: WRONG_INPUT, StorageError: RUN_AGAIN, CannotContinue: NEEDS_ATTENTION}
_EXIT_SECONDS = 15
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Connection was likely closed")


def _ranks() -> Any:
    module = sys.modules.get("trainer.runtime.ranks")
    return module and module.joined_ranks()


def _rank() -> int:
    try:
        if "SLURM_STEP_NUM_TASKS" in os.environ and "RANK" not in os.environ:
            return whole_number(os.environ, "SLURM_PROCID", 0)
        return read_dist_env().rank
    except InputError:  # then this process has something of its own to say
        return 0


def say_once(message: str) -> None:
    ranks = _ranks()
    if ranks.is_first_to_say(digest(message)) if ranks else _rank() == 0:
        print(redacted(message), file=sys.stderr, flush=True)
    else:
        time.sleep(1)  # a launcher kills all ranks when one leaves, and the speaker should finish first


def exit_status(command: Callable[[], int]) -> int:
    try:
        with logging_to(None, _rank()):
            status = command()
        sys.stdout.flush()  # a result that cannot be written is a failure
        return status
    except (InputError, StorageError, CannotContinue) as error:
        say_once(f"error: {error}")
        return next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    except CannotConnect as error:  # any rank may be the only one that knows
        print(f"error: {error}", file=sys.stderr, flush=True)
        return CRASHED
    except ReaderLeft:
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        return _unexpected(error)


def _unexpected(error: Exception) -> int:
    text, ranks = str(error), _ranks()
    if is_out_of_memory(error):
        say_once(
            "error: out of memory. Lower --batch-size, or try --batch-size auto, --activation-checkpointing or --fsdp. "
            "With --global-batch-size fixed, a lower --batch-size changes the result only under batch norm, mixup "
            "and the perturbation loss."
        )
        return WRONG_INPUT
    if isinstance(error, OSError) and is_disk_full(error) and error.filename != STANDARD_OUTPUT:
        place = error.filename or f"a file in the cache or in {tempfile.gettempdir()}"
        say_once(f"error: {place}: cannot be written: {error.strerror}. Make room, and run the same command again.")
        return NEEDS_ATTENTION
    if any(sign in text for sign in _LOST_PEER) and isinstance(error, RuntimeError):
        time.sleep(2)  # the rank that failed first has the real story
        print(f"error: rank {_rank()} lost contact with another rank", file=sys.stderr)
    elif isinstance(error, OSError) and error.strerror and (not ranks or error.filename == STANDARD_OUTPUT):
        print(f"error: {error.filename or 'a file'}: {error.strerror}", file=sys.stderr)
        return WRONG_INPUT
    else:
        print(
            (f"rank {ranks.rank} failed:\n" if ranks and ranks.size > 1 else "") + redacted(traceback.format_exc()),
            file=sys.stderr,
        )
    return CRASHED


def leave_quietly_on_signals() -> None:
    """Before the loop takes these signals over there is nothing to save."""

    def leave_unsaved(number: int, frame: object) -> None:
        only_once.acquire()
        if _rank() == 0 and os.getpid() == process:
            with contextlib.suppress(OSError):
                os.write(2, f"received {signal.Signals(number).name} while starting; nothing to save\n".encode())
        os._exit(RUN_AGAIN)

    def listen() -> None:
        # Python runs handlers on the main thread, which may be in a collective or a read that never returns.
        while number := os.read(heard, 1)[0]:
            if signal.getsignal(number) is leave_unsaved:
                leave_unsaved(number, None)

    only_once, process = threading.RLock(), os.getpid()
    heard, told = os.pipe()
    os.set_blocking(told, False)
    handle_stop_signals(leave_unsaved)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a worker's signals are its own
    threading.Thread(target=listen, daemon=True).start()


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's teardown, which can hang on a collective whose peers are gone."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if status != CRASHED:
        # A logger's may wait for ever on a service that is down.
        signal.signal(signal.SIGALRM, lambda number, frame: os._exit(status))
        signal.alarm(_EXIT_SECONDS)
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
