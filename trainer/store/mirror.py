"""Keeping a bucket in step with the run folder on rank 0's disk."""

import contextlib
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fsspec.callbacks import Callback

from dali_pipe.base.errors import CannotContinue, InputError
from dali_pipe.base.processes import HOUSEKEEPING, AwakeClock
from dali_pipe.storage import fs, hub, s3
from dali_pipe.storage.remote import filesystem_of, with_current_credentials
from trainer.store import lease
from trainer.store.bucket import LONGEST_ROUND_SECONDS, whole_steps
from trainer.store.ownership import check_run_may_write
from trainer.store.pulling import note_sent, pull
from trainer.store.run_folder import STATE, RunFolder, step_of

log = logging.getLogger("daliclip")

# Rounds grow rarer as a job ages, since a bucket may keep every version of every file.
_ROUND_SECONDS = 10.0
_RETRY_SECONDS = 2.0
_LOG_BYTES_A_SECOND = 100_000  # an object cannot be appended to, so a long log is sent more rarely
_MOST_WAITING = 2


class _Progress:
    """How long the bucket has had work that did not move. Time spent suspended does not count."""

    def __init__(self) -> None:
        self._clock = AwakeClock()
        self._since: float | None = None
        self._sending: tuple[Callback, int, int] | None = None
        self._most_sent = 0

    def begin(self) -> None:
        self._since = self._clock.seconds() if self._since is None else self._since

    def end(self) -> None:
        self._since = None

    def sending(self, size: int) -> Callback:
        self._sending = (told := Callback()), s3.CountingSocket.sent, size
        return told

    def has_sent(self) -> None:
        self._since, self._sending, self._most_sent = self._clock.seconds(), None, 0

    def idle_seconds(self) -> float:
        now = self._clock.seconds()
        if sending := self._sending:
            told, before, size = sending
            # The same bytes once more are a retry, and no progress.
            if (sent := min(size, max(told.value, s3.CountingSocket.sent - before))) > self._most_sent:
                self._most_sent, self._since = sent, now
        return 0 if (since := self._since) is None else now - since


def _check_place(url: str) -> None:
    if hub.is_repository(url):
        raise InputError(f"--output {url}: a repository cannot hold a run. Give a bucket or a folder.")
    if (stat := fs.stat(url)) and not stat.is_folder:
        raise InputError(f"--output {url}: is a file")
    bucket = "/".join(url.split("/")[:3])
    if not stat and s3.is_s3(url) and not fs.retry_or_refuse(url, lambda: s3.exists(filesystem_of(url), bucket)):
        raise InputError(f"--output {url}: there is no bucket {bucket}")  # some stores would make it
    check_run_may_write(url)


