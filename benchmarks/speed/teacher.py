"""What a step costs under a teacher."""

import json
from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Result, against_best_peer
from benchmarks.harness.photos import write_shards
from benchmarks.speed.end_to_end import OUR_LINE, our_command, rates_and_waits
from benchmarks.time_to_accuracy import BATCH, MODEL
from trainer import TrainConfig, train


def measure_teacher(bench: Bench) -> Iterator[Result]:
    """On the tiny ViT, where the added loss weighs most. The teacher is four times as wide."""
    shards, models = write_shards(bench.scratch / "taught", 1000, 224), {}
    for name, width in (("student", 128), ("teacher", 512)):
        (folder := bench.scratch / name).mkdir()
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": MODEL | {"embed_dim": width}}))
        models[name] = f"local-dir:{folder}"
    teacher = str(bench.scratch / "teacher-run")
    train(TrainConfig(model=models["teacher"], train_data=("synthetic",), output=teacher, steps=1, compile=False))
    options = ["--model", models["student"], "--batch-size", BATCH, "--log-every", 20]
    jobs = {
        name: (our_command(bench, shards, *options, *more), OUR_LINE, 20 * BATCH)
        for name, more in (("ours", ["--teacher", teacher]), ("no teacher", []))
    }
    yield against_best_peer("tiny ViT with a teacher, against without", rates_and_waits(bench, jobs)[0])
