import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.samples import metrics
from tests.trainer.reference import assert_close, gradients, make_stepper, micro_batches
from trainer.models.float8 import peaks_in
from trainer.runtime.ranks import Ranks

CPU = Ranks()
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def calibrated(model, ranks=CPU, **settings):
    if ranks.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8")
    stepper = make_stepper(model, ranks, float8=True, **settings)
    stepper._calibrate(stepper.state.float8, micro_batches(ranks, 1), 1)
    return stepper


def cosine(ours, theirs):
    return F.cosine_similarity(*(torch.cat([g.flatten() for g in side.values()]) for side in (ours, theirs)), dim=0)


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_each_product_is_of_rounded_values_and_reports_their_peaks(tiny_model, device):
    stepper = calibrated(tiny_model, Ranks(device=torch.device(device)))
    layer = stepper.task.encoder.net.visual.transformer.resblocks[0].mlp.c_fc
    x = torch.randn(5, 32, device=device, requires_grad=True)
    output = layer(x)
    output.backward(upstream := torch.randn_like(output) * 100 / layer.scales[2].item())
    kinds, tensors = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2), (x, layer.weight, upstream)
    x8, weight8, upstream8 = (
        (tensor * scale).detach().to(kind).double() / scale
        for tensor, scale, kind in zip(tensors, layer.scales[:3].tolist(), kinds, strict=True)
    )
    expected = x8 @ weight8.T + layer.bias, upstream8 @ weight8, upstream8.T @ x8, upstream8.sum(0)
    found = output, x.grad, layer.weight.grad, layer.bias.grad
    assert_close(dict(enumerate(found)), dict(enumerate(expected)), 1e-5 if device == "cpu" else 2e-3)
    assert peaks_in(layer.scales.grad).tolist() == [tensor.abs().max().item() for tensor in tensors]
    assert layer.eval()(x).equal(F.linear(x, layer.weight, layer.bias))


def test_the_first_gradient_is_close_to_float32s_in_any_number_of_passes(tiny_model):
    plain, found = make_stepper(tiny_model, CPU), []
    plain.backward(micro_batches(CPU, 1), 1)
    for passes in (1, 4):
        stepper = calibrated(tiny_model)
        stepper.backward(micro_batches(CPU, passes), 1)
        found.append(gradients(stepper))
    assert 0.9 < cosine(found[0], gradients(plain)) < 0.9999
    assert_close(found[0], gradients(plain), 0.5)
    assert_close(found[1], found[0], 0.02)


def test_peaks_under_accumulation_are_the_greatest_and_not_the_sum(tiny_model):
    peaks = []
    for passes in (1, 4):
        stepper = make_stepper(tiny_model, CPU, float8=True)
        stepper.step(micro_batches(CPU, passes), 1)
        peaks.append(stepper.state.float8.peaks)
    torch.testing.assert_close(*peaks, rtol=0.2, atol=0)
    weight = make_stepper(tiny_model, CPU).state.weights["visual.transformer.resblocks.0.attn.in_proj_weight"]
    assert peaks[1][0, 1] == weight.abs().max()


@pytest.mark.parametrize("spike", [1e6, torch.inf])
def test_the_step_after_a_spike_is_as_exact_as_the_one_before(tiny_model, spike):
    stepper, batches = calibrated(tiny_model, lr=1e-12), micro_batches(CPU, 1)
    stepper.backward(batches, 1)
    before = gradients(stepper)
    stepper.state.optimizer.zero_grad()
    norm = stepper.task.encoder.net.visual.transformer.resblocks[0].ln_2
    with norm.register_forward_hook(lambda module, inputs, output: output * spike):
        result = stepper.step(batches, 1)
    assert result.loss.isfinite() and result.grad_norm.isfinite() == (spike < torch.inf)
    stepper.backward(batches, 2)
    assert cosine(gradients(stepper), before) > 0.99


def test_scales_follow_values_that_stay_large(tiny_model):
    steppers = calibrated(tiny_model, lr=1e-12), make_stepper(tiny_model, CPU, lr=1e-12)
    batches = micro_batches(CPU, 1)
    for stepper in steppers:
        stepper.task.encoder.net.visual.transformer.resblocks[0].ln_2.weight.data.mul_(1000)
        for step in range(1, 12):
            stepper.step(batches, step)
        stepper.backward(batches, 12)
    assert cosine(*map(gradients, steppers)) > 0.95


def test_a_run_resumes_exactly_and_exports(train, daliclip, tmp_path):
    options = ["--float8", "--global-batch-size", 16, "--keep-every", 3]
    train(*options, run="calm")
    train(*options, "--resume-from", tmp_path / "calm/checkpoints/step-000000003")
    train(*options[1:], run="plain")
    calm, resumed, plain = ([line["loss"] for line in metrics(tmp_path / run)] for run in ("calm", "run", "plain"))
    assert resumed == calm[3:] and 0 < np.abs(np.subtract(calm, plain)).max() < 0.3
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out")
