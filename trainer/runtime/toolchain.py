"""Whether this machine has the compiler that torch.compile will call."""

import os
import shutil
import subprocess
import sysconfig

import torch

from dali_pipe.base.errors import InputError


def check_toolchain(device: torch.device) -> str:
    """The compiler's name. Triton builds its launchers as C, and Inductor builds a CPU's kernels as C++."""
    if device.type == "cuda":
        language, variable, usual = "C", "CC", "clang" if shutil.which("clang") and not shutil.which("gcc") else "gcc"
    else:
        language, variable, usual = "C++", "CXX", "g++"
    compiler = os.environ.get(variable, usual)
    headers = sysconfig.get_path("include", "posix_prefix")  # Debian's own scheme names a folder that has none
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-x", language.lower(), "-"]
    try:
        trial = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
    except OSError as error:
        problem = f"{compiler} cannot be run ({error.strerror})"
    else:
        if not trial.returncode:
            return compiler
        errors = [line for line in trial.stderr.splitlines() if "error" in line]
        problem = f"{compiler} fails ({errors[0] if errors else f'status {trial.returncode}'})"
    raise InputError(
        f"compiling needs a {language} compiler and Python's headers, but {problem}. Install them (on Debian, g++ and "
        f"python3-dev), name a compiler in {variable}, or use --no-compile."
    )
