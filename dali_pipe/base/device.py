"""From the host to the device."""

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the device's queue, as a copy from unpinned memory would."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch would wake its threads for the copy, and they spin for milliseconds after it
    return pinned.to(device, non_blocking=True)
