"""The versions of what a run depends on. Imports no torch."""

import contextlib
import importlib.metadata
import platform

_PACKAGES = (
    "daliclip torch nvidia-dali-cuda120 nvidia-dali-cuda130 open_clip_torch numpy pillow triton transformers peft"
)


def versions() -> dict[str, str]:
    installed = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed[package] = importlib.metadata.version(package)
    return installed
