"""Short runs of every task and family, to show that a change moves no bit of any result.

    python -m tests.release.pinned_runs FILE

writes their losses, scores and tensors' checksums to FILE, or compares with it if it exists. Bits depend on the CPU and
the libraries, so make FILE before the change, on the same machine. pinned_losses.json holds the losses of `QUICK`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from launch import cli
from launch.supervision.exits import leave
from tests.families import write_inputs
from tests.processes import torchrun
from tests.samples import metrics, write_jsonl

COMMON = "--steps 4 --batch-size 4 --lr 1e-3 --log-every 1 --no-tensorboard --device cpu --train-data {pairs}"
QUICK = {
    "clip": "--model {clip} --global-batch-size 12 --ema-decay 0.9 --val-data {pairs} --checkpoint-every 2",
    "resumed": "--model {clip} --global-batch-size 12 --ema-decay 0.9 "
    "--resume-from {folder}/clip/checkpoints/step-000000002",
    "siglip": "--model {clip} --loss siglip --optimizer adamw8bit --patch-dropout 0.5",
    "frozen later": "--model {clip} --loss multi-positive --freeze-text-blocks 1 --freeze-after-epochs 0.16",
    "lora": "--model {clip} --pretrained {weights} --lora-rank 2 --freeze-media-blocks 1 --optimizer sgd",
    "rwkv": "--model rwkv:{rwkv} --text-lr 1e-4",
    "probe": "--model {clip} --task probe --mixup 0.5 --loss ce --global-batch-size 8 --val-data {pairs}",
    "frozen probe": "--model {clip} --task probe --freeze media --no-augment --head mlp",
    "perturbation": "--model {clip} --task perturbation --noise-hosts 2 --temperature-steps 2",
}
ALONE = QUICK | {
    "fp16": "--model {clip} --precision fp16 --loss-scale 64 --activation-checkpointing",
    "transformers": "--model transformers:{transformers} --freeze-media-blocks 1 --media-lr 1e-4",
    "transformers lora": "--model transformers:{transformers} --lora-rank 2 --checkpoint-every 2",
    "lora resumed": "--model transformers:{transformers} --lora-rank 2 "
    "--resume-from {folder}/transformers-lora/checkpoints/step-000000002",
    "resnet": "--model {resnet} --global-batch-size 8 --freeze-media-blocks 2",
    "timm": "--model {timm} --freeze-media-blocks 2 --text-weight-decay 0",
    "audio": "--model CLAP-mini --freeze-media-blocks 1",
    "audio probe": "--model CLAP-mini --task probe --mixup 0.5",
}
TOGETHER = {
    "ddp": "--model {clip} --global-batch-size 16 --ema-decay 0.9 --val-data {pairs} --checkpoint-every 2",
    "fsdp": "--model {clip} --global-batch-size 16 --ema-decay 0.9 --val-data {pairs} --fsdp --loss siglip",
    "fsdp resumed": "--model {clip} --global-batch-size 16 --ema-decay 0.9 --fsdp "
    "--resume-from {folder}/ddp/checkpoints/step-000000002",
    "ddp lora": "--model {clip} --pretrained {weights} --lora-rank 2",
    "synchronised": "--model {resnet} --sync-batch-norm --freeze text --freeze-after-epochs 0.3",
    "ddp probe": "--model {clip} --task probe --ema-decay 0.5 --val-data {pairs}",
    "ddp perturbation": "--model {clip} --task perturbation --noise-hosts 1",
}


def run_folder(name, places):
    return Path(places["folder"], name.replace(" ", "-"))


def train(name, places):
    data = places | {"pairs": places["clips"]} if "audio" in name else places
    words = [word.format(**data) for word in f"{COMMON} {(ALONE | TOGETHER)[name]}".split()]
    assert cli.run(["train", *words, "--output", str(run_folder(name, places))]) == 0, name


def result(name, places):
    run = run_folder(name, places)
    checksums = json.loads((run / "checkpoints/step-000000004/state.json").read_text())["checksums"]
    return {
        "losses": [line["loss"] for line in metrics(run)],
        "norms": [line["grad_norm"] for line in metrics(run)],
        "scores": metrics(run, "validation.jsonl"),
        "checksums": {file: value for file, value in checksums.items() if file.endswith(".safetensors")},
    }


def main(file):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DALICLIP_INDEX_DIR"] = f"{folder}/index"
        places = write_inputs(Path(folder)) | {"pairs": write_jsonl(Path(folder, "pairs"), 50), "folder": folder}
        for name in ALONE:
            train(name, places)
        subprocess.run([*torchrun(2), "-m", __spec__.name, json.dumps(places, default=str)], check=True)
        found = {name: result(name, places) for name in ALONE | TOGETHER}
    if not file.exists():
        file.write_text(json.dumps(found, indent=1))
    changed = [name for name, before in json.loads(file.read_text()).items() if found[name] != before]
    print(f"{len(found) - len(changed)} of {len(found)} runs agree with {file} to the bit; changed: {changed}")
    return bool(changed)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        sys.exit(main(Path(sys.argv[1])))
    for name in TOGETHER:
        train(name, json.loads(sys.argv[1]))
    leave(0)
