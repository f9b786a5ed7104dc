"""Held-out recall against training time: python -m benchmarks.time_to_accuracy FLICKR8K [ARM ...]

FLICKR8K holds train.jsonl and dev.jsonl. Finished runs are kept and not repeated. docs/performance.md has the method.
"""

import argparse
import functools
import io
import json
import shutil
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.models import TINY_VIT
from trainer.store.lines import json_line, read_lines
from trainer.store.run_folder import RunFolder

TEACHER = "timm:resnet18.a1_in1k+transformers:sentence-transformers/all-MiniLM-L6-v2"
BATCH, STEPS_PER_EPOCH, CAPTIONS, SHARD = 64, 93, 5, 250
METRIC = "text_to_image_r10"
Points = list[dict[str, float]]  # step, seconds and recall


@dataclass(frozen=True)
class Study:
    data: Path
    folder: Path

    @functools.cached_property
    def model(self) -> str:
        (self.folder / "model").mkdir(parents=True, exist_ok=True)
        (self.folder / "model/open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_VIT}))
        return f"local-dir:{self.folder / 'model'}"

    @functools.cached_property
    def shards(self) -> str:
        """For both sides. Each draws one of the five captions."""
        rows, folder = list(read_lines(self.data / "train.jsonl")), self.folder / "shards"
        folder.mkdir(parents=True, exist_ok=True)
        for shard in range(count := len(rows) // SHARD):
            if not (path := folder / f"{shard:03d}.tar").exists():
                with tarfile.open(path, "w") as archive:
                    for row in rows[shard * SHARD : (shard + 1) * SHARD]:
                        fields = json.dumps({f"caption{at}": text for at, text in enumerate(row["captions"])})
                        for kind, content in (
                            ("jpg", (self.data / row["image"]).read_bytes()),
                            ("json", fields.encode()),
                        ):
                            member = tarfile.TarInfo(f"{Path(row['image']).stem}.{kind}")
                            member.size = len(content)
                            archive.addfile(member, io.BytesIO(content))
        return f"{folder}/{{000..{count - 1:03d}}}.tar"

    def daliclip(self, *arguments: object) -> str:
        command = [sys.executable, "-m", "launch", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def points(self, arm: str, seed: int) -> Points:
        run = self.folder / "runs" / f"{arm}-seed{seed}"
        if not (done := run.with_name(f"{run.name}.jsonl")).exists():
            shutil.rmtree(run, ignore_errors=True)
            done.write_text("".join(map(json_line, ARMS[arm](self, run, seed))))
        return list(read_lines(done))

    def trained(self, arm: str) -> Path:
        self.points(arm, 0)
        return self.folder / "runs" / f"{arm}-seed0"


def open_clip(epochs: int, lr: float, options: str, study: Study, run: Path, seed: int) -> Points:
    from benchmarks.timed_open_clip import POINTS

    steps, keys = epochs * STEPS_PER_EPOCH, ";".join(f"caption{at}" for at in range(CAPTIONS))
    arguments = (
        f"--dataset-type webdataset --train-num-samples {STEPS_PER_EPOCH * BATCH} --batch-size {BATCH} --workers 1 "
        f"--epochs {epochs} --warmup {steps // 10} --lr {lr} --seed {seed} --save-frequency 0 --device cpu "
        f"--precision fp32 --json-text-key {keys} --json-text-key-probs {'0.2 ' * CAPTIONS} {options}"
    ).split()
    if "--distill-model" in arguments:  # its teacher must share the student's tokenizer and image size
        if not (teacher := study.folder / "exported-teacher").exists():
            study.daliclip("export", study.trained("all-levers"), "--format", "open_clip", "--output", teacher)
        weights = teacher / "open_clip_model.safetensors"
        arguments += [f"local-dir:{teacher}", "--distill-pretrained", str(weights)]
    places = ["--model", study.model, "--train-data", study.shards, "--logs", str(run)]
    subprocess.run([sys.executable, "-m", "benchmarks.timed_open_clip", str(run), *arguments, *places], check=True)
    scoring = ["eval", "--model", study.model, "--data", study.data / "dev.jsonl", "--json", "--pretrained"]
    points = list(read_lines(run / POINTS))[::-2][::-1]
    return [
        point | {"recall": json.loads(study.daliclip(*scoring, run / f"{point['step']}.safetensors"))[METRIC]}
        for point in points
    ]


def ours(steps: int, options: str, study: Study, run: Path, seed: int) -> Points:
    arguments = f"--steps {steps} --batch-size {BATCH} --seed {seed} --val-every {-(-steps // 2)} {options}".split()
    arguments += [str(study.trained("frozen-towers"))] if arguments[-1] == "--teacher" else []
    places = ["--train-data", study.shards, "--val-data", study.data / "dev.jsonl", "--output", run]
    model = [] if "--model" in arguments else ["--model", study.model]
    study.daliclip("train", *model, *arguments, *places, "--log-every", 1, "--no-tensorboard", "--device", "cpu")
    seconds = {line["step"]: line["seconds_trained"] for line in read_lines(RunFolder(run).metrics)}
    scores = [line for line in read_lines(RunFolder(run).validation) if line["step"]]
    return [{"step": line["step"], "seconds": seconds[line["step"]], "recall": line[METRIC]} for line in scores]


_ADAMW = "--beta1 0.9 --beta2 0.98 --eps 1e-6 --opt-kwargs fused=True"
_MUON = "--opt timm/muon --opt-fallback-list *embedding* *proj text_projection *conv1*"
_OUR_MUON = "--optimizer muon --lr 1e-3 --early-image-size 32"
_THREE_CAPTIONS = (
    "--optimizer muon --lr 2e-3 --early-image-size 32:0.9 --captions-per-image 3 --schedule constant --warmup 0.05 "
    "--cooldown 0.5"
)
ARMS: dict[str, Callable[[Study, Path, int], Points]] = {
    **{f"open_clip-adamw-{lr:g}": functools.partial(open_clip, 7, lr, _ADAMW) for lr in (2.5e-4, 5e-4, 1e-3)},
    "open_clip-muon": functools.partial(open_clip, 2, 1e-3, _MUON),
    **{f"open_clip-muon-{lr:g}": functools.partial(open_clip, 3, lr, _MUON) for lr in (1e-3, 3e-3)},
    "open_clip-muon-long": functools.partial(open_clip, 7, 1e-3, _MUON),
    "open_clip-distilled": functools.partial(open_clip, 2, 5e-4, f"{_ADAMW} --distill-model"),
    "frozen-towers": functools.partial(ours, 940, f"--model {TEACHER} --freeze media text --no-augment"),
    "muon": functools.partial(ours, 500, _OUR_MUON),
    "three-captions": functools.partial(ours, 220, _THREE_CAPTIONS),
    **{name: functools.partial(ours, 250, f"{_OUR_MUON} --{name}") for name in ("no-float8", "float8")},
    "distilled": functools.partial(ours, 250, "--optimizer muon --lr 3e-3 --early-image-size 32 --teacher"),
    "all-levers": functools.partial(ours, 650, "--optimizer muon --lr 3e-3 --early-image-size 48 --teacher"),
}


def summary(runs: list[Points]) -> dict[str, Any]:
    recalls = [points[-1]["recall"] for points in runs]
    return {
        "seeds": len(runs),
        "steps": runs[0][-1]["step"],
        "seconds": round(statistics.fmean(points[-1]["seconds"] for points in runs), 1),
        "recall": round(statistics.fmean(recalls), 4),
        "deviation": round(statistics.stdev(recalls), 4) if len(runs) > 1 else None,
    }


def plot(results: dict[str, list[Points]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    for arm, runs in results.items():
        stages = list(zip(*runs, strict=True))
        seconds = [statistics.fmean(point["seconds"] for point in stage) for stage in stages]
        recalls = [[point["recall"] for point in stage] for stage in stages]
        spread = [statistics.stdev(stage) if len(stage) > 1 else 0 for stage in recalls]
        style = "--o" if arm.startswith("open_clip") else "-o"
        axes.errorbar(seconds, list(map(statistics.fmean, recalls)), spread, fmt=style, capsize=2, label=arm)
    axes.set(xlabel="seconds of training", ylabel="text-to-image R@10 on dev", title="A tiny ViT on Flickr8k")
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.time_to_accuracy", description=__doc__)
    parser.add_argument("flickr8k", type=Path)
    parser.add_argument("arms", nargs="*", help=f"any of {', '.join(ARMS)} (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/time-to-accuracy"))
    given = parser.parse_args()
    if unknown := set(given.arms) - set(ARMS):
        parser.error(f"no such arm: {min(unknown)}")
    study = Study(given.flickr8k.absolute(), given.output.absolute())
    results: dict[str, list[Points]] = {arm: [] for arm in given.arms or ARMS}
    for seed in range(given.seeds):  # the arms take turns, so that all meet the same noise
        for arm, runs in results.items():
            runs.append(study.points(arm, seed))
    for arm, runs in results.items():
        print(arm, json.dumps(summary(runs)))
    plot({arm: runs for arm, runs in results.items() if arm != "frozen-towers"}, study.folder / "curves.png")


if __name__ == "__main__":
    main()
