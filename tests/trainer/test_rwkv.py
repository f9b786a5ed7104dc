import json
import logging
import math
import os
import subprocess
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import trainer
from benchmarks.speed.wkv import scan
from dali_pipe.media.settings import CLIP_MEAN, CLIP_STD
from tests.samples import captions, encode, metrics, picture, weights, write_recordio
from tests.trainer.reference import PAIR_IDS, assert_close, gradients, make_stepper, micro_batches, plain_loss
from tests.trainer.wkv_cases import CASES, check, recurrence
from trainer.models.registry import resolve_model
from trainer.models.rwkv import wkv
from trainer.models.rwkv.wkv import checked, chunked_wkv
from trainer.runtime.ranks import Ranks
from trainer.settings.config import ModelSettings

SMALL = {
    "width": 16,
    "image_size": 32,
    "patch_size": 8,
    "image_layers": 2,
    "image_heads": 2,
    "text_layers": 2,
    "text_heads": 1,
}


@pytest.fixture
def small(tmp_path):
    (tmp_path / "small.json").write_text(json.dumps(SMALL | {"dropout": 0.1}))
    return f"rwkv:{tmp_path / 'small.json'}"


@pytest.mark.parametrize("operator", [recurrence, chunked_wkv, scan])
def test_the_worked_example(operator):
    rows = [
        [1, 2, 1, 0, 1, 2, 0.9, 0.1],
        [0, 1, 1, 1, 3, 0, 0.5, 0.25],
        [1, -1, 0, 2, 0, 1, 0.25, 0.5],
        [2, 1, -1, 1, 1, 1, 0.3, 0.7],
    ]
    r, k, v, decay = torch.tensor(rows).view(1, 4, 1, 8).split(2, -1)
    y = operator(r, k, v, (-decay.log()).log(), torch.tensor([[0.5, 2]]))
    assert y.flatten().tolist() == pytest.approx([9.625, 2.125, 6.5, 2.5, -1.5, -5, 4.25, 3.5], abs=1e-5)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_chunked_form_equals_the_recurrence(case):
    check(chunked_wkv, *case, batch=3 if case[1] == 49 else 1, heads=24 if case == (64, 49, "usual") else 2)


def test_the_chunked_form_compiles_as_one_graph():
    check(torch.compile(chunked_wkv, fullgraph=True, backend="aot_eager"), 64, 77, "extreme")


def test_the_kernel_equals_the_recurrence_in_tritons_interpreter():
    command = [sys.executable, "-m", "tests.trainer.wkv_cases"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.stdout == "12 cases agree\n", result.stderr


@pytest.mark.parametrize("size", [64, 80])
def test_the_kernel_compiles_for_hopper(size):
    import triton
    from triton.backends.compiler import GPUTarget

    from trainer.models.rwkv.wkv import kernel

    for function in (kernel.forward_kernel, kernel.backward_kernel):
        constants = {"N": size, "WIDTH": kernel.padded_width(size)}
        kinds = (
            dict.fromkeys(function.arg_names, "*fp32")
            | {"T": "i32", "H": "i32"}
            | dict.fromkeys(constants, "constexpr")
        )
        compiled = triton.compile(
            triton.compiler.ASTSource(function, kinds, constants), GPUTarget("cuda", 90, 32), kernel.LAUNCH
        )
        assert compiled.asm["cubin"] and compiled.metadata.shared <= 227 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_equals_the_recurrence_on_a_gpu(case):
    operator = checked(wkv._load_kernel, torch.device("cuda"), case[0])
    assert operator is not chunked_wkv
    check(operator, *case, device="cuda")


@pytest.mark.parametrize(("kernel_cost", "is_kept"), [(0.5, True), (1.1, True), (2, False)])
def test_a_clearly_slower_kernel_gives_way(monkeypatch, kernel_cost, is_kept):
    clock, state = [0.0], torch.get_rng_state()

    def costing(seconds):
        def operator(*inputs):
            output = chunked_wkv(*inputs)
            output.register_hook(lambda _: clock.append(clock[-1] + seconds))  # all of it in the backward pass
            return output

        return operator

    kernel, chunked = costing(kernel_cost), costing(1)
    monkeypatch.setattr(wkv, "chunked_wkv", chunked)
    monkeypatch.setattr(wkv, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    assert wkv.faster(kernel, torch.device("cpu"), (1, 4, 1, 8)) is (kernel if is_kept else chunked)
    assert torch.get_rng_state().equal(state)


def test_the_trials_stay_out_of_the_callers_counts(monkeypatch):
    """--batch-size auto adds up saved tensors around the first forward pass."""
    monkeypatch.setattr(wkv, "_try_the_kernel", lambda _, size: checked(lambda: recurrence, torch.device("cpu"), size))
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, lambda tensor: tensor):
        assert wkv.choose_wkv.__wrapped__(torch.device("cuda", 0), 8) is recurrence


def test_a_faulty_kernel_gives_way_with_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("daliclip"), "propagate", True)
    cpu = torch.device("cpu")
    assert checked(lambda: recurrence, cpu, 8) is recurrence and not caplog.text
    wrong_gradient = lambda r, k, v, w, u: recurrence(r, k, v, 2 * w - w.detach(), u)  # noqa: E731
    assert checked(lambda: wrong_gradient, cpu, 8) is chunked_wkv and "disagrees" in caplog.text
    assert checked(lambda: 1 / 0, cpu, 8) is chunked_wkv and "cannot run here" in caplog.text


