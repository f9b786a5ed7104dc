"""Run under torchrun: saves the raw gradients of every loss in every layout, and the faults of the shared update."""

import itertools
import sys

import torch
from torch._dynamo.utils import counters

from launch.supervision.exits import leave
from tests.trainer import shared_update
from tests.trainer.reference import gradients, make_stepper, micro_batches
from trainer.engine import replicated
from trainer.losses import tiles
from trainer.runtime.ranks import join_ranks

model, device, output = sys.argv[1:]
ranks = join_ranks(device)
tiles.TILE_ELEMENTS[device] = 24  # several ragged tiles
results = {}


def measure(stepper, loss, count, layout):
    value = stepper.backward(micro_batches(ranks, count), 1).item()
    norm = stepper.state.parallel.gradient_norm().item()
    results[loss, count, layout] = ranks.sum([value])[0] / ranks.size, norm, gradients(stepper)


for loss, count, fsdp in itertools.product(["clip", "siglip", "multi-positive"], [1, 2], {False, ranks.size > 1}):
    measure(make_stepper(model, ranks, loss, fsdp=fsdp), loss, count, fsdp)

for count in (1, 2):
    measure(make_stepper(model, ranks, teacher="t", fsdp=count == 2), "taught", count, "teacher")

own_losses = {"clip": "py:examples.own_loss.info_nce", "multi-positive": "py:tests.trainer.users_code.SharedPositives"}
for (loss, own), count in itertools.product(own_losses.items(), [1, 2]):
    measure(make_stepper(model, ranks, own, fsdp=count == 1 and loss != "clip"), loss, count, "own")
stepper = make_stepper(model, ranks, "py:tests.trainer.users_code.unscaled")
for step in (1, 2):  # the logit scale gets no gradient from this loss
    stepper.step(micro_batches(ranks, 1), step)

if ranks.size == 2:  # compiled, and cut into chunks as a large model is
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES, replicated.chunk_bytes = 4000, lambda task: 60_000
    stepper = make_stepper(model, ranks, compile=True, activation_checkpointing=True)
    with torch.compiler.set_stance(force_backend="aot_eager" if device == "cpu" else None):
        measure(stepper, "clip", 1, "compiled")
    assert counters["aot_autograd"]["total"] >= counters["stats"]["unique_graphs"] + 2

stepper = make_stepper(model, ranks, bf16_gradients=True)
stepper.backward(micro_batches(ranks, 1), 1)
rounded = gradients(stepper)

in_bf16 = []
for fsdp in sorted({False, ranks.size > 1}):
    stepper = make_stepper(model, ranks, precision="bf16", fsdp=fsdp)
    gathered = []
    stepper.task.encoder.net.transformer.resblocks[0].mlp.c_fc.register_forward_hook(
        lambda layer, *_, gathered=gathered: gathered.append((layer.weight.dtype, layer.bias.dtype))
    )
    stepper.backward(micro_batches(ranks, 1), 1)
    assert gathered == [(torch.bfloat16 if fsdp else torch.float32, torch.float32)]
    in_bf16.append(gradients(stepper))

# One rank's bad batch must make every rank skip.
stepper = make_stepper(model, ranks)
before = {name: tensor.clone() for name, tensor in stepper.state.trained.items()}
batches = micro_batches(ranks, 1)
batches[0].media[0, 0, 0, 0] = torch.nan if ranks.rank == ranks.size - 1 else 0
stepper.step(batches, 1)
skipped = ranks.gather(all(tensor.equal(before[name]) for name, tensor in stepper.state.trained.items()))
faults = shared_update.faults(model, ranks) if ranks.size > 1 else {}
if ranks.is_first:
    torch.save((results, skipped, rounded, in_bf16, faults), output)
ranks.sum([0])
leave(0)
