"""What curate finds in spoiled data: python -m benchmarks.noisy_flickr FLICKR8K

FLICKR8K holds train.jsonl and dev.jsonl. The model that scores the pairs is trained on the spoiled set itself.
"""

import argparse
import csv
import json
import random
import statistics
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.time_to_accuracy import METRIC, TEACHER, Study
from trainer.store.lines import json_line, read_lines
from trainer.store.run_folder import RunFolder

SWAPPED, COPIED, STEPS = 0.3, 0.1, 500


def spoil(study: Study) -> list[dict[str, Any]]:
    chance, rows = random.Random(0), list(read_lines(study.data / "train.jsonl"))
    rows = [
        {"id": row["image"], "image": str(study.data / row["image"]), "captions": row["captions"], "swapped": False}
        for row in rows
    ]
    chosen = chance.sample(rows, round(SWAPPED * len(rows)))
    for row, captions in zip(chosen, [row["captions"] for row in (*chosen[1:], chosen[0])], strict=True):
        row.update(captions=captions, swapped=True)
    for number, row in enumerate(chance.sample(rows, round(COPIED * len(rows)))):
        picture, path = Image.open(row["image"]), study.folder / f"copy-{number}.jpg"
        scale, quality = chance.uniform(0.3, 0.8), chance.randint(40, 85)
        if not path.exists():
            picture.resize((round(scale * picture.width), round(scale * picture.height))).save(path, quality=quality)
        rows.append(row | {"id": path.name, "image": str(path), "original": row["id"]})
    chance.shuffle(rows)
    if not (table := study.folder / "spoiled.jsonl").exists():
        table.write_text("".join(json_line({name: row[name] for name in ("id", "image", "captions")}) for row in rows))
    return rows


def recall_after_training(study: Study, name: str, seed: int, *options: object) -> float:
    run = study.folder / f"{name}-seed{seed}"
    data = "--train-data", study.folder / "spoiled.jsonl", "--id-column", "id", "--val-data", study.data / "dev.jsonl"
    settings = f"--model {TEACHER} --freeze media text --no-augment --steps {STEPS} --batch-size 64 --seed {seed}"
    study.daliclip("train", *settings.split(), *data, "--output", run, *options)
    return list(read_lines(RunFolder(run).validation))[-1][METRIC]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.noisy_flickr", description=__doc__)
    parser.add_argument("flickr8k", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/noisy-flickr"))
    given = parser.parse_args()
    study = Study(given.flickr8k.absolute(), given.output.absolute())
    study.folder.mkdir(parents=True, exist_ok=True)
    rows, keep = spoil(study), study.folder / "keep.csv"
    recalls = {"everything": [recall_after_training(study, "everything", seed) for seed in range(3)]}
    scoring = "--model", study.folder / "everything-seed0", "--keep-share", 1 - SWAPPED
    study.daliclip(
        "curate", study.folder / "spoiled.jsonl", "--id-column", "id", *scoring, "--deduplicate", "--output", keep
    )
    reasons = {row["key"]: row["reason"] for row in csv.DictReader(keep.read_text().splitlines())}
    originals, copies = ([row for row in rows if ("original" in row) == kind] for kind in (False, True))
    shares = {
        "swapped pairs dropped": [bool(reasons[row["id"]]) for row in originals if row["swapped"]],
        "right pairs dropped": [bool(reasons[row["id"]]) for row in originals if not row["swapped"]],
        "copies dropped as duplicates": [reasons[row["id"]] == "duplicate" for row in copies],
        "distinct images merged": [reasons[row["id"]] == "duplicate" for row in originals],
    }
    for name, hits in shares.items():
        print(f"{name}: {sum(hits):,} of {len(hits):,} ({statistics.fmean(hits):.2%})", flush=True)
    recalls["kept"] = [recall_after_training(study, "kept", seed, "--keys", keep) for seed in range(3)]
    for name, scores in recalls.items():
        print(f"R@10 on {name}: {statistics.fmean(scores):.3f} ± {statistics.stdev(scores):.3f}", json.dumps(scores))


if __name__ == "__main__":
    main()
