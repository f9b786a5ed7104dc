"""The ranks that divide one optimizer's work and state between them."""

import functools
import itertools
import math
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer.runtime.ranks import Ranks

_FOREVER = timedelta(days=7)  # the watchdog keeps the deadlines


@dataclass(frozen=True)
class ShardGroup:
    """Consecutive ranks. The job's other groups, its replicas, hold the same shards and do the same work."""

    index: int = 0  # of this rank within the group
    size: int = 1
    first_rank: int = 0
    within: Any = None  # its process group; None is the whole job's
    across: Any = None  # the process group of the ranks that hold this rank's shard, if there are replicas


def whole_job(ranks: Ranks) -> ShardGroup:
    return ShardGroup(ranks.rank, ranks.size)


def ranks_per_node(ranks: Ranks) -> int:
    """Where nodes differ, the most ranks that divide each of them evenly."""
    runs = [len(list(run)) for _, run in itertools.groupby(rank_device.host for rank_device in ranks.devices)]
    return math.gcd(*runs) if runs else ranks.size


def this_node(ranks: Ranks) -> ShardGroup:
    """All ranks must call. The next step waits for the gathered weights, so those never cross the network."""
    size = ranks_per_node(ranks)
    if size == ranks.size:
        return whole_job(ranks)
    index = ranks.rank % size
    return ShardGroup(index, size, ranks.rank - index, *_process_groups(dist.group.WORLD, size))


@functools.cache
def _process_groups(world: Any, size: int) -> tuple[Any, Any]:
    nodes = [list(range(first, first + size)) for first in range(0, world.size(), size)]
    within, _ = dist.new_subgroups_by_enumeration(nodes, _FOREVER)
    across, _ = dist.new_subgroups_by_enumeration([list(alike) for alike in zip(*nodes, strict=True)], _FOREVER)
    return within, across
