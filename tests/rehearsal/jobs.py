"""One node of the rehearsal: python -m tests.rehearsal.jobs PLAN.json RANK. Prints what each job made the host do."""

import json
import os
import sys
import time
import traceback

import torch
from torch._dynamo.utils import counters

import trainer
from benchmarks.null_cuda import inside
from launch import cli
from launch.parsing.arguments import parse
from launch.supervision.exits import leave
from tests.rehearsal import stand_ins

WARM, EVENTFUL, STEPS = 3, 10, 15  # the eventful step logs, validates and saves
COMMON = f"--steps {STEPS} --log-every {EVENTFUL} --checkpoint-every {EVENTFUL} --batch-size 8 --no-tensorboard".split()


class Counter(trainer.Callback):
    def __init__(self):
        self.counts = {}

    def on_step(self, run):
        self.counts[run.step] = inside.counts() | {"graphs": counters["aot_autograd"]["total"]}
        self.device, self.pixels = str(run.ranks.device), str(getattr(run.batches[0].media, "dtype", None))

    def on_log(self, run, record):
        self.reserved = record["reserved_gb"]

    def between(self, name, first, last):
        return self.counts[last][name] - self.counts[first][name]


def train(arguments, backend):
    """Only Inductor takes long. The other backends trace as it does, and so compile as often."""
    torch.compiler.reset()
    counter, before = Counter(), inside.counts() | {"graphs": counters["aot_autograd"]["total"]}
    with torch.compiler.set_stance(force_backend=None if backend == "inductor" else backend):
        outcome = trainer.train(parse("train", trainer.TrainConfig, [*COMMON, *arguments]), [counter])
    first = min(counter.counts)
    return {
        "status": outcome.status,
        "first_step": first,
        "device": counter.device,
        "pixels": counter.pixels,
        "reserved_gb": counter.reserved,
        "decoder_streams": len(stand_ins.decoder_streams),
        "launches": counter.between("launches", STEPS - 1, STEPS),
        "waits": counter.between("waits", EVENTFUL + 1, STEPS - 1),
        "waits_to_log": counter.between("waits", EVENTFUL - 1, EVENTFUL + 1) if first == 1 else None,
        "early": {name: counter.counts[first + WARM - 1][name] - count for name, count in before.items()},
        "late": {name: counter.between(name, first + WARM - 1, STEPS) for name in ("compiles", "captures")},
    }


def run(jobs):
    for name, (backend, command, *arguments) in jobs.items():
        started = time.monotonic()
        try:
            found = train(arguments, backend) if command == "train" else {"status": cli.run([command, *arguments])}
        except Exception:
            found = {"status": traceback.format_exc()}
        found |= {"name": name, "devices": inside.used_devices(), "seconds": round(time.monotonic() - started)}
        print(f"job {json.dumps(found)}", flush=True)


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        plan, rank = json.load(file), int(sys.argv[2])
    stand_ins.install()
    os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    run(plan["alone"][rank])
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": plan["port"]}
    run(plan["together"])
    leave(0)
