"""One training step of each side, on a batch that is already on the device."""

import contextlib
import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import open_clip
import torch

from benchmarks.speed.device.case import Case
from benchmarks.speed.device.counting import updating
from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig

Step = Callable[[], None]


def shallow_models(config: dict[str, Any]) -> list[tuple[dict[str, Any], int]]:
    """Two that compile sooner, with the weights that extrapolate their counts to the real depth."""
    name, captions = config["vision_cfg"].get("timm_model_name"), config["text_cfg"]["layers"]
    if name:
        import timm

        with torch.device("meta"):
            images = len(getattr(timm.create_model(name), "blocks", ()))
    else:
        images = config["vision_cfg"]["layers"]
    if not images:
        return [(config, 1)]
    units = math.gcd(images, captions)

    def cut_to(depth: int) -> dict[str, Any]:
        cut = copy.deepcopy(config)
        vision, layers = cut["vision_cfg"], depth * images // units
        vision |= (
            {"timm_model_kwargs": vision.get("timm_model_kwargs", {}) | {"depth": layers}}
            if name
            else {"layers": layers}
        )
        cut["text_cfg"]["layers"] = depth * captions // units
        return cut

    return [(cut_to(2), 3 - units), (cut_to(3), units - 2)]


def our_step(case: Case, model: str, folder: Path, ranks: Ranks, compiled: bool = True) -> Step:
    job: dict[str, Any] = {"model": model, "train_data": ("synthetic",), "output": str(folder / "run"), "steps": 100}
    run = assemble(TrainConfig(**job, batch_size=case.batch, float8=case.side == "float8", compile=compiled), ranks)
    with contextlib.closing(run.task.batches(run.data, 0)) as source:
        batch = next(source)
    stepper: Any = run.stepper
    stepper._update = updating()(stepper._update)
    stepper.state.parallel.gradient_norm = updating()(stepper.state.parallel.gradient_norm)
    return lambda: stepper.step([batch], 1)


def peer_step(case: Case, model: str) -> Step:
    """As with --precision amp_bf16 --torchcompile --opt-kwargs fused=True. It does not clip, which ours does."""
    from open_clip.task import CLIPTask, SigLIPTask

    torch.backends.cuda.matmul.allow_tf32 = True
    net = open_clip.create_model(model, load_weights=False, device="cuda", output_dict=True)
    if case.recomputes:
        net.set_grad_checkpointing(True)
    task = (CLIPTask if net.logit_bias is None else SigLIPTask)(net, verbose=False).train().compile(target="task")
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5, fused=True)
    images = torch.randn(case.batch, 3, *net.visual.image_size, device="cuda")
    tokens = torch.randint(1000, (case.batch, net.context_length), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            losses, _ = task({"image": images, "text": tokens})
        losses["loss"].backward()
        with updating():
            optimizer.step()
        optimizer.zero_grad()

    return step
