"""What the loader's Python costs the trainer's process for each batch, on the counting CUDA runtime.

The reader process, the header check, the hand-over to DALI and the copies to the device are the real ones. Only the
decoding, which needs a card and no Python, is left out.
"""

import itertools
import json
import subprocess
import sys
import threading
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import null_cuda
from benchmarks.harness.bench import Bench, Result
from benchmarks.null_cuda import inside
from dali_pipe import Dataset, ImageTransform, Loader
from dali_pipe.base.processes import tune_allocator
from dali_pipe.feed.packing import ROW_TOKENS, RowPacker
from trainer.models.open_clip.files import clip_tokenizer
from trainer.runtime.garbage import making_lasting_objects

_BATCH, _WARM_UP, _ROUND = 512, 10, 200  # the kernel tells user from system time by sampling, so a round is long


def measure_loader(bench: Bench) -> Result:
    """The user time of the threads that run Python, which bounds how long they keep the step from the interpreter lock.

    Their system time, mostly the copy out of the reader's socket, is spent without the lock. It is in the details.
    """
    if missing := null_cuda.missing_requirement():
        raise ImportError(f"needs {missing}")
    import nvidia.dali  # noqa: F401  # its absence must be an ImportError here, and not the child's failure

    arguments = [bench.shards(256, 4 * _BATCH), bench.scratch / "index", bench.rounds * _ROUND]
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    child = subprocess.run(command, env=null_cuda.environment(), capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"the loader ended early:\n{child.stderr[-3000:]}")
    user, system = json.loads(child.stdout)
    name = f"host time for the loader's batch of {_BATCH} (no GPU)"
    return Result(name, "ms", user, details={"system_ms": system}, lower_is_better=True)


def _leave_out_decoding() -> None:
    from nvidia.dali import fn, types

    from dali_pipe.loading import decoder
    from dali_pipe.media import image_graph

    def one_pixel(transform: ImageTransform, encoded: Any, *options: Any) -> Any:
        inputs = encoded.shape(dtype=types.INT32), *(fn.external_source(name=f"crop_{n}") for n in ("start", "shape"))
        return fn.reshape(fn.cat(*inputs), shape=[1, 1, -1])

    def on_the_cpu(transform: Any, batch_size: int, train: bool, device: torch.device, *rest: Any) -> Any:
        return define(transform, batch_size, train, torch.device("cpu"), *rest)

    define = decoder.define_pipeline
    vars(decoder)["define_pipeline"], vars(image_graph)["define_image_graph"] = on_the_cpu, one_pixel


def _python_seconds() -> np.ndarray:
    """User and system time so far. DALI's own threads are not Python's."""
    ours = {thread.native_id for thread in threading.enumerate()}
    return np.sum(
        [(thread.user_time, thread.system_time) for thread in psutil.Process().threads() if thread.id in ours], axis=0
    )


def _time_batches(shards: str, index: str, count: int) -> list[float]:
    tune_allocator()
    inside.take_over()
    _leave_out_decoding()
    dataset, packer = Dataset(shards, clip_tokenizer(), index_dir=index), RowPacker(ROW_TOKENS, only_grows=True)
    batches = iter(Loader(dataset, _BATCH, device="cuda", packer=packer, normalize=False))
    with making_lasting_objects():
        list(itertools.islice(batches, _WARM_UP))
    before = _python_seconds()
    for _ in itertools.islice(batches, count):
        pass
    return (1000 * (_python_seconds() - before) / count).tolist()


if __name__ == "__main__":
    print(json.dumps(_time_batches(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
