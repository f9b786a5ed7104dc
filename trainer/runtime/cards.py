"""The memory of GPUs by name, for planning without one."""

import re

from dali_pipe.base.errors import InputError

# In GiB, as CUDA reports it.
_MEMORY = {"B200": 178.3, "H200": 139.8, "H100": 79.2, "A100": 79.2, "A100-40": 39.4, "L40S": 44.4, "V100": 31.7}


def memory_of(card: str) -> float:
    """Bytes, from a name or a number of GiB."""
    if not (size := float(card) if re.fullmatch(r"\d{1,4}(\.\d+)?", card) else _MEMORY.get(card.upper())):
        raise InputError(f"--gpu {card}: expected {', '.join(_MEMORY)}, or its memory in GiB")
    return size * 2**30
