"""daliclip doctor: does this machine have what training needs?"""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

from dali_pipe import Dataset, ImageTransform, Loader
from dali_pipe.storage.cache import Cache
from launch.commands.training_graph import Trial, try_training_graph
from launch.parsing.settings import DoctorSettings
from trainer.jobs.step_check import TOLERANCE, compiled_gradient_error
from trainer.models.open_clip.files import clip_tokenizer
from trainer.runtime.driver import driver_version, sign_of_a_gpu, why_torch_sees_no_gpu
from trainer.runtime.outcome import DONE, NEEDS_ATTENTION
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.runtime.toolchain import check_toolchain

_DALI_BUILD = "Install the DALI build for this driver: nvidia-dali-cuda120, or nvidia-dali-cuda130 in its place."
_JPEGS = 256
_WITH_JPEG_HARDWARE = {(8, 0), (9, 0), (10, 0), (10, 3)}  # A100 and A30, Hopper, and Blackwell's data-centre cards


class _Absent(Exception):
    """Nothing is broken, but there is nothing to check."""


def _driver(ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        if sign := sign_of_a_gpu():
            raise RuntimeError(f"{sign}, but torch sees no GPU. {why_torch_sees_no_gpu()}")
        raise _Absent("no NVIDIA card is visible, so training will run on the CPU")
    cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(ranks.device)}"
    return f"{driver_version() or 'no nvidia-smi'}, {cards}, torch for CUDA {torch.version.cuda}"


