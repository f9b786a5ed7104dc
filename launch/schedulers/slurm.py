"""daliclip submit: a readable SLURM batch script that saves before its time limit and requeues itself."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from dali_pipe.base.errors import InputError
from launch.parsing.recipe_files import find_yaml, is_settings_file
from launch.parsing.settings import SubmitSettings
from trainer.settings.config import TrainConfig
from trainer.store.run_folder import RunFolder

log = logging.getLogger("daliclip")
_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|-1|unlimited|infinite|", re.IGNORECASE)
_RANK_OPTIONS = {"nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"}
_PACKAGES = ("dali_pipe", "trainer", "launch")
_SCRIPT = """\
#!/bin/bash
{directives}

cd {directory} || exit 2
{setup}
# scancel sends TERM. The ranks get it too, and save.
trap 'cancelled=1' TERM

srun --wait=120 --cpus-per-task={cpus} {python} -P -m launch train \\
    {arguments}
status=$?

# 75 means stopped and saved. Requeue, unless somebody stopped it or it is getting nowhere.
if [[ $status == 75 && -z $cancelled ]] && {python} -P -m launch.requeue {run} {idle}; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


def _directive(name: str, value: object) -> str:
    text = "" if value is None else str(value)
    if not re.fullmatch(r"[a-z][a-z-]*", name) or re.search(r"[\x00-\x1f\x7f]", text):
        raise InputError(f"the sbatch option {name!r} with the value {text!r} cannot go into a batch script")
    # sbatch reads these lines itself: no shell, but double quotes and backslashes.
    quoted = text if re.fullmatch(r"[\w@%+=:,./-]*", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}" + ("" if value is None else f"={quoted}")


def _ranks_per_node(settings: SubmitSettings) -> int:
    return settings.tasks_per_node or settings.gpus_per_node or 1


def _check(settings: SubmitSettings, config: TrainConfig) -> None:
    """A mistake should show now, and not after hours in the queue."""
    if not _TIME.fullmatch(settings.time):
        raise InputError(f"--time {settings.time}: expected MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES]")
    from launch.schedulers.job_check import check_job  # imports torch

    options = {option.lstrip("-").partition("=")[0] for option in settings.sbatch}
    try:
        check_job(config, None if options & _RANK_OPTIONS else settings.nodes * _ranks_per_node(settings))
    except InputError as error:
        if not options & {"dependency", "begin", "hold"}:
            raise
        log.warning(f"{error} (The job waits before it starts, so it is submitted all the same.)")


def batch_script(settings: SubmitSettings, arguments: list[str], store: RunFolder, code: Path | None) -> str:
    run = store.path.absolute()
    cpus = settings.cpus_per_task or (8 if settings.gpus_per_node else 1)
    options = {
        "job-name": settings.job_name or run.name,
        "nodes": settings.nodes,
        "ntasks-per-node": _ranks_per_node(settings),
        "gpus-per-node": settings.gpus_per_node,
        "cpus-per-task": cpus,
        "time": settings.time,
        "partition": settings.partition,
        "account": settings.account,
        "signal": f"USR1@{settings.signal_seconds}",
        "output": f"{str(run).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
    }
    directives = [_directive(name, value) for name, value in options.items() if value] + [_directive("requeue", None)]
    for option in settings.sbatch:
        name, equals, value = option.lstrip("-").partition("=")
        directives.append(_directive(name, value if equals else None))
    words = ["\\\n    " * (word.startswith("--") and at > 0) + shlex.quote(word) for at, word in enumerate(arguments)]
    return _SCRIPT.format(
        directives="\n".join(directives),
        directory=shlex.quote(os.getcwd()),
        setup="".join(f"{line}\n" for line in settings.setup)
        + (f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}\n" if code else ""),
        cpus=cpus,
        python=shlex.quote(sys.executable),
        arguments=" ".join(words),
        run=shlex.quote(store.url or str(run)),
        idle=settings.max_idle_requeues,
    )


def submit(settings: SubmitSettings, arguments: list[str], config: TrainConfig) -> None:
    run = RunFolder(config.output)
    folder = run.submitted.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    # The job reads a copy of the YAML file, so that editing it does not change a job in the queue.
    file = find_yaml(arguments[0]) if is_settings_file(arguments[0]) else None
    arguments = [str(folder / file.name), *arguments[1:]] if file else arguments
    script = batch_script(settings, arguments, run, folder / "code" if settings.snapshot else None)
    _check(settings, config)
    if settings.dry_run:
        print(script, end="")
        return
    if not shutil.which("sbatch"):
        raise InputError(
            "sbatch was not found. Run this on the cluster's login node, or see the script with --dry-run."
        )
    folder.mkdir(parents=True)
    if file:
        shutil.copyfile(file, folder / file.name)
    for package in _PACKAGES if settings.snapshot else ():
        shutil.copytree(
            Path(__file__).parents[2] / package,
            folder / "code" / package,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    (folder / "job.sbatch").write_text(script)
    submitted = subprocess.run(["sbatch", str(folder / "job.sbatch")], capture_output=True, text=True)
    if submitted.returncode:
        raise InputError(f"sbatch refused {folder / 'job.sbatch'}: {submitted.stderr.strip()}")
    print(f"{submitted.stdout.strip()}; its script is {folder / 'job.sbatch'}")
