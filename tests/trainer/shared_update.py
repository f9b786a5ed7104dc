"""Checks of the update that the ranks share. gradient_worker.py runs them, on every rank."""

import dataclasses
import functools
import traceback
from unittest import mock

import torch

from dali_pipe.base.errors import InputError
from tests.trainer.reference import assert_close, make_stepper, micro_batches
from trainer.engine import buckets, transport
from trainer.optim import muon, orthogonal
from trainer.runtime.ranks import Ranks

CODE = "py:tests.trainer.users_code."
STEPS, SAVED, SPOILED = 5, 2, 4
FROZEN = {"freeze": "media", "freeze_text_blocks": 1, "freeze_after_epochs": 1}
FP16 = {"precision": "fp16", "loss_scale": 64.0, "loss_scale_interval": 3}
CASES = {
    "adamw": {"count": 2, "layer_decay": 0.8},
    "adamw8bit": {"optimizer": "adamw8bit", "model": CODE + "Routed", "tolerance": 0.02},
    "muon": {"optimizer": "muon", "grad_clip": 0, "eps": 1e-4},  # a key's bias has only rounding for a gradient
    "sgd in fp16": {"optimizer": "sgd", "model": CODE + "Narrow", "lr": 0.1, "tolerance": 0.02, **FP16},
    "frozen on the way": {"optimizer": "muon", **FROZEN},
    "own model": {"optimizer": "muon", "model": CODE + "Routed", "count": 2},
    "muon with fsdp": {"optimizer": "muon", "fsdp": True},
    "own model with fsdp": {"optimizer": "muon", "model": CODE + "Narrow", "fsdp": True, "count": 2},
}


def checkpoint(stepper):
    files = {"model": {}, "optimizer": {}, "ema": {}}
    for file, name, tensor in stepper.state.whole_tensors():
        files[file][name] = tensor.cpu().clone(memory_format=torch.contiguous_format)
    return files | {"scaler": stepper.state.scaler.state_dict()}


def train(model, ranks, count=1, resumed=None, **settings):
    """Checkpoints by their step. The last also has the gradients' norms, and the weights that validation sees."""
    stepper = make_stepper(model, ranks, **{"lr": 1e-3, "ema_decay": 0.9, "grad_clip": 0.5} | settings)
    state, saved, norms = stepper.state, {0: checkpoint(stepper)}, {}
    if resumed:
        for name, weight in state.weights.items():
            own = state.trained[name] if name in state.parallel.shardings and settings.get("fsdp") else None
            if own is None:
                weight.detach().copy_(resumed["model"][name])
            else:
                state.parallel.load(own, resumed["model"][name], name)
        state.load(resumed, resumed["scaler"])
    for step in range(SAVED + 1 if resumed else 1, STEPS + 1):
        batches = micro_batches(ranks, count)
        if step == SPOILED and ranks.rank == ranks.size - 1:
            batches[-1].media[-1, 0, 0, 0] = torch.nan
        norms[step] = stepper.step(batches, step).grad_norm.item()
        if step == SAVED:
            saved[step] = checkpoint(stepper)
    validated = {}
    if not settings.get("fsdp"):
        with state.evaluated_task() as task:
            validated = {name: weight.detach().cpu().clone() for name, weight in task.weights().items()}
    return saved | {STEPS: checkpoint(stepper) | {"norms": norms, "validated": validated}}


def assert_alike(ours, theirs, start, tolerance):
    """Weights by how far they have moved, since a wrong update is small beside them."""
    for file in ("model", "ema"):
        moves = ({name: tensor - start[file][name] for name, tensor in side[file].items()} for side in (ours, theirs))
        assert_close(*moves, tolerance)
    states = [side["optimizer"] for side in (ours, theirs)]
    shapes = [{name: (tensor.shape, tensor.dtype) for name, tensor in side.items()} for side in states]
    assert shapes[0] == shapes[1] and ours["scaler"] == theirs["scaler"]
    assert_close(*({name: tensor.float() for name, tensor in side.items()} for side in states), tolerance)
    norms = (torch.tensor([side["norms"][step] for step in ours["norms"]]) for side in (ours, theirs))
    torch.testing.assert_close(*norms, rtol=tolerance, atol=0, equal_nan=True)


def assert_same(ours, theirs, start, device):
    """To the bit on a CPU."""
    assert_alike(ours, theirs, start, 0.05)
    if device.type == "cpu":
        for file in ("model", "optimizer", "ema"):
            torch.testing.assert_close(ours[file], theirs[file], rtol=0, atol=0)


