"""What a step costs under a teacher."""

from collections.abc import Iterator

from benchmarks.harness.bench import Bench, Result, against_best_peer
from benchmarks.harness.models import TINY_VIT, save_model
from benchmarks.harness.photos import write_shards
from benchmarks.speed.end_to_end import OUR_LINE, our_command, rates_and_waits
from trainer import TrainConfig, train

_BATCH = 64


def measure_teacher(bench: Bench) -> Iterator[Result]:
    """On the tiny ViT, where the added loss weighs most. The teacher is four times as wide."""
    shards, widths = write_shards(bench.scratch / "taught", 1000, 224), {"student": 128, "teacher": 512}
    models = {name: save_model(TINY_VIT | {"embed_dim": width}, bench.scratch / name) for name, width in widths.items()}
    teacher = str(bench.scratch / "teacher-run")
    train(TrainConfig(model=models["teacher"], train_data=("synthetic",), output=teacher, steps=1, compile=False))
    options = ["--model", models["student"], "--batch-size", _BATCH, "--log-every", 20]
    jobs = {
        name: (our_command(bench, shards, *options, *more), OUR_LINE, 20 * _BATCH)
        for name, more in (("ours", ["--teacher", teacher]), ("no teacher", []))
    }
    yield against_best_peer("tiny ViT with a teacher, against without", rates_and_waits(bench, jobs)[0])
