"""Whole jobs through torch's CUDA paths, on the second of two devices that only count. Values are junk there."""

import json
import subprocess
import sys
import time

import pytest

from benchmarks import null_cuda
from launch.supervision.supervisor import _free_port
from tests.families import write_inputs
from tests.rehearsal.jobs import EVENTFUL
from tests.samples import write_model
from tests.search_logs import EVERYTHING, log_rows, with_everything, write_log
from tests.trainer.test_aspect_ratios import MODELS
from tests.trainer.test_captions import COCA

pytestmark = [
    pytest.mark.drill,
    pytest.mark.skipif(bool(null_cuda.missing_requirement()), reason="needs gcc and torch for CUDA 13"),
]

VALIDATED = f"--val-data {{pairs}} --val-every {EVENTFUL}"
SEARCH = " ".join([*EVERYTHING, "--matryoshka 8"])
# For each of two processes. A job starts with the compiler's backend, and then its command.
ALONE = [
    {
        "clip": f"aot_eager train --model {{clip}} --ema-decay 0.9 --patch-dropout 0.5 {VALIDATED}",
        "resumed": "eager train --model {clip} --ema-decay 0.9 --patch-dropout 0.5 "
        f"--resume-from {{folder}}/clip/checkpoints/step-{EVENTFUL:09d}",
        "fp16": "eager train --model {clip} --precision fp16 --loss siglip --global-batch-size 24 "
        "--optimizer adamw8bit",
        "lora": "eager train --model {clip} --pretrained {weights} --lora-rank 2 --loss multi-positive --optimizer sgd",
        "transformers": f"eager train --model transformers:{{transformers}} {VALIDATED}",
        "own": "eager train --model py:examples.own_model.SmallClip --loss py:examples.own_loss.with_alignment "
        f"--global-batch-size 16 --ema-decay 0.9 {VALIDATED}",
        "automatic": "eager train --model {clip} --no-compile --batch-size auto --global-batch-size 16",
        "taught": "eager train --model {clip} --teacher {wide} --teacher-pretrained {wide_weights} --teacher-views 2 "
        "--optimizer muon --layer-decay 0.8 --global-batch-size 16",
        "naflex": "aot_eager train --model {naflex} --max-patches 12 --patch-dropout 0.2 " + VALIDATED,
        "early": "eager train --model {clip} --early-image-size 16",
        "bottleneck": "- bottleneck --model {clip} --train-data synthetic --no-compile --seconds 0.01",
        "eval": "- eval --model {folder}/clip --data {pairs}",
        "embed": "- embed --model {folder}/clip --data {pairs} --output {folder}/embedded.npz",
    },
    {
        "rwkv": f"eager train --model rwkv:{{rwkv}} {VALIDATED}",
        "resnet": f"eager train --model {{resnet}} --global-batch-size 16 {VALIDATED}",
        "composed": "eager train --model {composed} --embed-dim 16 --freeze text",
        "frozen towers": f"eager train --model {{composed}} --freeze media text --no-augment {VALIDATED}",
        "composed text": "eager train --model {composed} --freeze media --no-augment",
        "search": f"eager train --model {{clip}} --train-data {{log}} {SEARCH} --global-batch-size 16",
        "frozen search": f"eager train --model {{composed}} --train-data {{log}} {SEARCH} --freeze media text "
        "--no-augment --loss siglip",
        "timm": "eager train --model {timm}",
        "audio": f"eager train --model CLAP-mini --train-data {{clips}} --val-data {{clips}} --val-every {EVENTFUL}",
        "frozen probe": f"eager train --model {{clip}} --task probe --freeze media --no-augment {VALIDATED}",
        "probe": "eager train --model {clip} --task probe --mixup 0.5 --precision fp16",
        "perturbation": f"eager train --model {{clip}} --task perturbation --noise-hosts 1 {VALIDATED}",
    },
]
TOGETHER = {
    "graphs": "inductor train --model {wide} --cuda-graphs --activation-checkpointing --global-batch-size 32 "
    + VALIDATED,
    "negatives": f"aot_eager train --model {{clip}} --train-data {{log}} {SEARCH}",
    "captions": "aot_eager train --model {coca} --captions-per-image 2 --global-batch-size 32 " + VALIDATED,
    "float8": "aot_eager train --model {wide} --float8 --global-batch-size 32",
    "shared": "eager train --model {clip} --no-compile --precision fp16 --optimizer muon --ema-decay 0.9 " + VALIDATED,
    "fsdp": "eager train --model {clip} --fsdp --cuda-graphs --global-batch-size 32 --ema-decay 0.9 --optimizer muon "
    + VALIDATED,
    "synchronised": "eager train --model {resnet} --no-compile --sync-batch-norm --optimizer adamw8bit "
    "--bf16-gradients",
}
JOBS = ALONE[0] | ALONE[1] | TOGETHER
TRAINING = [name for name, job in JOBS.items() if " train " in job]


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory, pairs):
    """For each job, what each of its ranks counted, and its log."""
    folder = tmp_path_factory.mktemp("rehearsal")
    places = write_inputs(folder) | {"pairs": pairs, "folder": folder}
    places["log"] = write_log(folder / "log", with_everything(log_rows()))
    places |= {
        name: write_model(folder / f"{name}-model", of) for name, of in (("coca", COCA), ("naflex", MODELS["mammut"]))
    }

    def spelled_out(jobs):
        words = {name: [word.format(**places) for word in job.split()] for name, job in jobs.items()}
        for name in set(TRAINING) & set(jobs):
            words[name] += [
                "--output",
                str(folder / name),
                *["--train-data", str(pairs)] * ("--train-data" not in words[name]),
            ]
        return words

    plan = {"alone": list(map(spelled_out, ALONE)), "together": spelled_out(TOGETHER), "port": str(_free_port())}
    (folder / "plan.json").write_text(json.dumps(plan))
    environment, nodes = null_cuda.environment(devices=2), []
    try:
        for rank in range(2):
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, "-m", "tests.rehearsal.jobs", folder / "plan.json", str(rank)]
                nodes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + 1200
        while (
            None in (statuses := [node.poll() for node in nodes]) and not any(statuses) and time.monotonic() < deadline
        ):
            time.sleep(0.1)
    finally:
        for node in nodes:
            node.kill()
    output = "".join((folder / f"{rank}.log").read_text() for rank in range(2))
    assert statuses == [0, 0], output[-5000:]
    found = [json.loads(line[4:]) for line in output.splitlines() if line.startswith("job {")]
    return {name: [rank for rank in found if rank["name"] == name] for name in JOBS} | {"output": output}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_finishes_and_touches_no_other_device(rehearsed, name):
    assert [(rank["status"], rank["devices"]) for rank in rehearsed[name]] == [(0, [1])] * (1 + (name in TOGETHER))