def follows_one_rank_and_resumes(tiny_model, ranks, name):
    settings = {"model": tiny_model, "count": 1} | CASES[name]
    tolerance = max(settings.pop("tolerance", 2e-3), 0.05 * (ranks.device.type == "cuda"))
    shared = train(ranks=ranks, **settings)
    resumed = train(ranks=ranks, resumed=shared[SAVED], **settings)
    start, end = shared[0], shared[STEPS]
    assert_same(resumed[STEPS], end, start, ranks.device)
    torch.testing.assert_close(end["validated"], {} if settings.get("fsdp") else end["ema"], rtol=0, atol=0)
    if ranks.rank < 2:  # one rank takes the same micro-batches, from the start or from the ranks' checkpoint
        settings |= {"count": settings["count"] * ranks.size, "fsdp": False}
        alone = train(ranks=Ranks(device=ranks.device), resumed=shared[SAVED] if ranks.rank else None, **settings)
        assert_alike(alone[STEPS], end, start, tolerance)


def two_nodes_follow_one(tiny_model, ranks):
    devices = tuple(
        rank_device._replace(host=str(2 * rank // ranks.size)) for rank, rank_device in enumerate(ranks.devices)
    )
    apart, job = dataclasses.replace(ranks, devices=devices), {"model": CODE + "Routed", "optimizer": "muon"}
    together, found = train(ranks=ranks, **job), train(ranks=apart, **job)
    with mock.patch.dict(transport.TRANSPORTS, cpu=transport.Collectives):  # NCCL's calls, here on gloo
        collective = [train(ranks=layout, **job) for layout in (ranks, apart)]
    assert make_stepper(job["model"], apart).state.parallel.group.size == ranks.size // 2
    assert_same(found[STEPS], together[STEPS], together[0], ranks.device)
    for run in collective:
        assert_alike(run[STEPS], together[STEPS], together[0], 2e-3 if ranks.device.type == "cpu" else 0.05)


def work_and_state_are_divided(tiny_model, ranks):
    counts = []
    for fsdp in (False, True):
        stepper = make_stepper(tiny_model, ranks, optimizer="muon", ema_decay=0.9, fsdp=fsdp)
        with mock.patch.object(orthogonal, "_newton_schulz", wraps=orthogonal._newton_schulz) as iterations:
            stepper.step(micro_batches(ranks, 1), 1)
        state = stepper.state
        held = sum(tensor.nbytes for *_, tensor, _ in state._beside_weights())
        whole = sum(tensor.nbytes for file, _, tensor in state.whole_tensors() if file != "model")
        counts.append((held / whole, ranks.gather(sum(len(call.args[0]) for call in iterations.call_args_list))))
    for share, matrices in counts:
        assert share < 1.05 / ranks.size and sum(matrices) == 16 and min(matrices) > 0, counts


def the_exchange_begins_during_the_backward_pass(tiny_model, ranks):
    stepper, started = make_stepper(tiny_model, ranks), []
    exchange = stepper.state.parallel._transport
    with mock.patch.object(exchange, "start_averaging", wraps=exchange.start_averaging) as start:
        stepper.step(micro_batches(ranks, 1), 1)
        total = start.call_count
        stepper.state.weights["visual.conv1.weight"].register_hook(lambda _: started.append(start.call_count - total))
        stepper.step(micro_batches(ranks, 2), 2)
    assert started[0] == 0 and total // 2 < started[1] < total == start.call_count - total, (started, total)


def ranks_with_different_models_are_refused(tiny_model, ranks):
    said = ""
    try:
        make_stepper(CODE + "Narrow", ranks, **{"freeze": "text"} if ranks.rank == 1 else {})
    except InputError as error:
        said = str(error)
    assert said == "ranks 0 and 1 have built different models: they disagree on mixer.bias"


CHECKS = {name: functools.partial(follows_one_rank_and_resumes, name=name) for name in CASES} | {
    check.__name__: check
    for check in (
        two_nodes_follow_one,
        work_and_state_are_divided,
        the_exchange_begins_during_the_backward_pass,
        ranks_with_different_models_are_refused,
    )
}


@mock.patch.multiple(buckets, _BUCKETS=1000, _LEAST_BYTES=20_000)
@mock.patch.dict(muon._AT_ONCE, cpu=4000, cuda=4000)
def faults(model, ranks):
    """For each check, what failed on any rank. Buckets and Muon's lots are as many as a large model's."""
    found = {}
    for name, check in CHECKS.items():
        try:
            check(model, ranks)
            fault = ""
        except AssertionError:  # each check asserts only after its last exchange
            fault = traceback.format_exc()
        found[name] = "".join(ranks.gather(fault))
    return found
