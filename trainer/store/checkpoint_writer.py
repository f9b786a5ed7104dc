"""Saving in the background, from a snapshot in host memory."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dali_pipe.base.errors import CannotContinue
from trainer.store.checkpoint import StoredModel, write_checkpoint
from trainer.store.run_folder import RunFolder


class CheckpointWriter:
    def __init__(self, run: RunFolder, model: StoredModel) -> None:
        self._run, self._model = run, model
        self._snapshot: dict[str, dict[str, Tensor]] = {}  # reused, because fresh memory is slower to fill than to copy
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future | None = None

    def save(
        self, state: dict[str, Any], tensors: Iterable[tuple[str, str, Tensor]], then: Callable[[Path], None]
    ) -> None:
        """Returns once the tensors are copied. Call `wait` first. `then` runs when the checkpoint is safely on disk."""
        on_gpu = False
        for file, name, tensor in tensors:
            copies = self._snapshot.setdefault(file, {})
            if name not in copies:
                copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            copies[name].copy_(tensor, non_blocking=True)
            on_gpu |= tensor.is_cuda
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        self._writing = self._thread.submit(self._write, state, then)

    def _write(self, state: dict[str, Any], then: Callable[[Path], None]) -> None:
        for tensors in self._snapshot.values():
            for name, tensor in tensors.items():
                # NumPy, because torch would start a second team of threads beside the training one.
                if tensor.dtype == torch.float32 and not np.isfinite(tensor.numpy()).all():
                    raise CannotContinue(
                        f"step {state['step']} was not saved, because {name} is not finite. Earlier checkpoints are "
                        "intact: carry on from one with --resume-from and a lower --lr."
                    )
        then(write_checkpoint(self._run, state, self._model, self._snapshot))

    @property
    def is_busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """Raises `CannotContinue` if the last save failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