@pytest.mark.parametrize(("name", "count"), [("RWKV-CLIP-B-32", 149_561_601), ("RWKV-CLIP-B-16", 148_181_121)])
def test_published_sizes(name, count):
    with torch.device("meta"):
        tensors = resolve_model(ModelSettings(model=name)).build().weights()
    assert len(tensors) == 517 and sum(tensor.numel() for tensor in tensors.values()) == count
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}


def test_b32_gives_the_authors_embeddings(shared, tokenizer):
    def chance(name):
        return np.random.RandomState(zlib.crc32(f"check:{name}".encode()))

    def value(name, shape):
        z = chance(name).standard_normal(shape)
        if name.endswith(".weight"):
            return 1 + 0.1 * z if len(shape) == 1 else z / math.sqrt(math.prod(shape[1:]))
        return z - 2 if name.endswith(".time_decay") else 0.1 * z

    expected = json.loads((shared / "spec/rwkv-clip-check.json").read_text())
    encoder = resolve_model(ModelSettings(model="RWKV-CLIP-B-32")).build().eval()
    encoder.load_weights(
        {name: torch.tensor(value(name, tuple(t.shape))).float() for name, t in encoder.weights().items()}, ""
    )
    pixels = (chance("pixels").randint(0, 256, (2, 224, 224, 3)) / 255 - CLIP_MEAN) / CLIP_STD
    with torch.no_grad():
        image = encoder.encode_media(torch.tensor(pixels).float().permute(0, 3, 1, 2))
        text = encoder.encode_text(tokenizer(expected["captions"]), None)
    for name, found in (("image", image), ("text", text)):
        assert (F.normalize(found, dim=-1) - torch.tensor(expected[name])).abs().max() < 1e-4


def test_initial_values(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(SMALL | {"width": 64, "image_layers": 3, "text_layers": 3}))
    found = resolve_model(ModelSettings(model=f"rwkv:{tmp_path / 'm.json'}")).build().weights()
    image, text, z, alpha, beta = "image_model.layers.1.", "text_model.blocks.1.", 10 / 64, 1 / 2, 2 / 3
    at_channel_10 = {
        text + "att.time_maa_k": 1 - z**beta,
        image + "att.time_maa_v": 1 - z**beta - 0.3 * alpha,
        image + "att.time_maa_g": 1 - z ** (beta / 2),
        text + "att.time_decay": -6 + 5 * (10 / 63) ** (0.7 + 1.3 * alpha),
        image + "att.time_faaaa": alpha * (1 - 10 / 63) + 0.1,
        image + "ffn.spatial_mix_r": z**beta,
        text + "ffn.time_maa_r": 1 - z**beta,
        text + "att.ln_x.weight": (2 / 3) ** 0.7,
    }
    assert {name: found[name].flatten()[10].item() for name in at_channel_10} == pytest.approx(at_channel_10, abs=1e-6)
    for name, gain in {
        "att.gate": 0.1,
        "att.value": 1,
        "att.output": 0,
        "ffn.key": 0.5 * 3.5**0.5,
        "ffn.value": 0,
    }.items():
        assert torch.linalg.svdvals(found[f"{text}{name}.weight"]).tolist() == pytest.approx([gain] * 64, abs=1e-4)


def test_accumulation_and_checkpointing_keep_drop_path(small):
    batches = micro_batches(Ranks(), 2)
    replayed, plain = (make_stepper(small, Ranks(), activation_checkpointing=choice) for choice in (True, False))
    replayed.backward(batches, 1)
    outputs = [plain._forward(batches, index, 1) for index in range(2)]
    features = (torch.cat([output[tower] for output in outputs]) for tower in ("media", "text"))
    plain_loss("clip", *features, outputs[0]["logit_scale"], None, PAIR_IDS).backward()
    assert_close(gradients(replayed), gradients(plain), 1e-3)
    assert not torch.equal(plain._forward(batches, 0, 2)["media"], outputs[0]["media"])


def test_training_from_recordio_and_the_published_layout(small, tmp_path, tokenizer, train, daliclip):
    records = [(tokenizer([*captions(number), "third"]), encode(picture(number))) for number in range(16)]
    train("--lr", 3e-3, "--precision", "bf16", model=small, data=write_recordio(tmp_path / "d.rec", records), steps=20)
    losses = [line["loss"] for line in metrics(tmp_path / "run")]
    assert np.mean(losses[-4:]) < np.mean(losses[:4])
    daliclip("export", tmp_path / "run", "--format", "rwkv", "--output", tmp_path / "out")
    written = torch.load(tmp_path / "out/model.pt")
    torch.testing.assert_close(written, weights(tmp_path / "run"))

    published = {
        f"module._orig_mod.{k}": v.bfloat16() if "text" in k and k.endswith("time_decay") else v
        for k, v in written.items()
    }
    torch.save(published, tmp_path / "model_31.pt")
    ours, reloaded = trainer.load(tmp_path / "run"), trainer.load(small, str(tmp_path / "model_31.pt"))
    torch.testing.assert_close(reloaded.encode_text("red"), ours.encode_text("red"), atol=1e-2, rtol=0)
    train("--pretrained", tmp_path / "model_31.pt", "--image-size", 44, model=small, run="larger", steps=1)
    published.popitem()
    torch.save(published, tmp_path / "model_31.pt")
    assert "1 missing" in train("--pretrained", tmp_path / "model_31.pt", model=small, run="short", expect=2).err
