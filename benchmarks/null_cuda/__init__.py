"""A CUDA runtime that only counts. On it, torch's CUDA build believes that it has H100s.

Dispatch, the allocator, autograd, Inductor, ptxas and CUDA graph capture all run. Kernels do not, so every value is
junk. It shows wrong devices, waits, launches, compiles, captures, peak memory and the host's own time. It
cannot show values, kernel time, the cost of a launch, stream races, NCCL, cuDNN or DALI's GPU operators.

Start a process with `environment()`, and call `inside.take_over()` there first.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_PACKAGES = Path(sysconfig.get_path("purelib"))
_HEADERS = _PACKAGES / "nvidia/cu13/include"


def missing_requirement() -> str | None:
    if not all(map(shutil.which, ("gcc", "nm"))):
        return "gcc and binutils"
    return None if (_HEADERS / "cuda_runtime_api.h").exists() else "torch's build for CUDA 13"


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def _link(source: str, wanted: set[str], library: Path) -> None:
    """Whatever is wanted, and not in the source, does nothing and succeeds."""
    written, rest = library.with_name("own.o"), library.with_name("rest.c")
    includes = [f"-I{_HEADERS}", f"-I{_PACKAGES / 'triton/backends/nvidia/include'}"]
    _output("gcc", "-O1", "-fPIC", "-w", *includes, "-c", _HERE / source, "-o", written)
    lacking = wanted - set(_output("nm", "--defined-only", written).split())
    rest.write_text("".join(f"int {name}() {{ return 0; }}\n" for name in sorted(lacking)))
    _output("gcc", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, written, rest, "-ldl")


def _build(folder: Path) -> None:
    libraries = [_PACKAGES / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    called = re.findall(r"\b(?:cuda|cublas|cufft)[A-Z]\w*", _output("nm", "-Du", *libraries))
    _link("runtime.c", {name for name in called if not re.search("GetError|GetStatus", name)}, folder / "libnull.so")
    _link("driver.c", set(re.findall(r"\bcu[A-Z]\w*", (_HEADERS / "cuda.h").read_text())), folder / "libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def environment(devices: int = 1) -> dict[str, str]:
    """Builds the runtime on first use."""
    home = Path(tempfile.gettempdir()) / f"daliclip-null-cuda-{os.getuid()}"
    sources = b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.[ch]")))
    folder = home / hashlib.sha256(sources + bytes(_PACKAGES)).hexdigest()[:16]
    if not folder.exists():
        home.mkdir(0o700, exist_ok=True)
        _build(unfinished := Path(tempfile.mkdtemp(dir=home)))
        unfinished.rename(folder)
    return os.environ | {
        "LD_PRELOAD": str(folder / "libnull.so"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "NULL_CUDA_DEVICES": str(devices),
        # Kernels tuned on made-up timings must stay out of the real caches.
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
        "TRITON_CACHE_DIR": str(home / "triton"),
    }
