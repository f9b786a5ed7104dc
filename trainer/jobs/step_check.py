"""Whether the compiled step gives the plain step's gradients on this device, which only that device can show."""

import contextlib
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig

_TOWER = {"width": 128, "layers": 2}
_MODEL = {
    "embed_dim": 64,
    "vision_cfg": _TOWER | {"image_size": 64, "patch_size": 16},
    "text_cfg": _TOWER | {"heads": 2},
}
TOLERANCE = 0.1  # bf16 alone moves a gradient by a few hundredths
_PASSES = 4  # CUDA graphs warm up, record and replay


def _gradients(folder: str, ranks: Ranks, **settings: Any) -> list[dict[str, Tensor]]:
    """Of the same weights on several batches."""
    job = {"model": f"local-dir:{folder}", "train_data": ("synthetic",), "output": folder, "steps": 99}
    run = assemble(TrainConfig(**job, batch_size=64, **settings), ranks)  # type: ignore[arg-type]
    stepper, results = run.stepper, []
    with contextlib.closing(stepper.task.batches(run.data, 0)) as batches:
        for step in range(_PASSES):
            stepper.backward([next(batches)], step)
            results.append(
                {name: tensor.grad.clone() for name, tensor in run.state.trained.items() if tensor.grad is not None}
            )
            run.state.optimizer.zero_grad()
    return results


def compiled_gradient_error(device: torch.device) -> tuple[float, str]:
    """The greatest relative error of any weight's gradient, and that weight. The plain step is in float32."""
    ranks, on_gpu = Ranks(device=device), device.type == "cuda"
    precision = "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    logging.disable(logging.INFO)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": _MODEL}))
            plain = _gradients(folder, ranks, compile=False, precision="fp32")
            compiled = _gradients(folder, ranks, compile=True, precision=precision, cuda_graphs=on_gpu)
    finally:
        logging.disable(logging.NOTSET)
    return max(
        (((compiled_gradients[name] - expected).norm() / expected.norm()).nan_to_num(torch.inf).item(), name)
        for compiled_gradients, gradients in zip(compiled, plain, strict=True)
        for name, expected in gradients.items()
        if expected.ndim  # the logit scale's is a small difference of large sums
    )
