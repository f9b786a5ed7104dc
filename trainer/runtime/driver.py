"""Whether a GPU was meant to be used where torch sees none, and why it sees none."""

import glob
import os
import re
import subprocess

import torch

_DEVICE_FILES = "/dev/nvidia[0-9]*"
_REQUESTS = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")  # each lists cards by number or id
_OLDEST_DRIVER = {"12": 525, "13": 580}  # for a major version of CUDA


def driver_version() -> str | None:
    """None unless the driver shows this process a card."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(r"\d+(\.\d+)+", answer)
    return match[0] if match else None


def sign_of_a_gpu() -> str | None:
    """A reason to think that the user expects one. Cards that are hidden on purpose, or are another job's, are none."""
    if re.match(r"\s*($|-|NoDevFiles)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return None
    if any(os.access(path, os.R_OK | os.W_OK) for path in glob.glob(_DEVICE_FILES)) or driver_version():
        return "this machine has an NVIDIA card"
    return next((f"the job has {name}={os.environ[name]}" for name in _REQUESTS if os.environ.get(name)), None)


def why_torch_sees_no_gpu() -> str:
    cuda, driver = torch.version.cuda, driver_version()
    if not cuda:
        return f"torch {torch.__version__} is built without CUDA. Install a build with it."
    needed = _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)
    if not driver:
        return f"nvidia-smi shows no card with a working driver. torch's build for CUDA {cuda} needs {needed} or later."
    if int(driver.partition(".")[0]) < needed:
        return (
            f"The driver is {driver}, and torch's build for CUDA {cuda} needs {needed} or later. Update the driver, "
            "or install a torch for an older CUDA."
        )
    return f"Driver {driver} is new enough, so check CUDA_VISIBLE_DEVICES and the card's state in nvidia-smi."
