import pytest
import torch

from tests.samples import weights
from tests.trainer.reference import gradients, make_stepper, micro_batches
from trainer.runtime.ranks import Ranks

CPU = Ranks()


def snapshot(stepper):
    return {name: tensor.detach().clone() for name, tensor in stepper.state.trained.items()}


def newton_schulz(matrix):
    x = matrix / matrix.norm()
    for _ in range(5):
        square = x @ x.T
        x = 3.4445 * x + (-4.7750 * square + 2.0315 * square @ square) @ x
    return x


def test_muon_follows_the_plain_formula_and_leaves_the_rest_to_adamw(tiny_model):
    stepper, batches = make_stepper(tiny_model, CPU, optimizer="muon", grad_clip=0.5), micro_batches(CPU, 1)
    rest = {
        name: own.requires_grad_() for name, own in snapshot(stepper).items() if "resblocks" not in name or own.ndim < 2
    }
    groups = [{"params": [own], "weight_decay": 0.1 * (name in stepper.task.decayed())} for name, own in rest.items()]
    adamw, averages = torch.optim.AdamW(groups, 1e-2, (0.9, 0.98), 1e-6), {}
    for step in (1, 2):
        before = snapshot(stepper)
        stepper.backward(batches, step)
        raw = gradients(stepper)
        stepper.state.optimizer.zero_grad()
        clip = min(1, 0.5 / stepper.step(batches, step).grad_norm.item())
        for name, own in rest.items():
            own.grad = raw[name] * clip
        adamw.step()
        for name, found in snapshot(stepper).items():
            if name in rest:
                torch.testing.assert_close(found, rest[name].detach(), atol=1e-4, rtol=0)
                continue
            gradient = raw[name].double() * clip
            averages[name] = 0.9 * averages.get(name, 0) + 0.1 * gradient
            move = 0.2 * max(found.shape) ** 0.5 * newton_schulz(0.1 * gradient + 0.9 * averages[name])
            expected = -1e-2 * (move + 0.1 * before[name])
            assert (found - before[name] - expected).norm() < 1e-2 * expected.norm(), name
    assert len(averages) == 16


def test_muon_skips_a_step_that_is_not_finite(tiny_model):
    stepper, batches = make_stepper(tiny_model, CPU, optimizer="muon"), micro_batches(CPU, 1)
    stepper.step(batches, 1)
    before = [tensor.clone() for *_, tensor in stepper.state.whole_tensors()]
    batches[0].media[0, 0, 0, 0] = torch.nan
    assert not stepper.step(batches, 2).grad_norm.isfinite()
    assert all(now.equal(old) for (*_, now), old in zip(stepper.state.whole_tensors(), before, strict=True))


def test_layer_decay_halves_the_rate_with_each_block(tiny_model):
    groups = make_stepper(tiny_model, CPU, layer_decay=0.5, text_lr=0.08).state.optimizer.groups
    rates = {name: group.lr for group in groups for name in group.parameters}
    blocks = "transformer.resblocks.1.ln_1.bias transformer.resblocks.0.mlp.c_fc.weight"
    path = f"proj ln_post.bias {blocks} ln_pre.bias conv1.weight"
    assert [rates[f"visual.{name}"] for name in path.split()] == [1e-2, 1e-2, 5e-3, 2.5e-3, 1.25e-3, 1.25e-3]
    assert (rates["logit_scale"], rates["text_projection"], rates["token_embedding.weight"]) == (1e-2, 0.08, 0.01)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_new_parameters_have_their_own_moments(train, tmp_path, optimizer):
    own = ["--new-betas", 0.5, 0.75, "--new-eps", 1e-3] if optimizer == "adamw" else ["--new-momentum", 0.5]
    train("--task", "probe", "--optimizer", optimizer, *own, steps=2, run="own")
    train("--task", "probe", "--optimizer", optimizer, steps=2)
    changed, usual = weights(tmp_path / "own", "optimizer"), weights(tmp_path / "run", "optimizer")
    kind = "exp_avg" if optimizer == "adamw" else "momentum_buffer"
    assert not changed[f"head.0.bias/{kind}"].allclose(usual[f"head.0.bias/{kind}"], rtol=0.1)
    torch.testing.assert_close(changed[f"visual.proj/{kind}"], usual[f"visual.proj/{kind}"], atol=1e-3, rtol=0.05)


@pytest.mark.parametrize(("left", "moved"), [(0, set()), (1, {"1"}), (2, {"0", "1"})])
def test_unfreezing_counts_from_the_output(tiny_model, left, moved):
    names = [
        name for name in make_stepper(tiny_model, CPU, unfreeze_media_blocks=left).state.trained if "visual" in name
    ]
    assert {name.split(".")[3] for name in names if "resblocks" in name} == moved
    assert {name.split(".")[1] for name in names if "resblocks" not in name} == {"ln_post", "proj"}
