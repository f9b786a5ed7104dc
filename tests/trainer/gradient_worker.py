"""Run under torchrun: saves the raw gradients of every loss, with and without accumulation, under DDP and FSDP."""

import itertools
import sys

import torch

from launch.exits import leave
from tests.trainer.reference import gradients, make_stepper, micro_batches
from trainer import losses
from trainer.ranks import join_ranks

model, device, output = sys.argv[1:]
ranks = join_ranks(device)
losses.TILE_ELEMENTS[device] = 24  # several ragged tiles
results = {}
for loss, count, fsdp in itertools.product(["clip", "siglip", "multi-positive"], [1, 2], {False, ranks.size > 1}):
    stepper = make_stepper(model, ranks, loss, fsdp=fsdp)
    value = stepper.backward(micro_batches(ranks, count), 1).item()
    norm = stepper.parallel.gradient_norm(stepper._pairs()).item()
    results[loss, count, fsdp] = ranks.sum([value])[0] / ranks.size, norm, gradients(stepper)

stepper = make_stepper(model, ranks, bf16_gradients=True)
stepper.backward(micro_batches(ranks, 1), 1)
rounded = gradients(stepper)

# One rank's bad batch must make every rank skip.
stepper = make_stepper(model, ranks)
before = {name: tensor.clone() for name, tensor in stepper.trained.items()}
batches = micro_batches(ranks, 1)
batches[0].media[0, 0, 0, 0] = torch.nan if ranks.rank == ranks.size - 1 else 0
stepper.step(batches, 1)
skipped = ranks.gather(all(tensor.equal(before[name]) for name, tensor in stepper.trained.items()))
if ranks.is_first:
    torch.save((results, skipped, rounded), output)
ranks.sum([0])
leave(0)
