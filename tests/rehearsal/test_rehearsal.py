"""Whole jobs through torch's CUDA paths, on the second of two devices that only count. Values are junk there."""

import json
import subprocess
import sys
import time

import pytest
from safetensors.torch import save_file

from benchmarks import null_cuda
from launch.supervisor import _free_port
from tests.rehearsal.jobs import EVENTFUL
from tests.samples import TINY_MODEL, encode_sound, tone, write_model
from trainer.config import ModelSettings
from trainer.models.registry import resolve_model

pytestmark = pytest.mark.skipif(bool(null_cuda.missing_requirement()), reason="needs gcc and torch for CUDA 13")

VALIDATED = f"--val-data {{pairs}} --val-every {EVENTFUL}"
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
        "automatic": "eager train --model {clip} --no-compile --batch-size auto --global-batch-size 16",
        "eval": "- eval --model {folder}/clip --data {pairs}",
        "embed": "- embed --model {folder}/clip --data {pairs} --output {folder}/embedded.npz",
    },
    {
        "rwkv": f"eager train --model rwkv:{{rwkv}} {VALIDATED}",
        "resnet": f"eager train --model {{resnet}} --global-batch-size 16 {VALIDATED}",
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
    "ddp": "eager train --model {clip} --no-compile --precision fp16",
    "fsdp": f"eager train --model {{clip}} --fsdp --cuda-graphs --global-batch-size 32 --ema-decay 0.9 {VALIDATED}",
    "synchronised": "eager train --model {resnet} --no-compile --sync-batch-norm",
}
JOBS = ALONE[0] | ALONE[1] | TOGETHER
TRAINING = [name for name, job in JOBS.items() if " train " in job]


def write_inputs(folder):
    import transformers

    from trainer.export import clip_layouts

    def model(name, **vision):
        return write_model(folder / f"{name}-model", TINY_MODEL | {"vision_cfg": {"image_size": 32} | vision})

    # Little for Inductor to do, and enough weights for DDP to cut the text tower.
    shallow = {name: TINY_MODEL[name] | {"layers": 1} for name in ("vision_cfg", "text_cfg")}
    shallow["text_cfg"]["width"] = 192
    places = {
        "clip": write_model(folder / "clip-model", TINY_MODEL),
        "wide": write_model(folder / "wide-model", TINY_MODEL | shallow),
        "resnet": model("resnet", layers=[1, 1, 1, 1], width=4, head_width=32),
        "timm": model("timm", timm_model_name="test_convnext", timm_pool=""),
    }
    places |= {name: folder / f"{name}-files" for name in ("weights", "rwkv", "clips", "transformers")}
    weights = resolve_model(ModelSettings(model=places["clip"])).build().weights()
    save_file({name: tensor.detach() for name, tensor in weights.items()}, places["weights"])
    sizes = {"width": 32, "image_size": 32, "patch_size": 8, "image_heads": 2, "text_heads": 2}
    places["rwkv"].write_text(json.dumps(sizes | {"image_layers": 2, "text_layers": 2}))
    for number in range(12):
        (places["clips"] / f"{number % 2}").mkdir(parents=True, exist_ok=True)
        sound = encode_sound(tone(400, 8000, 0.2 * (1 + number)), 8000, "WAV")
        (places["clips"] / f"{number % 2}/{number}.wav").write_bytes(sound)
    for part in (
        transformers.CLIPModel(transformers.CLIPConfig(**clip_layouts.config_to_transformers(TINY_MODEL))),
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[]),
    ):
        part.save_pretrained(places["transformers"])
    return places


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory, pairs):
    """For each job, what each of its ranks counted, and its log."""
    folder = tmp_path_factory.mktemp("rehearsal")
    places = write_inputs(folder) | {"pairs": pairs, "folder": folder}

    def spelled_out(jobs):
        words = {name: [word.format(**places) for word in job.split()] for name, job in jobs.items()}
        for name in set(TRAINING) & set(jobs):
            words[name] += ["--output", str(folder / name), *["--train-data", str(pairs)] * (name != "audio")]
        return words

    plan = {"alone": list(map(spelled_out, ALONE)), "together": spelled_out(TOGETHER), "port": str(_free_port())}
    (folder / "plan.json").write_text(json.dumps(plan))
    environment, nodes = null_cuda.environment(devices=2), []
    try:
        for rank in range(2):
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, "-m", "tests.rehearsal.jobs", folder / "plan.json", str(rank)]
                nodes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + 900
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
        assert rank["waits"] == 0 and rank["late"] == {"compiles": 0, "captures": 0}


def test_the_counts_are_alive(rehearsed):
    (clip,), (resumed,) = rehearsed["clip"], rehearsed["resumed"]
    assert clip["waits_to_log"] > 0 and clip["pixels"] == "torch.uint8" and resumed["first_step"] == EVENTFUL + 1
    assert clip["early"]["compiles"] == 3  # the towers as one graph, and the loss's two passes over a tile


def test_cuda_graphs_are_recorded_under_ddp_and_left_off_under_fsdp(rehearsed):
    assert all(rank["early"]["captures"] > 0 for rank in rehearsed["graphs"])
    assert "--cuda-graphs is left off" in rehearsed["output"]


def test_ddp_gets_the_towers_in_chunks(rehearsed):
    early = rehearsed["graphs"][0]["early"]
    assert early["compiles"] + 2 <= early["graphs"] <= 3 * early["compiles"]
