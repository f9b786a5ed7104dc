"""The feed in a process of its own, where it cannot hold up the training thread's interpreter lock."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Generator
from typing import IO

import numpy as np

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.base.processes import stop_signals_blocked, tune_allocator
from dali_pipe.feed.feed import EncodedBatch, Feed, FeedPlan
from dali_pipe.feed.read_ahead import ReadAhead

log = logging.getLogger("daliclip")
_BATCHES_AHEAD = 4
RESTARTS = 3
_FORGIVEN_AFTER = 1000  # batches, so that rare deaths do not add up over weeks
_SECONDS_TO_DIE = 2  # a process inside a read from a dead mount outlives even SIGKILL
_FRAME = struct.Struct("<QQ")  # the sizes of the pickle and of the files that follow it


class FeedProcess:
    """The child ends when its pipe closes, however this process ends. If it dies first, another takes its place."""

    def __init__(self, plan: FeedPlan, first: int) -> None:
        self._plan, self._next = plan, first
        self._lock, self._stopped = threading.Lock(), False
        self._child, self._results = _spawn()

    def batches(self) -> Generator[EncodedBatch, None, None]:
        """Endless, until `stop`."""
        deaths, last_death = 0, self._next
        while True:
            yield from self._batches_of_child()
            ending = _ending(self._child.wait())
            deaths = 1 if self._next - last_death > _FORGIVEN_AFTER else deaths + 1
            last_death = self._next
            with self._lock:
                if self._stopped:
                    return
                if deaths > RESTARTS:
                    raise StorageError(
                        f"the process that reads the data died {deaths} times, last at batch {self._next} ({ending}). "
                        "If the host is short of memory, lower --read-buffer-gb."
                    )
                log.warning(f"the process that reads the data died ({ending}); another goes on at batch {self._next}")
                self._child, self._results = _spawn()

    def stop(self) -> None:
        """From any thread."""
        with self._lock:
            self._stopped = True
            self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_SECONDS_TO_DIE)

    def _batches_of_child(self) -> Generator[EncodedBatch, None, None]:
        requests, results = self._child.stdin, self._results
        assert requests
        with contextlib.suppress(ConnectionError, EOFError), requests, results:
            pickle.dump((self._plan, self._next), requests)
            requests.flush()
            while True:
                yield self._note(_receive(results))

    def _note(self, batch: EncodedBatch) -> EncodedBatch:
        """Keep what a successor needs: where to go on, and how many rows the captions have grown to."""
        self._next, packer = batch.number + 1, self._plan.packer
        if packer and batch.packing and packer.rows != (rows := len(batch.packing.captions)):
            self._plan = dataclasses.replace(self._plan, packer=dataclasses.replace(packer, rows=rows))
        return batch


def _spawn() -> tuple[subprocess.Popen[bytes], socket.socket]:
    # A fresh interpreter, because forking is unsafe beside CUDA and spawning would run the user's script again.
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    # A socket gives a whole batch in one call. A pipe gives pieces, and each takes the interpreter lock from the step.
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever default timeout the program has set
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    # Schedulers signal every process of a job, and the trainer needs its feed until it has saved.
    with theirs, stop_signals_blocked():
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs.fileno(), env=environment), ours


def _ending(status: int) -> str:
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"


def _read(results: socket.socket, size: int) -> memoryview:
    data, filled = np.empty(size, np.uint8).data, 0
    while filled < size:  # only a signal or the end cuts a call short
        if not (count := results.recv_into(data[filled:], 0, socket.MSG_WAITALL)):
            raise EOFError
        filled += count
    return data


def _receive(results: socket.socket) -> EncodedBatch:
    pickled, files = _FRAME.unpack(_read(results, _FRAME.size))
    data = _read(results, pickled + files)
    result, bounds = pickle.loads(data[:pickled])
    if isinstance(result, Exception):
        raise result
    media = data[pickled:]
    result.encoded = [media[start:end] for start, end in itertools.pairwise(bounds)]
    return result


def _send(result: EncodedBatch | Exception | None, pipe: IO[bytes]) -> None:
    media = []
    if isinstance(result, EncodedBatch):
        media, result.encoded = result.encoded, []
    bounds = list(itertools.accumulate(map(len, media), initial=0))
    pickled = pickle.dumps((result, bounds), protocol=5)
    # Joined, because each write would have to win the interpreter lock back from the feed.
    pipe.write(b"".join([_FRAME.pack(len(pickled), bounds[-1]), pickled, *media]))
    pipe.flush()


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


def tune_process() -> None:
    """The feed holds many small tuples and makes almost no cycles, so frequent collections would only cost."""
    gc.freeze()
    gc.set_threshold(200_000)
    tune_allocator()


def _serve() -> None:
    tune_process()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not corrupt the stream
    with contextlib.suppress(ConnectionError, EOFError):  # the parent has gone
        plan, first = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        batches = ReadAhead(Feed(plan).batches(first), _BATCHES_AHEAD)
        try:
            for at in itertools.count():
                _send(batches.take(at), pipe)
        except (InputError, StorageError) as error:
            _send(error, pipe)
    os._exit(0)


if __name__ == "__main__":
    _serve()
