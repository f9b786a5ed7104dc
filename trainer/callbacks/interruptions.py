"""Turning signals and the time limit into a request to stop."""

import queue
import signal
import threading
import time
from typing import Any

from dali_pipe.base.processes import handle_stop_signals
from trainer.engine.run import Callback, Run
from trainer.runtime.dist_env import job_began
from trainer.runtime.outcome import RUN_AGAIN

_FIRST_STEP_SECONDS = 15.0


class Interruptions(Callback):
    def __init__(self) -> None:
        self._previous: dict[signal.Signals, Any] = {}
        self._signals: queue.SimpleQueue[signal.Signals | None] = queue.SimpleQueue()
        self._ended = threading.Event()

    def on_start(self, run: Run) -> None:
        def ask_to_stop(number: int, frame: object) -> None:
            run.request_stop(RUN_AGAIN, f"received {signal.Signals(number).name}", deliberate=number != signal.SIGUSR1)
            self._signals.put(signal.Signals(number))

        self._began = job_began()
        if threading.current_thread() is threading.main_thread():
            self._previous = handle_stop_signals(ask_to_stop)
            threading.Thread(target=self._leave_if_the_first_step_drags, args=(run, run.step), daemon=True).start()

    def _leave_if_the_first_step_drags(self, run: Run, start: int) -> None:
        """It may be compiling, or its first read may never return. With nothing to save, start-up's handler applies."""
        number = self._signals.get()
        if number and not self._ended.wait(_FIRST_STEP_SECONDS) and run.step == start:
            handler = self._previous[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)

    def on_step(self, run: Run) -> None:
        if run.config.time_limit and time.time() - self._began > 60 * run.config.time_limit:
            run.request_stop(RUN_AGAIN, f"reached the time limit of {run.config.time_limit:g} minutes")

    def on_end(self, run: Run) -> None:
        self._ended.set()

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._ended.set()
        self._signals.put(None)
