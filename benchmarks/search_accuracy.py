"""nDCG@10 after fine-tuning for search, and the time of a whole job, beside Sentence Transformers.

    python -m benchmarks.search_accuracy accuracy|time FLICKR8K FOLDER

The grades come from a rule, and not from people. A query is two words that share a caption for at least five images,
and an image's grade is the number of its five captions that have both. A hash deals the queries out to training, on
images of `train`, and to tuning and reporting, on `dev`.
"""

import argparse
import functools
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trainer
from benchmarks.harness.bench import seconds
from trainer.engine.validation import score
from trainer.jobs.mining import mine
from trainer.models.trial_input import keep_dimensions
from trainer.settings.passes import MineSettings

IMAGE, TEXT, SIZE, WIDTH = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2", 128, 256
IMAGES, STEPS, BATCH, NEGATIVES, RATES, SEEDS = 2000, 300, 256, 2, (1e-3, 3e-3, 1e-2), (0, 1, 2)
TIMED_IMAGES, TIMED_STEPS, TIMED_BATCH = 500, 100, 64
_JOB = {"model": f"timm:{IMAGE}+transformers:{TEXT}", "image_size": SIZE, "embed_dim": WIDTH}
_COMMON_WORDS = set(
    "the and with are his her its their two three some that while into onto from for near next over down through has "
    "off out one other another there front each".split()
)


