"""The WKV operator beside the token-by-token scan, and its share of an RWKV-CLIP step."""

import statistics
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness.bench import Bench, Result, alternate
from benchmarks.harness.sides import in_fresh_process
from benchmarks.speed.memory import time_and_peak
from trainer.jobs.assembly import assemble
from trainer.models.rwkv.wkv import Wkv, choose_wkv, chunked_wkv
from trainer.runtime.ranks import join_ranks
from trainer.settings.config import TrainConfig


def scan(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> Tensor:
    """The definition: a state of keys by values, carried over the tokens once in each direction."""
    tokens = list(
        zip(
            *(x.unbind(1) for x in (r[..., None, :], k[..., None], v[..., None, :], (-w.exp()).exp()[..., None])),
            strict=True,
        )
    )
    y = (r * u * k).sum(-1, keepdim=True) * v
    for direction in (1, -1):
        state, outputs = r.new_zeros(len(r), *u.shape, u.shape[1]), []
        for receptance, key, value, decay in tokens[::direction]:
            outputs.append((receptance @ state)[..., 0, :])
            state = torch.addcmul(decay * state, key, value)
        y = y + torch.stack(outputs[::direction], 1)
    return y


def _pass(bench: Bench, operator: Wkv, batch: int, tokens: int, heads: int, size: int) -> tuple[float, float]:
    def work(count: int = batch) -> None:
        r, k, v, w = (x[:count].detach().requires_grad_() for x in inputs)
        operator(r, k, v, w, u).backward(inputs[0][:count])

    inputs = torch.randn(4, batch, tokens, heads, size, device=bench.device)
    inputs[3] -= 3
    u = torch.randn(heads, size, device=bench.device, requires_grad=True)
    work(1)
    return time_and_peak(bench, work)


def _named_pass(bench: Bench, name: str) -> tuple[float, float]:
    if name == "kernel":
        from trainer.models.rwkv.wkv.kernel import triton_wkv

        return _pass(bench, triton_wkv, 16, 196, 8, 80)
    return _pass(bench, scan if name == "scan" else chunked_wkv, 16, 196, 8, 80)


def measure_wkv(bench: Bench) -> Iterator[Result]:
    names = ["chunked", *["kernel"] * bench.on_gpu]
    turns = alternate(
        {name: lambda name=name: in_fresh_process(_named_pass, bench, name) for name in ("scan", *names)}, bench.rounds
    )  # type: ignore[misc]
    for name in names:
        for at, (what, unit) in enumerate((("time", "s"), ("memory", "MB"))):
            ours, peer = (statistics.median(values[at] for values in turns[side]) for side in (name, "scan"))  # type: ignore[index]
            yield Result(
                f"WKV ({name}) {what}, 16 x 196 tokens, against the scan", unit, ours, peer, lower_is_better=True
            )

    size, ranks = 128 if bench.on_gpu else 16, join_ranks(bench.device)
    config = TrainConfig(
        model="RWKV-CLIP-B-32",
        train_data=("synthetic",),
        output=str(bench.scratch / "none"),
        steps=99,
        batch_size=size,
        compile=bench.we_compile,
    )
    run = assemble(config, ranks)
    batches = [next(run.data.batches(0))]
    bench.seconds(lambda: run.stepper.step(batches, 1))

    def operators() -> float:
        towers = ((12, 49, 8, 80), (6, 77, 10, 64))
        return sum(
            layers * _pass(bench, choose_wkv(ranks.device, shape[2]), size, *shape)[0] for layers, *shape in towers
        )

    times = alternate(
        {"wkv": operators, "step": lambda: bench.seconds(lambda: run.stepper.step(batches, 1))}, bench.rounds
    )
    wkv, step = (statistics.median(values) for values in times.values())
    yield Result(
        "WKV's share of an RWKV-CLIP-B-32 step", "%", 100 * wkv / step, details={"batch": size, "step_seconds": step}
    )
