"""Which host, device and cores each rank has, and whether they go together."""

import os
import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import usable_cores
from trainer.runtime.dist_env import DistEnv
from trainer.runtime.driver import sign_of_a_gpu, why_torch_sees_no_gpu


class RankDevice(NamedTuple):
    host: str
    mask: int  # a bit for each core that the rank may run on
    device: str = "cpu"
    card: str = ""
    uuid: str = ""
    visible_gpus: int = 0
    problem: str = ""


def claim_device(wanted: str, place: DistEnv) -> RankDevice:
    """A problem is kept for `check_devices`, so that all ranks learn of it and none is left waiting."""
    rank_device = RankDevice(socket.gethostname(), sum(1 << core for core in os.sched_getaffinity(0)))
    try:
        device = choose_device(wanted, place.local_rank, place.local_size)
    except InputError as error:
        return rank_device._replace(problem=str(error))
    if device.type == "cpu":
        return rank_device
    card = torch.cuda.get_device_properties(device)
    (major, minor), built_for = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if not has_kernels(major, minor, built_for):
        return rank_device._replace(
            problem=f"torch {torch.__version__} has no kernels for the {card.name} (sm_{major}{minor}), only for "
            f"{' '.join(built_for)}. Install a build of torch for this card, or use --device cpu."
        )
    uuid = str(card.uuid)
    if not uuid.strip("0-"):  # the runtime has none to give
        uuid = f"{device.index} of {os.environ.get('CUDA_VISIBLE_DEVICES', 'all')}"
    return rank_device._replace(device=str(device), card=card.name, uuid=uuid, visible_gpus=torch.cuda.device_count())


def choose_device(wanted: str, local_rank: int, local_size: int) -> torch.device:
    """`wanted` is a value of --device, or "any", which settles for the CPU where "auto" would refuse to."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if not count:
        if wanted == "cuda":
            raise InputError(f"--device cuda: torch sees no GPU. {why_torch_sees_no_gpu()}")
        if wanted == "auto" and (sign := sign_of_a_gpu()):
            raise InputError(f"{sign}, but torch sees no GPU. {why_torch_sees_no_gpu()} For the CPU, use --device cpu.")
        return torch.device("cpu")
    if local_size > count and not os.environ.get("DALICLIP_OWN_GPU"):
        raise InputError(f"{local_size} processes on this node need as many GPUs, but {count} are visible")
    device = torch.device("cuda", local_rank % count)
    torch.cuda.set_device(device)
    return device


def has_kernels(major: int, minor: int, built_for: Sequence[str]) -> bool:
    """Machine code (sm_) runs on later cards of its major version, and PTX (compute_) on all later cards."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(built_for))
    return not targets or any(
        (major, minor) == (int(first), int(second))
        if suffix == "a"
        else (major, minor) >= (int(first), int(second)) and (major == int(first) or (kind, suffix) == ("compute", ""))
        for kind, first, second, suffix in targets
    )


def check_devices(devices: Sequence[RankDevice]) -> None:
    """NCCL would hang on these, or fail with a bare error code."""
    for rank, rank_device in enumerate(devices):
        if rank_device.problem:
            is_common = all(other.problem == rank_device.problem for other in devices)
            raise InputError(
                rank_device.problem if is_common else f"rank {rank} on {rank_device.host}: {rank_device.problem}"
            )
    without_gpu = [rank for rank, rank_device in enumerate(devices) if not rank_device.uuid]
    if 0 < len(without_gpu) < len(devices):
        raise InputError(
            f"rank {without_gpu[0]} on {devices[without_gpu[0]].host} sees no GPU, but other ranks do. Start one task "
            "for each GPU, and run `daliclip doctor` on that node."
        )
    owners: dict[tuple[str, str], int] = {}
    for rank, rank_device in enumerate(devices):
        if rank_device.uuid and (owner := owners.setdefault((rank_device.host, rank_device.uuid), rank)) != rank:
            neighbours = [other.uuid for other in devices if other.host == rank_device.host]
            raise InputError(
                f"ranks {owner} and {rank} would share a GPU: {rank_device.host} has {len(neighbours)} ranks on "
                f"{len(set(neighbours))} GPU(s). Start one task for each GPU (srun --ntasks-per-node), and check "
                "CUDA_VISIBLE_DEVICES and LOCAL_RANK."
            )


def hide_gpus_from_each_other(devices: Sequence[RankDevice]) -> bool:
    hosts = [rank_device.host for rank_device in devices]
    return any(0 < rank_device.visible_gpus < hosts.count(rank_device.host) for rank_device in devices)


def share_of_cores(local: RankDevice, devices: Sequence[RankDevice], place: DistEnv) -> int:
    """Cores are divided only among the ranks that may run on them: a launcher may have bound each to its own."""
    if place.cores:
        return min(place.cores, usable_cores())
    apart = sum(rank_device.host == local.host and not rank_device.mask & local.mask for rank_device in devices)
    return usable_cores(max(1, place.local_size - apart), place.local_size)


def describe_devices(devices: Sequence[RankDevice]) -> str:
    """A line for each host."""
    by_host = defaultdict(list)
    for rank, rank_device in enumerate(devices):
        by_host[rank_device.host].append(
            f"rank {rank} has {rank_device.device}"
            + (f" ({rank_device.card}, {rank_device.uuid[:8]})" if rank_device.card else "")
        )
    return "\n".join(f"devices on {host}: {', '.join(ranks)}" for host, ranks in by_host.items())
