"""Telling whether a GPU waits for its host, from the work that it has left once the host has queued a step."""

import time

import torch

from trainer.settings.config import TrainConfig

# A GPU that is the limit falls behind by a launch queue's worth of kernels: tens of milliseconds, or most of a short
# pass. One that keeps up has only the optimizer's kernels left.
_LONGEST_TAIL_SECONDS, _LONGEST_TAIL_SHARE = 0.01, 0.15


def drain(device: torch.device) -> float:
    """Wait for the work that is queued, and return the seconds that this took."""
    started = time.perf_counter()
    torch.cuda.current_stream(device).synchronize()
    return time.perf_counter() - started


def is_host_the_limit(backlog_seconds: float, micro_batch_seconds: float) -> bool:
    return backlog_seconds < min(_LONGEST_TAIL_SECONDS, _LONGEST_TAIL_SHARE * micro_batch_seconds)


def host_advice(config: TrainConfig) -> str:
    if config.fsdp:
        return "Try a larger --batch-size, or --cuda-graphs in place of --fsdp."
    if config.compile is False:
        return "Try --compile with --cuda-graphs, or a larger --batch-size."
    if config.cuda_graphs:
        return "--cuda-graphs is on already, so try a larger --batch-size."
    return "Try --cuda-graphs, or a larger --batch-size."
