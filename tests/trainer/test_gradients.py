import functools
import os
import subprocess

import open_clip
import pytest
import torch
import torch.nn.functional as F

from tests.processes import torchrun
from tests.samples import TINY_MODEL, write_model
from tests.trainer import shared_update
from tests.trainer.reference import (
    PAIR_IDS,
    assert_close,
    gradients,
    inputs,
    make_stepper,
    micro_batches,
    plain_distillation,
    plain_loss,
)
from trainer.jobs.step_check import TOLERANCE, compiled_gradient_error
from trainer.optim import adam8bit
from trainer.runtime.ranks import Ranks

CPU = Ranks()
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def open_clip_twin(model, stepper):
    bias = {} if stepper.task.encoder.logit_bias is None else {"init_logit_bias": 0}
    twin = open_clip.create_model(model, **bias)
    twin.load_state_dict(stepper.task.encoder.weights())
    return twin


@functools.cache
def in_float64(model, loss):
    stepper = make_stepper(model, CPU, teacher="t") if loss == "taught" else make_stepper(model, CPU, loss)
    twin = open_clip_twin(model, stepper).double()
    images, tokens = inputs()
    features = twin.encode_image(images.double(), True), twin.encode_text(tokens, True)
    value = plain_loss(loss, *features, twin.logit_scale.exp(), twin.logit_bias, PAIR_IDS)
    if loss == "taught":
        twin.to_teacher = stepper.task.to_teacher.double()
        value = plain_distillation(value, *features, twin.logit_scale.exp(), twin.to_teacher.weight)
    value.backward()
    return value.item(), {name: tensor.grad for name, tensor in twin.named_parameters()}


@pytest.mark.parametrize("quick_gelu", [False, True])
@pytest.mark.parametrize("loss", ["clip", "siglip"])
def test_embeddings_loss_and_gradients_equal_open_clips(tmp_path, quick_gelu, loss):
    model = write_model(tmp_path, TINY_MODEL | {"quick_gelu": quick_gelu})
    stepper, batches = make_stepper(model, CPU, loss), micro_batches(CPU, 1)
    twin, batches[0].pair_ids = open_clip_twin(model, stepper), torch.arange(16)
    outputs = twin(*inputs())
    expected = open_clip.loss.SigLipLoss()(*outputs) if loss == "siglip" else open_clip.ClipLoss()(*outputs)
    expected.backward()
    torch.testing.assert_close(tuple(stepper.task(batches[0]).values())[:2], outputs[:2], atol=1e-5, rtol=0)
    torch.testing.assert_close(stepper.backward(batches, 1), expected)
    assert_close(gradients(stepper), {name: tensor.grad for name, tensor in twin.named_parameters()})


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("processes", [1, 2, pytest.param(4, marks=pytest.mark.drill)])
def test_every_layout_gives_the_gradient_and_the_update_of_one_rank(tiny_model, tmp_path, processes, device):
    if device == "cuda" and torch.cuda.device_count() < processes:
        pytest.skip("needs more GPUs")
    command = [*torchrun(processes), "-m", "tests.trainer.gradient_worker", tiny_model, device, tmp_path / "out"]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"OMP_NUM_THREADS": "1"})
    results, skipped, rounded, in_bf16, faults = torch.load(tmp_path / "out")
    assert faults == ({} if processes == 1 else dict.fromkeys(shared_update.CHECKS, ""))
    assert_close(rounded, in_float64(tiny_model, "clip")[1], 0.03)
    assert processes == 1 or all(gradient.equal(gradient.bfloat16().float()) for gradient in rounded.values())
    assert_close(in_bf16[-1], in_bf16[0], 1e-5)  # FSDP gathers matrices in bf16, which autocast would round anyway
    assert len(results) == {1: 12, 2: 19, 4: 18}[processes] and skipped == [True] * processes
    for (loss, _, _), (value, norm, found) in results.items():
        expected_value, expected = in_float64(tiny_model, loss)
        assert value == pytest.approx(expected_value, rel=1e-5)
        assert norm == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4)
        assert_close(found, expected)


RESNET = TINY_MODEL | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}}


