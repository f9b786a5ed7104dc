"""The feed in a process of its own, where it cannot hold up the training thread's interpreter lock."""

import contextlib
import fcntl
import gc
import itertools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from typing import IO

from dali_pipe.errors import InputError, StorageError
from dali_pipe.feed import EncodedBatch, Feed, FeedPlan
from dali_pipe.processes import STOP_SIGNALS, spare_page_faults

_BATCHES_AHEAD = 4


class FeedProcess:
    """An endless iterator of encoded batches. The child ends when its pipe closes, however this process ends."""

    def __init__(self, plan: FeedPlan, first: int) -> None:
        # A fresh interpreter, because forking is unsafe beside CUDA and spawning would run the user's script again.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        # Schedulers signal every process of a job, and the trainer needs its feed until it has saved. The child
        # inherits this mask, so it is deaf to them from its first instruction.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._child.stdin and self._child.stdout
        self._requests, self._batches = self._child.stdin, self._child.stdout
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._batches, fcntl.F_SETPIPE_SZ, 1 << 20)
        pickle.dump((plan, first), self._requests)
        self._requests.flush()

    def __iter__(self) -> "FeedProcess":
        return self

    def __next__(self) -> EncodedBatch:
        try:
            result, sizes = pickle.load(self._batches)
            media = memoryview(self._batches.read(sum(sizes)))
            if len(media) < sum(sizes):
                raise EOFError
        except (EOFError, pickle.UnpicklingError) as error:
            raise RuntimeError(f"the feed process ended with status {self._child.wait()}") from error
        if isinstance(result, Exception):
            raise result
        result.encoded = [media[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        return result

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()

    def close(self) -> None:
        self.stop()
        self._requests.close()
        self._batches.close()


def _send(results: queue.Queue, pipe: IO[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError):
        while True:
            result, media = results.get(), []
            if isinstance(result, EncodedBatch):
                media, result.encoded = result.encoded, []
            pickle.dump((result, [len(data) for data in media]), pipe, protocol=5)
            # Joined, because each write would have to win the interpreter lock back from the feed.
            pipe.write(b"".join(media))
            pipe.flush()
    os._exit(0)


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def tune_process() -> None:
    """The feed holds many small tuples and makes almost no cycles, so frequent collections would only cost."""
    gc.freeze()
    gc.set_threshold(200_000)
    spare_page_faults()


def _serve() -> None:
    tune_process()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not corrupt the stream
    plan, first = pickle.load(sys.stdin.buffer)
    results: queue.Queue = queue.Queue(_BATCHES_AHEAD)
    threading.Thread(target=_send, args=(results, pipe), daemon=True).start()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        for batch in Feed(plan).batches(first):
            results.put(batch)
    except (InputError, StorageError) as error:
        results.put(error)
        threading.Event().wait()


if __name__ == "__main__":
    _serve()
