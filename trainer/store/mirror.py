"""Keeping a bucket in step with the run folder on rank 0's disk. The bucket is the truth at every start."""

import contextlib
import logging
import os
import shutil
import threading
import time
from pathlib import Path

from dali_pipe import s3, storage, transfer
from dali_pipe.errors import InputError
from trainer.runtime.activity import HOUSEKEEPING
from trainer.runtime.outcome import CannotContinue
from trainer.store import lease
from trainer.store.bucket import fetch_checkpoint, whole_steps
from trainer.store.checkpoint import Damaged, open_checkpoint
from trainer.store.run_folder import STATE, RunFolder, step_of

log = logging.getLogger("daliclip")

_ROUND_SECONDS, _RETRY_SECONDS = 10.0, 2.0
_LOG_BYTES_A_SECOND = 100_000  # an object cannot be appended to, so a long log is sent more rarely
_MOST_WAITING = 2


class Mirror:
    """`patience` is how long an outage may last, in seconds."""

    def __init__(self, run: RunFolder, keep_last: int, patience: float) -> None:
        assert run.url
        self._run, self._url, self._keep_last, self._patience = run, run.url, keep_last, patience
        self._filesystem, self._changed = storage.filesystem_of(run.url), threading.Condition()
        self._sent: dict[Path, tuple[object, float]] = {}  # each record's version, and when it was sent
        self._lasting: set[int] = set()
        self._asked = self._answered = 0
        self._failing_since: float | None = None
        self._error: Exception | None = None
        self._is_started = self._is_closed = False
        self.saved_at: float | None = None
        if (found := storage.stat(run.url)) and not found.is_folder:
            raise InputError(f"--output {run.url}: is a file")
        bucket = "/".join(run.url.split("/")[:3])
        if (
            not found
            and s3.is_s3(bucket)
            and not storage.patiently(bucket, lambda: s3.exists(self._filesystem, bucket))
        ):
            raise InputError(f"--output {run.url}: there is no bucket {bucket}")  # some stores would make it
        names = storage.walk(run.url) if found else []
        is_ours = whole_steps(names) or any(name.startswith((f"{lease.FOLDER}/", run.lock.name)) for name in names)
        if not is_ours and (taken := {run.metrics.name, run.validation.name, run.status.name} & {*names}):
            raise InputError(f"--output {run.url}: is not a run, and a run would overwrite its {min(taken)}")
        token = run.path / ".lease"  # whoever wrote it has ended, since the caller holds the folder's lock
        self._lease = lease.Lease(run.url, token.read_text() if token.exists() else "")
        try:
            token.write_text(self._lease.token)
            self._pull(storage.walk(run.url))
        except BaseException:
            self._lease.release()
            raise

    def _url_of(self, path: Path) -> str:
        return f"{self._url}/{path.relative_to(self._run.path)}"

    def _pull(self, names: list[str]) -> None:
        run, self._steps = self._run, set(whole_steps(names))
        self._leftovers = {
            step for name in names if name.startswith("checkpoints/") and (step := step_of(Path(name.split("/")[1])))
        } - self._steps
        self._has_best_folder = any(name.startswith(f"{run.best.name}/") for name in names)
        for folder in (*run.record_folders, *set(run.checkpoint_root.glob("*")) - {*map(run.checkpoint, self._steps)}):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (*run.records, run.best):
            file.unlink(missing_ok=True)
            if file.name in names and file != run.best:
                transfer.download(self._url_of(file), file)
        for folder in map(run.checkpoint, self._steps):
            state = Path(transfer.local_copy(self._url_of(folder / STATE))).read_bytes()
            if not (folder / STATE).exists() or (folder / STATE).read_bytes() != state:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                (folder / STATE).write_bytes(state)
        for step in sorted(self._steps, reverse=True):
            fetch_checkpoint(self._url_of(run.checkpoint(step)), run.checkpoint(step), for_training=True)
            with contextlib.suppress(Damaged):
                open_checkpoint(run.checkpoint(step), for_training=True)
                break

    def start(self) -> None:
        """Until now nothing was written but the lease, so a refused command leaves the run as it was."""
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
        if self._failing_since and time.monotonic() - self._failing_since > self._patience:
            stored = f"Step {max(self._steps)} is the last in it." if self._steps else "It has no checkpoint yet."
            raise CannotContinue(f"{self._url}: could not be written for {self._patience:g} s: {self._error}. {stored}")

    def wait_for_room(self) -> None:
        while len(self._waiting()) > _MOST_WAITING:
            self.check()
            time.sleep(0.1)

    def finish(self) -> None:
        """Returns once the bucket has everything."""
        asked = self.catch_up()
        while self._answered < asked:
            self.check()
            time.sleep(0.02)

    def close(self) -> None:
        with contextlib.suppress(CannotContinue):
            if self._is_started:
                self.finish()
        self._is_closed = True
        self._lease.release(tell=not self._failing_since)

    def _waiting(self) -> list[int]:
        steps = self._run.checkpoints()
        return sorted(({*steps} & self._lasting | {*sorted(steps)[-1:]}) - self._steps)

    def _work(self) -> None:
        while not (self._is_closed or self._lease.is_lost):
            asked, began = self._asked, time.monotonic()
            try:
                self._send(at_once=asked > self._answered)
            except Exception as error:  # each store's client has exceptions of its own
                if not (self._failing_since or self._lease.is_lost):
                    log.warning(f"{self._url}: cannot be written ({error}); trying again for {self._patience:g} s")
                self._failing_since, self._error = self._failing_since or time.monotonic(), error
                time.sleep(_RETRY_SECONDS)
                continue
            if self._failing_since:
                log.info(f"{self._url}: can be written again")
            with self._changed:
                self._answered, self._failing_since = asked, None
                self._changed.wait_for(lambda: self._asked > self._answered, began + _ROUND_SECONDS - time.monotonic())

    def _send(self, at_once: bool) -> None:
        run = self._run
        for step in list(self._damaged):  # it stays, but no longer counts
            self._remove(self._url_of(run.checkpoint(step) / STATE))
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
            for step in set(sorted(self._steps)[: -self._keep_last]) - set(local):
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
            self._lease.check()
            self._filesystem.put_file(str(file), self._url_of(folder / file.relative_to(held)))
        self._send_records(at_once=True)  # or the bucket could have the step, and not its lines
        self._put(folder / STATE, (held / STATE).read_bytes())
        self._steps, self.saved_at = self._steps | {step}, time.time()
        shutil.rmtree(held)
        log.info(f"uploaded {self._url_of(folder)}")

    def _send_records(self, at_once: bool) -> None:
        run = self._run
        for file in (*run.records, *(file for folder in run.record_folders for file in folder.glob("[!.]*"))):
            if not file.exists():
                continue
            found = file.stat()
            version, (sent, when) = (found.st_size, found.st_mtime_ns), self._sent.get(file, (None, 0.0))
            if version != sent and (at_once or time.monotonic() - when > found.st_size / _LOG_BYTES_A_SECOND):
                self._put(file, file.read_bytes())
                self._sent[file] = version, time.monotonic()

    def _put(self, path: Path, content: bytes) -> None:
        self._lease.check()
        self._filesystem.pipe_file(self._url_of(path), content)

    def _remove(self, url: str) -> None:
        self._lease.check()
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(url)

    def _remove_checkpoint(self, step: int) -> None:
        url = self._url_of(self._run.checkpoint(step))
        for name in dict.fromkeys([STATE, *storage.walk(url)]):
            self._remove(f"{url}/{name}")