class Mirror:
    """`patience` is how long an outage may last, in seconds."""

    def __init__(self, run: RunFolder, keep_last: int, patience: float) -> None:
        assert run.url
        self._run, self._url, self._keep_last, self._patience = run, run.url, keep_last, patience
        self._changed, self._progress = threading.Condition(), _Progress()
        self._sent: dict[Path, tuple[object, float]] = {}  # each record's version, and when it was sent
        self._uploaded: set[object] = set()  # of the checkpoint that is under way
        self._asked = self._answered = 0
        self._error: Exception | None = None
        self._is_started = self._is_closed = False
        self.saved_at: float | None = None
        self.while_waiting: Callable[[], None] = lambda: None
        _check_place(run.url)
        token = run.path / ".lease"  # whoever wrote it has ended, since the caller holds the folder's lock
        self._lease = lease.Lease(run.url, earlier := token.read_text() if token.exists() else "")
        try:
            names = fs.walk(run.url)
            self._lasting = pull(run, names, is_unbroken=self._lease.token == earlier)
            token.write_text(self._lease.token)
        except BaseException:
            self._lease.release()
            raise
        self._steps = set(whole_steps(names)) - self._lasting
        begun = {step_of(Path(name.split("/")[1])) for name in names if name.startswith("checkpoints/")}
        self._leftovers = {step for step in begun - self._steps if step is not None}
        self._has_best_folder = any(name.startswith(f"{run.best.name}/") for name in names)

    def _call(self, method: str, *arguments: Any, **options: Any) -> None:
        self._lease.check()
        with_current_credentials(self._url, lambda: getattr(filesystem_of(self._url), method)(*arguments, **options))

    def start(self) -> None:
        """Until now no file of the run was changed, so a refused command leaves it as it was."""
        self._damaged = self._steps - set(self._run.checkpoints())
        self._steps -= self._damaged
        self._is_started = True
        threading.Thread(target=self._work, name=f"{HOUSEKEEPING} upload", daemon=True).start()

    def catch_up(self, lasting: set[int] | None = None) -> int:
        """After a save. A slow bucket skips to the newest checkpoint, but for those that are `lasting`."""
        with self._changed:
            self._lasting = self._lasting if lasting is None else lasting
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def check(self) -> None:
        if self._lease.is_lost:
            self._lease.check()
        if self._progress.idle_seconds() > self._patience:
            steps = self._steps - {0}
            stored = f"Step {max(steps)} is the last in it." if steps else "It has no checkpoint yet."
            raise CannotContinue(
                f"{self._url}: could not be written for {self._patience:g} s: {self._error or 'it does not answer'}. "
                f"{stored} Later ones are in {self._run.path}, and the same command on this machine uploads them."
            )

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self.check()
            self.while_waiting()
            time.sleep(0.02)

    def wait_for_room(self) -> None:
        self.check()  # where saves follow each other closely, nothing else gets to
        self._wait_while(lambda: len(self._waiting()) > _MOST_WAITING)

    def finish(self) -> None:
        """Returns once the bucket has everything."""
        asked = self.catch_up()
        self._wait_while(lambda: self._answered < asked)

    def close(self) -> None:
        is_reachable = False
        with contextlib.suppress(CannotContinue):
            if self._is_started:
                self.finish()
            is_reachable = True
        self._is_closed = True
        self._lease.release(tell=is_reachable)

    def _waiting(self) -> list[int]:
        steps = self._run.checkpoints()
        return sorted(({*steps} & self._lasting | {*sorted(steps)[-1:]}) - self._steps)

    def _work(self) -> None:
        started = time.monotonic()
        while not (self._is_closed or self._lease.is_lost):
            asked, began = self._asked, time.monotonic()
            self._progress.begin()
            try:
                self._send(at_once=asked > self._answered)
            except Exception as error:  # each store's client has exceptions of its own
                if not (self._error or self._lease.is_lost or self._is_closed):
                    log.warning(f"{self._url}: cannot be written ({error}); trying again for {self._patience:g} s")
                self._error = error
                time.sleep(_RETRY_SECONDS)
                continue
            self._progress.end()
            if self._error:
                log.info(f"{self._url}: can be written again")
            pause = min(max(_ROUND_SECONDS, (began - started) / 10), LONGEST_ROUND_SECONDS)
            with self._changed:
                self._answered, self._error = asked, None
                self._changed.wait_for(lambda: self._asked > self._answered, began + pause - time.monotonic())

    def _send(self, at_once: bool) -> None:
        run = self._run
        if s3.is_s3(self._url) and (self._error or not self._sent):
            self._lease.check()
            for folder in (run.checkpoint_root, run.dependencies):
                s3.abort_uploads(filesystem_of(self._url), f"{run.url_of(folder)}/")
        for step in list(self._damaged):  # it stays, but no longer counts
            self._remove(self._run.url_of(run.checkpoint(step) / STATE))
            self._damaged.remove(step)
        for step in list(self._leftovers):
            self._remove_checkpoint(step)
            self._leftovers.remove(step)
        for step in self._waiting():
            self._send_checkpoint(step)
        self._send_records(at_once)
        local, best = run.checkpoints(), run.best_checkpoint()
        if (
            best
            and step_of(best) in self._steps
            and self._sent.get(run.best, (None,))[0] != best
            and not self._has_best_folder
        ):
            self._put(run.best, str(best.relative_to(run.path)).encode())
            self._sent[run.best] = best, 0.0
        if self._lasting & set(local) <= self._steps:
            for step in (set(sorted(self._steps)[: -self._keep_last]) | self._steps & {0}) - set(local):
                self._remove_checkpoint(step)
                self._steps = self._steps - {step}
        for step in sorted(self._steps & set(local))[:-1]:  # a pod's disk is small
            for file in local[step].glob("*.safetensors"):
                file.unlink(missing_ok=True)

    def _send_checkpoint(self, step: int) -> None:
        folder, held = self._run.checkpoint(step), self._run.checkpoint_root / "uploading"
        shutil.rmtree(held, ignore_errors=True)
        try:
            shutil.copytree(folder, held, copy_function=os.link)  # it may be pruned meanwhile
        except OSError:
            if folder.exists():
                raise
        if not folder.exists():
            return
        for file in sorted(file for file in held.rglob("*") if file.is_file() and file != held / STATE):
            if (version := (file, file.stat().st_ino, step)) in self._uploaded:  # before an outage
                continue
            url = self._run.url_of(folder / file.relative_to(held))
            self._call("put_file", str(file), url, callback=self._progress.sending(file.stat().st_size))
            self._progress.has_sent()
            self._uploaded.add(version)
        self._send_records(at_once=True)  # or the bucket could have the step, and not its lines
        self._put(folder / STATE, (held / STATE).read_bytes())
        self._steps, self.saved_at = self._steps | {step}, time.time()
        self._uploaded.clear()
        note_sent(self._run, max(self._steps))
        shutil.rmtree(held)
        log.info(f"uploaded {self._run.url_of(folder)}")

    def _send_records(self, at_once: bool) -> None:
        run = self._run
        for file in (*run.records, *(file for folder in run.record_folders for file in folder.glob("[!.]*"))):
            if not file.exists():
                continue
            stat = file.stat()
            version, (sent, when) = (stat.st_size, stat.st_mtime_ns), self._sent.get(file, (None, 0.0))
            if version != sent and (at_once or time.monotonic() - when > stat.st_size / _LOG_BYTES_A_SECOND):
                self._put(file, file.read_bytes())
                self._sent[file] = version, time.monotonic()

    def _put(self, path: Path, content: bytes) -> None:
        self._progress.sending(len(content))
        self._call("pipe_file", self._run.url_of(path), content)
        self._progress.has_sent()

    def _remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", url)

    def _remove_checkpoint(self, step: int) -> None:
        url = self._run.url_of(self._run.checkpoint(step))
        for name in dict.fromkeys([STATE, *fs.walk(url)]):
            self._remove(f"{url}/{name}")
        self._uploaded.clear()
