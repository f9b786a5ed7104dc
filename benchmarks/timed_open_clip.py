"""open_clip's own training command with a stopwatch: python -m benchmarks.timed_open_clip FOLDER <its arguments>

After each epoch FOLDER gets the weights, and a line with the steps and the seconds of training so far.
"""

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import timm.optim.muon
import torch
from open_clip.task import unwrap_model
from open_clip_train import main
from safetensors.torch import save_file

POINTS = "points.jsonl"


def train(folder: Path, arguments: list[str]) -> None:
    untimed, points = main.train_one_epoch, [{"step": 0, "seconds": 0.0}]

    def timed(state: Any, data: Any, *rest: Any, **options: Any) -> None:
        began = time.perf_counter()
        untimed(state, data, *rest, **options)
        seconds, step = time.perf_counter() - began, points[-1]["step"] + data["train"].dataloader.num_batches
        points.append({"step": step, "seconds": points[-1]["seconds"] + seconds})
        save_file(unwrap_model(state.task.trainable_module).state_dict(), folder / f"{step}.safetensors")

    main.train_one_epoch = timed
    if not torch.cuda.is_available():  # as ours does: on most CPUs a product in bf16 takes many times as long
        in_bf16 = timm.optim.muon.zeropower_via_newtonschulz
        timm.optim.muon.zeropower_via_newtonschulz = functools.partial(in_bf16, dtype=torch.float32)
    folder.mkdir(parents=True, exist_ok=True)
    main.main(arguments)
    (folder / POINTS).write_text("".join(json.dumps(point) + "\n" for point in points[1:]))


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2:])