@pytest.mark.parametrize(
    ("config", "settings"), [(TINY_MODEL, {"patch_dropout": 0.5, "activation_checkpointing": True}), (RESNET, {})]
)
def test_replay_keeps_dropout_and_updates_batch_norm_once(tmp_path, config, settings):
    model, batches = write_model(tmp_path, config), micro_batches(CPU, 4)
    replayed, plain = (make_stepper(model, CPU, **settings) for _ in range(2))
    replayed.backward(batches, 3)
    outputs = [plain._forward(batches, index, 3) for index in range(4)]  # all four graphs at once
    features = (torch.cat([output[side] for output in outputs]) for side in ("media", "text"))
    plain_loss("clip", *features, outputs[0]["logit_scale"], outputs[0]["logit_bias"], PAIR_IDS).backward()
    assert_close(gradients(replayed), gradients(plain), 1e-3)
    torch.testing.assert_close(dict(replayed.task.named_buffers()), dict(plain.task.named_buffers()))
    assert not settings or not torch.equal(plain._forward(batches, 0, 4)["media"], outputs[0]["media"])


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd"])
def test_updates_equal_a_plain_torch_loop(tiny_model, optimizer):
    stepper = make_stepper(
        tiny_model,
        CPU,
        optimizer=optimizer,
        grad_clip=0.5,
        lr=1e-3,
        schedule="onecycle",
        warmup=0.3,
        cycle_momentum=True,
    )
    twin = open_clip_twin(tiny_model, stepper)
    start = {name: tensor.detach().clone() for name, tensor in twin.named_parameters()}
    exempt = {name for name, tensor in start.items() if tensor.ndim < 2} | twin.no_weight_decay()
    groups = [
        {"params": [p for n, p in twin.named_parameters() if (n in exempt) == e], "weight_decay": 0.1 * (not e)}
        for e in (False, True)
    ]
    adam = {"betas": (0.9, 0.98), "eps": 1e-6}
    kind, options = {
        "adamw": (torch.optim.AdamW, adam),
        "adam": (torch.optim.Adam, adam),
        "sgd": (torch.optim.SGD, {"momentum": 0.9}),
    }[optimizer]
    plain = kind(groups, lr=1e-3, **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(plain, 1e-3, total_steps=10, pct_start=0.3)
    for step in range(1, 6):
        result = stepper.step(micro_batches(CPU, 1), step)
        open_clip.ClipLoss()(*twin(*inputs())).backward()
        assert result.grad_norm == pytest.approx(
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5).item(), rel=1e-3
        )
        plain.step()
        plain.zero_grad()
        schedule.step()
    ours, theirs = (
        {name: tensor.detach() - start[name] for name, tensor in side}
        for side in (stepper.state.weights.items(), twin.named_parameters())
    )
    assert_close(ours, theirs, 2e-2)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_reports_the_unscaled_norm(tiny_model, precision, device):
    ranks = Ranks(device=torch.device(device))
    stepper = make_stepper(
        tiny_model, ranks, precision=precision, **({"loss_scale": 128.0} if precision == "fp16" else {})
    )
    result = stepper.step(micro_batches(ranks, 2), 1)
    value, expected = in_float64(tiny_model, "clip")
    assert result.loss.dtype == torch.float32 and result.loss.item() == pytest.approx(value, rel=0.02)
    assert result.grad_norm.item() == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=0.05)
    assert {tensor.dtype for tensor in stepper.state.weights.values()} == {torch.float32}


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adamw8bit"])
def test_an_overflow_skips_the_step_and_halves_the_scale(tiny_model, optimizer):
    stepper = make_stepper(tiny_model, CPU, precision="fp16", loss_scale=2.0**40, optimizer=optimizer)
    before = {(file, name): tensor.clone() for file, name, tensor in stepper.state.whole_tensors()}
    assert not stepper.step(micro_batches(CPU, 1), 1).grad_norm.isfinite()
    assert stepper.state.scaler.get_scale() == 2.0**39
    assert all(tensor.equal(before[file, name]) for file, name, tensor in stepper.state.whole_tensors())