@pytest.mark.parametrize("name", TRAINING)
def test_a_step_never_waits_and_nothing_compiles_late(rehearsed, name):
    for rank in rehearsed[name]:
        assert rank["device"] == "cuda:1" and rank["launches"] > 0
        assert rank["waits"] == 0 and rank["late"] == {"compiles": int(name == "early"), "captures": 0}


def test_the_counts_are_alive(rehearsed):
    (clip,), (resumed,) = rehearsed["clip"], rehearsed["resumed"]
    assert clip["waits_to_log"] > 0 and clip["pixels"] == "torch.uint8" and resumed["first_step"] == EVENTFUL + 1
    assert clip["early"]["compiles"] == 3  # the towers as one graph, and the loss's two passes over a tile


def test_all_passes_over_the_data_share_a_stream_and_so_its_reserved_memory(rehearsed):
    (last,) = rehearsed["perturbation"]
    assert last["decoder_streams"] == 1 and last["reserved_gb"] > 0


def test_a_device_that_takes_no_time_makes_the_host_the_bottleneck(rehearsed):
    assert "waits for the host to queue the work. Try --compile with --cuda-graphs" in rehearsed["output"]


def test_cuda_graphs_are_recorded_on_two_ranks_and_left_off_under_fsdp(rehearsed):
    assert all(rank["early"]["captures"] > 0 for rank in rehearsed["graphs"])
    assert "--cuda-graphs is left off" in rehearsed["output"]


def test_two_ranks_get_the_towers_in_chunks(rehearsed):
    early = rehearsed["graphs"][0]["early"]
    assert early["compiles"] + 2 <= early["graphs"] <= 3 * early["compiles"]


def test_the_compiler_is_told_how_much_to_keep(rehearsed):
    assert rehearsed["output"].count("65% of the activations are kept") == 1
