"""One side of the `host` measure, on the counting CUDA runtime: python -m benchmarks.speed.host_side SIDE SETTINGS_JSON

For each number on standard input it takes so many bf16 steps, and prints what they cost the host as a line of JSON.
"""

import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from typing import Any

import torch

import trainer
from benchmarks.null_cuda import inside
from trainer.jobs.assembly import assemble
from trainer.optim.optimizers import Update
from trainer.runtime.ranks import join_ranks

MODEL, BATCH = "ViT-B-32", 512


class Meter(trainer.Callback):
    def __init__(self) -> None:
        self._begin_round()

    def _begin_round(self) -> None:
        self._steps = int(sys.stdin.readline() or os._exit(0))  # every value is junk, so there is nothing to save
        self._before, self._times = inside.counts(), [time.process_time()]

    def on_step(self, run: Any = None) -> None:
        self._times.append(time.process_time())
        if len(self._times) > self._steps:
            counted: dict[str, float] = {name: count - self._before[name] for name, count in inside.counts().items()}
            counted["ms"] = 1000 * statistics.median(b - a for a, b in itertools.pairwise(self._times))
            print(json.dumps(counted | {"gb": torch.cuda.max_memory_allocated() / 2**30}), flush=True)
            self._begin_round()


def ours(settings: dict[str, Any]) -> None:
    """The whole loop with its callbacks, on synthetic batches."""
    never = 10**9
    settings |= {"steps": never, "log_every": never, "hang_timeout": never, "checkpoint_minutes": never}
    with tempfile.TemporaryDirectory() as run:
        config = trainer.TrainConfig(model=MODEL, train_data=("synthetic",), output=run, batch_size=BATCH, **settings)
        sys.exit(trainer.train(config, [Meter()]).message)


def open_clip(settings: dict[str, Any]) -> None:
    """Model and loss as one compiled graph, and fused AdamW, on one batch. No clipping, schedule or logging."""
    import open_clip

    meter, net, loss = Meter(), open_clip.create_model(MODEL, device="cuda"), open_clip.ClipLoss()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    images = torch.empty(BATCH, 3, *net.visual.image_size, device="cuda")
    tokens = torch.zeros(BATCH, net.context_length, dtype=torch.long, device="cuda")

    def embed_patches(images: torch.Tensor) -> torch.Tensor:  # without cuDNN, a convolution launches for each sample
        weight = net.visual.conv1.weight
        cut = images.unflatten(2, (-1, weight.shape[2])).unflatten(4, (-1, weight.shape[3]))
        return (cut.permute(0, 2, 4, 1, 3, 5).flatten(3) @ weight.flatten(1).T).permute(0, 3, 1, 2)

    net.visual.conv1.forward = embed_patches
    mode = "reduce-overhead" if settings.get("cuda_graphs") else None
    forward = torch.compile(lambda images, tokens: loss(*net(images, tokens)), mode=mode)
    for step in itertools.count():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            value = forward(images, tokens)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            gc.freeze()
        meter.on_step()


def adamw8bit(settings: dict[str, Any]) -> None:
    """The optimizer's step alone."""
    config = trainer.TrainConfig(model=MODEL, train_data=("synthetic",), output="", steps=1, optimizer="adamw8bit")
    optimizer, meter = assemble(config, join_ranks()).state.optimizer, Meter()
    for tensor in optimizer.parameters.values():
        tensor.grad = torch.empty_like(tensor)
    update = Update(1.0, None, *torch.zeros(2, device="cuda"))
    with torch.no_grad():
        while True:
            optimizer.step(update)
            meter.on_step()


if __name__ == "__main__":
    inside.take_over()
    {"ours": ours, "open_clip": open_clip, "adamw8bit": adamw8bit}[sys.argv[1]](json.loads(sys.argv[2]))