def test_8_bit_adam_follows_adam(tiny_model):
    steppers = [make_stepper(tiny_model, CPU, optimizer=name, lr=1e-3) for name in ("adamw", "adamw8bit")]
    start = steppers[0].state.weights["visual.conv1.weight"].detach().clone()
    losses = [[stepper.step(micro_batches(CPU, 1), step).loss.item() for step in range(1, 11)] for stepper in steppers]
    moves = [(stepper.state.weights["visual.conv1.weight"] - start).flatten() for stepper in steppers]
    assert losses[1] == pytest.approx(losses[0], rel=0.02) and F.cosine_similarity(*moves, dim=0) > 0.99
    full, packed = (
        sum(t.nbytes for file, _, t in stepper.state.whole_tensors() if file == "optimizer") for stepper in steppers
    )
    assert packed < 0.3 * full


@pytest.mark.parametrize(("start", "clamped"), [(9.0, 4.605170), (-3.0, 0.0)])
def test_the_logit_scale_is_clamped(tmp_path, start, clamped):
    stepper = make_stepper(write_model(tmp_path, TINY_MODEL), CPU)
    stepper.state.weights["logit_scale"].data.fill_(start)
    stepper.step(micro_batches(CPU, 1), 1)
    assert stepper.state.weights["logit_scale"].item() == pytest.approx(clamped)


def test_a_step_reads_nothing_from_the_device(tiny_model):
    stepper, batches = make_stepper(tiny_model, CPU, "multi-positive", ema_decay=0.9), micro_batches(CPU, 2)
    seen = set()

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with Spy():
        stepper.step(batches, 1)
    assert "_fused_adamw_" in seen and not seen & {
        "_local_scalar_dense",
        "nonzero",
        "_unique2",
        "masked_select",
        "is_nonzero",
    }


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_compiled_gpu_step_is_right_and_never_waits(tiny_model, cuda_graphs):
    ranks = Ranks(device=torch.device("cuda", 0))
    stepper, batches = make_stepper(tiny_model, ranks, compile=True, cuda_graphs=cuda_graphs), micro_batches(ranks, 1)
    for _ in range(4):
        stepper.state.optimizer.zero_grad()
        stepper.backward(batches, 1)
    assert_close(gradients(stepper), in_float64(tiny_model, "clip")[1], 1e-3)
    stepper.state.optimizer.zero_grad()
    stepper.step(batches, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.step(batches, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("grad_clip", [0, 0.5])
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_the_loss_scale_does_not_reach_the_optimizers_state(tiny_model, optimizer, grad_clip):
    momenta = []
    for precision in ({"precision": "fp16", "loss_scale": 128.0}, {}):
        stepper = make_stepper(tiny_model, CPU, optimizer=optimizer, grad_clip=grad_clip, **precision)
        stepper.step(micro_batches(CPU, 1), 1)
        momenta.append(stepper.state.optimizer.state["momentum_buffer"])
    assert_close(*momenta, 0.05)


def test_bad_batches_cannot_take_the_loss_scale_below_one(tiny_model):
    stepper, spoiled = make_stepper(tiny_model, CPU, precision="fp16", loss_scale=8.0), micro_batches(CPU, 1)
    spoiled[0].media[0, 0, 0, 0] = torch.nan
    scales = [(stepper.step(spoiled, step), stepper.state.scaler.get_scale())[1] for step in range(1, 7)]
    assert scales == [4, 2, 1, 1, 1, 1]


def test_8_bit_adam_does_not_depend_on_how_tensors_are_sliced(tiny_model, monkeypatch):
    states = []
    for values in (1, 1 << 30):
        monkeypatch.setitem(adam8bit._AT_ONCE, "cpu", values)
        stepper = make_stepper(tiny_model, CPU, optimizer="adamw8bit")
        for step in (1, 2, 3):
            stepper.step(micro_batches(CPU, 1), step)
        states.append({(file, name): tensor for file, name, tensor in stepper.state.whole_tensors()})
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_doctors_gradient_check_notices_a_wrong_compiler(device, monkeypatch):
    with torch.compiler.set_stance(force_backend="eager" if device == "cpu" else None):
        assert compiled_gradient_error(torch.device(device))[0] < (1e-4 if device == "cpu" else TOLERANCE)

    def doubling(function, **options):
        return (
            (lambda *inputs: [2 * part for part in function(*inputs)]) if "gradients" in function.__name__ else function
        )

    monkeypatch.setattr(torch, "compile", doubling)
    assert compiled_gradient_error(torch.device(device))[0] > TOLERANCE
