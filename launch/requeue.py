"""Whether a batch script should requeue a job that exited 75: python -m launch.requeue RUN MAX_IDLE exits 0 for yes."""

import json
import os
import sys
import tempfile
from pathlib import Path

from dali_pipe.base.errors import InputError, StorageError
from trainer.store.bucket import looked_at
from trainer.store.lines import read_lines
from trainer.store.run_folder import RunFolder


def reason_not_to_requeue(run: str | Path, job: str, max_idle: int) -> str | None:
    local = RunFolder(run)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = looked_at(str(run), Path(scratch))
        except (InputError, StorageError):  # the bucket may be back when the job is
            folder = local
        status, step = folder.read_status(), max(folder.checkpoints(), default=0)
    if status.get("deliberate") and status.get("slurm_job") == job:
        return "it was stopped on purpose"
    path = local.requeues
    before = next(read_lines(path), {})
    idle = before["idle"] + 1 if (before.get("job"), before.get("step")) == (job, step) else int(step == 0)
    local.path.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"job": job, "step": step, "idle": idle}))
    return f"{idle} allocations in a row ended without a new checkpoint" if idle > max_idle else None


if __name__ == "__main__":
    reason = reason_not_to_requeue(sys.argv[1], os.environ.get("SLURM_JOB_ID", ""), int(sys.argv[2]))
    sys.exit(f"not requeueing: {reason}" if reason else 0)