def write_log(source: Path, images: int, side: str, path: Path) -> Path:
    grades: dict[str, Counter] = defaultdict(Counter)
    for row in map(json.loads, source.read_text().splitlines()[:images]):
        for caption in row["captions"]:
            for pair in itertools.combinations(sorted({*re.findall("[a-z]{3,}", caption.lower())} - _COMMON_WORDS), 2):
                grades[" ".join(pair)][str(source.parent.absolute() / row["image"])] += 1
    sides = ["train"] * 4 + ["tune", "report"]
    chosen = {
        query: of for query, of in grades.items() if len(of) >= 5 and sides[zlib.crc32(query.encode()) % 6] == side
    }
    rows = (
        {"query": query, "image": image, "grade": grade} for query, of in chosen.items() for image, grade in of.items()
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _peer_score(model: Any, log: Path) -> float:
    import pytrec_eval

    grades: dict[str, dict[str, int]] = defaultdict(dict)
    for row in map(json.loads, log.read_text().splitlines()):
        grades[row["query"]][row["image"]] = row["grade"]
    images = sorted({image for of in grades.values() for image in of})
    scores = model.similarity(model.encode(list(grades)), model.encode(images)).tolist()
    run = {query: dict(zip(images, row, strict=True)) for query, row in zip(grades, scores, strict=True)}
    found = pytrec_eval.RelevanceEvaluator(grades, {"ndcg_cut.10"}).evaluate(run)
    return statistics.fmean(of["ndcg_cut_10"] for of in found.values())


def _report(name: str, trial: Callable[[float, int], dict[str, float]]) -> float:
    """Returns the best rate, which the first seed and the queries for tuning choose."""
    trial = functools.cache(trial)
    tuned = {rate: round(trial(rate, SEEDS[0])["tune"], 4) for rate in RATES}
    best = max(tuned, key=tuned.__getitem__)
    for key in sorted(trial(best, SEEDS[0]).keys() - {"tune"}):
        values = [trial(best, seed)[key] for seed in SEEDS]
        print(
            f"| {name}, {key} | {statistics.fmean(values):.3f} ± {statistics.stdev(values):.3f} | {best:g} | {tuned}",
            flush=True,
        )
    return best


def measure_accuracy(flickr: Path, folder: Path) -> None:
    from benchmarks.frozen_sentence_transformer import Remembered, Trunks, fine_tune

    log = write_log(flickr / "train.jsonl", IMAGES, "train", folder / "log.jsonl")
    held = {side: write_log(flickr / "dev.jsonl", 1000, side, folder / f"{side}.jsonl") for side in ("tune", "report")}
    (pairs := folder / "pairs.jsonl").write_text(log.read_text().replace('"query"', '"caption"'))

    def ours(name: str, data: Path, rate: float, seed: int, **settings: Any) -> dict[str, float]:
        scores = _Scores(quarter=WIDTH // 4)
        job = {"train_data": data, "val_data": [f"{side}={path}" for side, path in held.items()], "val_every": STEPS}
        job |= {
            "output": folder / f"{name}-{rate}-{seed}",
            "steps": STEPS,
            "batch_size": BATCH,
            "lr": rate,
            "seed": seed,
        }
        job |= {"freeze": ("media", "text"), "augment": False, "log_every": STEPS, "tensorboard": False}
        trainer.train(trainer.TrainConfig(**_JOB, **job, **settings), [scores])  # type: ignore[arg-type]
        return scores.found

    _report("plain pairs", functools.partial(ours, "plain", pairs))
    rate = _report("grades", functools.partial(ours, "grades", log))
    mined = folder / "mined.jsonl"
    mine(MineSettings(model=str(folder / f"grades-{rate}-0"), data=(str(log),), negatives=NEGATIVES, output=str(mined)))
    _report("grades and negatives", functools.partial(ours, "mined", mined))
    _report("the same with --matryoshka", functools.partial(ours, "small", mined, matryoshka=(WIDTH // 4, WIDTH // 2)))
    trunks = Remembered(Trunks(IMAGE, TEXT, SIZE))

    def peer(negatives: int, rate: float, seed: int) -> dict[str, float]:
        model = fine_tune(trunks, mined, negatives, WIDTH, rate, seed, STEPS, BATCH)
        return {side: _peer_score(model, path) for side, path in held.items()}

    _report("Sentence Transformers, pairs", functools.partial(peer, 0))
    _report("Sentence Transformers, negatives", functools.partial(peer, NEGATIVES))


class _Scores(trainer.Callback):
    """The last step's, and what a quarter of the width would score."""

    def __init__(self, quarter: int) -> None:
        self.found, self._quarter = dict[str, float](), quarter

    def on_validation(self, run: Any, name: str, report: trainer.Report) -> None:
        self.found[name] = report.metrics["ndcg_10"]

    def on_end(self, run: Any) -> None:
        keep_dimensions(run.task.encoder, self._quarter)
        report = score(run, run.validation_sets[-1])
        self.found["report at a quarter of the width"] = report.metrics["ndcg_10"] if report else float("nan")


def measure_time(flickr: Path, folder: Path) -> None:
    """Each side is a new process with an empty cache, and ends with scores for the same queries."""
    log = write_log(flickr / "train.jsonl", TIMED_IMAGES, "train", folder / "short.jsonl")
    held = write_log(flickr / "dev.jsonl", TIMED_IMAGES // 2, "report", folder / "short-report.jsonl")
    rows = list(map(json.loads, log.read_text().splitlines()))
    # Any negatives cost the same, so neither side's time has mining in it.
    rows = [
        {"image": row["image"], "caption": row["query"], "relevance": row["grade"], "negative_captions": []}
        | {"negative_images": [rows[(at * 7919) % len(rows)]["image"]]}
        for at, row in enumerate(rows)
    ]
    (table := folder / "short-mined.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with tempfile.TemporaryDirectory() as scratch:
        flags = f"--image-size {SIZE} --embed-dim {WIDTH} --freeze media text --no-augment --steps {TIMED_STEPS}"
        flags += f" --batch-size {TIMED_BATCH} --val-every {TIMED_STEPS} --output {scratch}/run --index-dir {scratch}"
        ours = [
            "launch",
            "train",
            "--model",
            str(_JOB["model"]),
            "--train-data",
            table,
            "--val-data",
            held,
            *flags.split(),
        ]
        peer = [__spec__.name, "peer", table, held]
        taken = [
            seconds(functools.partial(subprocess.run, [sys.executable, "-m", *side], check=True))
            for side in (ours, peer)
        ]
    print(f"| whole job, {len(rows):,} rows | {taken[0]:.0f} s | {taken[1]:.0f} s | {taken[1] / taken[0]:.1f}x |")


def run_peer(table: Path, held: Path) -> None:
    from benchmarks.frozen_sentence_transformer import Trunks, fine_tune

    print(
        _peer_score(fine_tune(Trunks(IMAGE, TEXT, SIZE), table, 1, WIDTH, RATES[0], 0, TIMED_STEPS, TIMED_BATCH), held)
    )


if __name__ == "__main__":
    parts = {"accuracy": measure_accuracy, "time": measure_time, "peer": run_peer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("paths", type=Path, nargs=2)
    given = parser.parse_args()
    parts[given.part](*(path.absolute() for path in given.paths))
