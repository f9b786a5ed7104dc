"""Inside tests/with_slurm.sh: one job is signalled, requeued and finishes; another is cancelled and stays so."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.drills.jobs import Job
from tests.samples import checkpoint_folders

job = Job(Path(sys.argv[1]), 100)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline, [path.read_text()[-3000:] for path in job.folder.glob("*/slurm-*.log")]
        time.sleep(0.1)


def field(number, name):
    return re.search(rf"{name}=(\S+)", output("scontrol", "show", "job", number))[1]


def submit(run):
    options = ["--gpus-per-node", "0", "--tasks-per-node", "2", "--snapshot"]
    number = re.search(
        r"job (\d+)", output(sys.executable, "-m", "launch", "submit", *options, "--", *job.arguments(run))
    )[1]
    until(lambda: len(job.metrics(run)) >= 5)
    return number


run = 'it\'s a $run "100%"'
number = submit(run)
output("scancel", "--signal=USR1", number)  # what --signal sends before the time limit
until(lambda: field(number, "JobState") == "PENDING")
stopped_at = max(checkpoint_folders(job.folder / run))
time.sleep(3)  # slurmd refuses a job that starts again in the second that it was revoked
output("scontrol", "update", f"JobId={number}", "StartTime=now")  # SLURM holds a requeued job for two minutes
until(lambda: field(number, "JobState") in ("COMPLETED", "FAILED"))
starts = [json.loads(line) for line in (job.folder / run / "starts.jsonl").read_text().splitlines()]

cancelled = submit("cancelled")
output("scancel", cancelled)
until(lambda: field(cancelled, "JobState") == "CANCELLED")
print(
    json.dumps(
        {
            "state": field(number, "JobState"),
            "restarts": field(number, "Restarts"),
            "resumed_where_it_stopped": [start["step"] for start in starts] == [0, stopped_at],
            "ranks": starts[1]["ranks"],
            "from_snapshot": starts[1]["code"].startswith(str(job.folder / run)),
            "each_step_once": job.has_each_step_once(run),
            "cancelled_restarts": field(cancelled, "Restarts"),
            "cancelled_saved": list(checkpoint_folders(job.folder / "cancelled")) == [len(job.metrics("cancelled"))],
        }
    )
)