def _compiler(ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        raise _Absent("no GPU")
    return f"{check_toolchain(ranks.device)} finds Python's headers"


def _decode(device: torch.device) -> tuple[np.ndarray, np.ndarray]:
    """A JPEG through the real loader, and through Pillow, in grey levels."""
    from trainer.export.check import probe_image  # imports DALI, whose absence is a finding

    transform = ImageTransform(64, mean=(0, 0, 0), std=(1 / 255,) * 3, resize_mode="squash")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "images" / "probe.jpg"
        path.parent.mkdir()
        probe_image().save(path, quality=95)
        dataset = Dataset(path.parent, clip_tokenizer(), index_dir=folder)
        (batch,) = Loader(dataset, 1, transform, train=False, device=device)
        expected = Image.open(path).resize((64, 64), Image.Resampling.BICUBIC)
    return batch.media[0].permute(1, 2, 0).cpu().numpy(), np.asarray(expected)


def _agreement(first: np.ndarray, second: np.ndarray, peer: str) -> str:
    difference = float(np.abs(first - second).mean())
    if not difference < 2:
        raise RuntimeError(f"pixels differ from {peer} by {difference:.1f} grey levels")
    return f"within {difference:.2f} grey levels of {peer}"


def _cpu_decoding(ranks: Ranks) -> str:
    import nvidia.dali

    return f"DALI {nvidia.dali.__version__}, {_agreement(*_decode(torch.device('cpu')), 'Pillow')}"


def _gpu_decoding(ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        raise _Absent("no GPU")
    return _agreement(_decode(ranks.device)[0], _decode(torch.device("cpu"))[0], "the CPU")


def compare_training_graph(device: torch.device, threads: int, count: int) -> str:
    cpu, on_device = (try_training_graph(where, threads, count) for where in (torch.device("cpu"), device))
    worst = np.abs(on_device.pixels - cpu.pixels).mean(axis=(1, 2, 3)).argmax()
    figures = (
        f"{_agreement(on_device.pixels[worst], cpu.pixels[worst], 'the CPU')}; one pipeline does "
        f"{on_device.images_per_second:,.0f} images/s, against {cpu.images_per_second:,.0f} on {threads} CPU thread(s)"
    )
    if on_device.decoded_on_cpu:
        raise RuntimeError(f"{on_device.decoded_on_cpu} of {count} JPEGs were decoded on the CPU; {figures}")
    if cpu.decoded_on_cpu < count:
        return f"{figures}; this DALI does not say who decodes, so a fall-back to the CPU would not show"
    return f"none of {count} JPEGs fell back to the CPU; {figures}"


def _gpu_training_graph(ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        raise _Absent("no GPU")
    return compare_training_graph(ranks.device, ranks.cores, _JPEGS)


def judge_jpeg_hardware(trial: Trial, capability: tuple[int, int]) -> str:
    count = len(trial.pixels)
    if trial.decoded_by_hardware:
        return f"the hardware decoder took {trial.decoded_by_hardware} of {count} JPEGs"
    finding = f"no hardware decoder took any of {count} JPEGs, so decoding costs the cores and the GPU's own time"
    if capability in _WITH_JPEG_HARDWARE:
        raise RuntimeError(f"this kind of card has one, but {finding}")
    raise _Absent(f"{finding}. Many cards have none")


def _jpeg_hardware(ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        raise _Absent("no GPU")
    trial = try_training_graph(ranks.device, ranks.cores, _JPEGS)
    return judge_jpeg_hardware(trial, torch.cuda.get_device_capability(ranks.device))


def _compiled_step(ranks: Ranks) -> str:
    if ranks.device.type != "cuda":
        raise _Absent("no GPU")
    error, weight = compiled_gradient_error(ranks.device)
    if not error < TOLERANCE:
        raise RuntimeError(f"the gradient of {weight} differs from the plain float32 step's by {error:.0%}")
    return f"with CUDA graphs, every gradient is within {error:.1%} of the plain float32 step's"


def _cache(ranks: Ranks) -> str:
    folder = Cache.at(None).folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return f"{folder} is writable, {shutil.disk_usage(folder).free / 2**30:,.0f} GB free"


def _collectives(ranks: Ranks) -> str:
    if ranks.size == 1:
        raise _Absent("one rank; use --nproc, or run this under srun or torchrun")
    seconds = 0.0
    for _ in range(3):
        values = torch.full((1 << 24,), ranks.rank + 1.0, device=ranks.device)
        started = time.perf_counter()
        dist.all_reduce(values)
        if not (values == ranks.size * (ranks.size + 1) / 2).all():
            raise RuntimeError("all-reduce gave a wrong sum")
        seconds = time.perf_counter() - started
    return f"{dist.get_backend()} on {ranks.size} ranks sums 64 MB in {1000 * seconds:.1f} ms"


_CHECKS: list[tuple[str, Callable[[Ranks], str], str]] = [
    ("driver", _driver, "Until then, only --device cpu trains here."),
    ("C compiler", _compiler, "Without one, training is slower and RWKV's kernel is off."),
    ("CPU decoding", _cpu_decoding, _DALI_BUILD),
    ("GPU decoding", _gpu_decoding, f"{_DALI_BUILD} If pixels differ, try --hardware-decoder-share 0."),
    ("GPU crops", _gpu_training_graph, f"{_DALI_BUILD} DALI_NVIMGCODEC_LOG_LEVEL=4 shows why a decoder refuses."),
    (
        "JPEG hardware",
        _jpeg_hardware,
        "It needs the driver's libnvcuvid: in a container, add video to NVIDIA_DRIVER_CAPABILITIES. "
        "A small MIG slice has none.",
    ),
    ("compiled step", _compiled_step, "Train with --no-compile, and please report the card and torch's version."),
    ("index cache", _cache, "Point DALICLIP_INDEX_DIR at a folder that you can write to."),
    (
        "collectives",
        _collectives,
        "Run with NCCL_DEBUG=INFO, and name the network in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
    ),
]


def run_doctor(settings: DoctorSettings) -> int:
    ranks, status = join_ranks(settings.device), DONE
    for name, check, advice in _CHECKS:
        try:
            result = "ok", check(ranks)
        except _Absent as reason:
            result = "-", str(reason)
        except Exception as error:
            result = "FAILED", f"on rank {ranks.rank}: {str(error).strip() or repr(error)}\n{advice}"
        verdict, text = min(ranks.gather(result), key=lambda verdict: verdict[0] != "FAILED")
        status = NEEDS_ATTENTION if verdict == "FAILED" else status
        if ranks.is_first:
            print(f"{name:<14}{verdict:<8}{text}", flush=True)
    return status
