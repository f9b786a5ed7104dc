"""Turning signals and the time limit into a request to stop."""

import os
import signal
import threading
import time
from typing import Any

from dali_pipe.processes import STOP_SIGNALS
from trainer.outcome import RUN_AGAIN
from trainer.run import Callback, Run

_IMPORTED = time.time()


class Interruptions(Callback):
    def __init__(self) -> None:
        self._previous: dict[signal.Signals, Any] = {}

    def on_start(self, run: Run) -> None:
        def ask_to_stop(number: int, frame: object) -> None:
            run.request_stop(RUN_AGAIN, f"received {signal.Signals(number).name}", deliberate=number != signal.SIGUSR1)

        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, ask_to_stop) for number in STOP_SIGNALS}

    def on_step(self, run: Run) -> None:
        # The launcher notes when the job began, so that start-up and restarts count against the limit.
        began = float(os.environ.get("DALICLIP_STARTED", _IMPORTED))
        if run.config.time_limit and time.time() - began > 60 * run.config.time_limit:
            run.request_stop(RUN_AGAIN, f"reached the time limit of {run.config.time_limit:g} minutes")

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
