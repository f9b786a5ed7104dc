"""One run in a bucket meets kills, an outage, a silent server and an expired token: python -m tests.drills.bad_day"""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.harness.s3_server import SECRET, serving
from benchmarks.speed.s3_reads import Proxy
from tests.drills.jobs import Job, run_drills, wait_until
from trainer.store.run_folder import RunFolder

_URL = "s3://drill/run"


def bad_day(folder: Path, steps: int = 700) -> dict[str, Any]:
    job, login = Job(folder, steps, ("--checkpoint-every", "20", "--hang-timeout", "12")), folder / "login"
    job.finish("calm")

    def log_in(user: str) -> None:
        login.write_text(f"[default]\naws_access_key_id={user}\naws_secret_access_key={SECRET}\n")

    def wait_for_upload(process: subprocess.Popen) -> None:
        before = job.log("run").count("uploaded ")
        wait_until(lambda: job.log("run").count("uploaded ") > before, process, lambda: job.log("run"))

    @contextlib.contextmanager
    def running() -> Iterator[subprocess.Popen]:
        """Killed on the way out."""
        with job.started("run", "--output", _URL) as process:
            wait_for_upload(process)
            yield process

    with serving() as server, Proxy(server.endpoint) as proxy:
        os.environ.update(server.environment, DALICLIP_INDEX_DIR=str(folder / "disk"))
        (s3 := fsspec.filesystem("s3", use_listings_cache=False)).mkdir("drill")
        s3.pipe_file("drill/first", b"{}")  # a new server takes longer than --hang-timeout over its first write
        os.environ.update(AWS_ENDPOINT_URL=proxy.url, AWS_SHARED_CREDENTIALS_FILE=str(login))
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        log_in("test")
        statuses, saved = {}, []
        with running():
            pass
        with running() as process:
            proxy.fails = lambda request: True
            statuses["outage"] = process.wait(120)
            proxy.fails = lambda request: False
        saved.append(max(RunFolder(_URL).checkpoints()))
        with running() as process:
            proxy.before = (answering := threading.Event()).wait
            statuses["silence"] = process.wait(120)
            answering.set()
        saved.append(max(RunFolder(_URL).checkpoints()))
        with running() as process:
            proxy.refuses = lambda request, sent: (400, "ExpiredToken") if "=test/" in sent["Authorization"] else None
            log_in("renewed")
            for _ in range(2):
                wait_for_upload(process)
        job.finish("run", "--output", _URL)
        s3.get("drill/run/", f"{folder}/run/", recursive=True)
    return {
        "exit_statuses": statuses,
        "resumed_from_the_unsent_steps": all(
            f"resuming from {RunFolder(_URL).checkpoint(step)}" in job.log("run") for step in saved
        ),
        "same_weights": job.same_weights("calm", "run"),
        "each_step_once": job.has_each_step_once("run"),
    }


if __name__ == "__main__":
    run_drills({"bad_day": bad_day})
