"""What a whole job needs on the counting CUDA runtime, where there is no NCCL, no GPU decoding and no true value."""

import threading

import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the backend

from benchmarks.null_cuda import inside
from dali_pipe.loading import decoder
from trainer.features import cache
from trainer.jobs import teacher
from trainer.models.rwkv import wkv
from trainer.store import checkpoint_writer

decoder_streams = set()


def _feed_the_device_from_dalis_cpu_graph():
    define, decode = decoder.define_pipeline, decoder.Decoder.decode

    def on_the_cpu(transform, batch_size, train, device, *rest):
        return define(transform, batch_size, train, torch.device("cpu"), *rest)

    def free_to_wait(self, batch):
        assert threading.current_thread() is not threading.main_thread()
        inside.let_this_thread_wait()  # a decoder's thread waits for its own stream
        decoder_streams.add(self._stream)
        return decode(self, batch)

    decoder.define_pipeline, decoder.Decoder.decode = on_the_cpu, free_to_wait


def _exchange_nothing_between_devices():
    """The hosts' votes still go over gloo, between real processes."""
    join = dist.init_process_group

    def without_nccl(backend, device_id=None, **options):
        assert backend == "nccl"
        join("fake", **options)

    dist.init_process_group = without_nccl


def _read_harmless_values():
    """The reads still happen, and count as waits. Flags come back true, whole numbers 0, and other numbers 1."""

    def harmless(read):
        def replaced(tensor):
            value = read(tensor)
            if not tensor.is_cuda:
                return value
            is_whole = not (tensor.is_floating_point() or tensor.dtype == torch.bool)
            return read(torch.full(tensor.shape, not is_whole, dtype=tensor.dtype, device="cpu"))

        return replaced

    torch.Tensor.item, torch.Tensor.tolist = harmless(torch.Tensor.item), harmless(torch.Tensor.tolist)
    write = checkpoint_writer.CheckpointWriter._write

    def write_finite(self, *arguments):
        for tensor in (tensor for file in self._snapshot.values() for tensor in file.values()):
            np.nan_to_num(tensor.numpy(), copy=False)
        write(self, *arguments)

    checkpoint_writer.CheckpointWriter._write = write_finite
    cache.FeatureCache._checked = lambda self, rows: np.ones_like(rows)
    cache.weights_digest = teacher.weights_digest = lambda weights: "junk"
    wkv.checked = lambda load, device, head_size: load()


def install():
    inside.take_over()
    _feed_the_device_from_dalis_cpu_graph()
    _exchange_nothing_between_devices()
    _read_harmless_values()
