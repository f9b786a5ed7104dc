"""Running encoded batches through DALI, and surviving the samples that it fails on."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from dali_pipe.base.device import to_device
from dali_pipe.base.errors import StorageError
from dali_pipe.feed.feed import EncodedBatch, FeedPlan, describe_rescue
from dali_pipe.feed.layout import Layout
from dali_pipe.loading.batch import Batch, packing_to_device
from dali_pipe.loading.pipelines import Inputs, Pipelines, Rejected
from dali_pipe.media.header_check import Bytes
from dali_pipe.media.transform import Transform


def define_pipeline(
    transform: Transform,
    batch_size: int,
    train: bool,
    device: torch.device,
    threads: int,
    hardware_share: float,
    normalize: bool = True,
) -> Pipeline:
    on_gpu = device.type == "cuda"
    # One batch at a time, so that a failure is known to be this batch's. The loader overlaps several decoders.
    pipeline = Pipeline(batch_size, threads, device.index if on_gpu else None, prefetch_queue_depth=1)
    with pipeline:
        # A copy would be made under the interpreter lock. Where a GPU needs pinned files, DALI's threads make them.
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1, no_copy=True)
        tokens = fn.external_source(name="tokens", dtype=types.INT64, ndim=1)
        media = transform.define_graph(encoded, on_gpu, train, hardware_share, normalize)
        pipeline.set_outputs(*([media.gpu(), tokens.gpu()] if on_gpu else [media, tokens]))
    return pipeline


def _joined(parts: list[tuple[Any, ...]], device: torch.device) -> list[torch.Tensor]:
    """Media and tokens. On a GPU they are copied, so `parts` must live until the stream has done that."""
    joined = []
    for outputs in zip(*parts, strict=True):
        tensors = [torch.from_dlpack(output.as_tensor()) for output in outputs]
        if device.type == "cuda":  # torch's allocator knows when the training stream is done with memory; DALI's not
            tensors = [tensor.to(device, copy=True, non_blocking=True) for tensor in tensors]
        joined.append(torch.cat(tensors) if len(tensors) > 1 else tensors[0])
    return joined


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all decoders: torch keeps freed memory for the stream that used it, so each new one reserves more."""
    return torch.cuda.Stream(device)


def _check_progress(culprits: set[int], distrusted: frozenset[int]) -> None:
    if culprits <= distrusted:
        raise StorageError("DALI fails even on a sample that was decoded for it and stored plainly")


def decode_checked(transform: Transform, checked: Sequence[tuple[Bytes, int, int]], threads: int = 1) -> Any:
    """A few samples that are already in memory, as evaluation would see them, on the CPU. Raises `Unusable`."""
    cpu, samples = torch.device("cpu"), list(checked)
    pipelines = Pipelines(transform, False, lambda: define_pipeline(transform, len(samples), False, cpu, threads, 0))
    distrusted: frozenset[int] = frozenset()
    while True:
        inputs = Inputs.of_checked(transform, samples, train=False)
        try:
            return transform.finish(_joined(pipelines.run(inputs), cpu)[0].clone(), inputs.parameters)
        except Rejected as rejected:
            _check_progress(set(rejected.rows), distrusted)
            distrusted |= set(rejected.rows)
            for row in rejected.rows:
                samples[row] = transform.check(samples[row][0], distrust=True)


class Decoder:
    """Decodes batches, for one thread. `redraw` makes a batch again with some of its slots distrusted."""

    def __init__(
        self,
        plan: FeedPlan,
        device: torch.device,
        threads: int,
        hardware_share: float,
        redraw: Callable[[int, frozenset[int]], EncodedBatch],
        normalize: bool = True,
    ) -> None:
        self._plan, self._device, self._redraw = plan, device, redraw
        transform, train = plan.transform, plan.is_augmented
        self._pipelines = Pipelines(
            transform,
            train,
            lambda: define_pipeline(
                transform, plan.batch_size * plan.layout.media, train, device, threads, hardware_share, normalize
            ),
        )
        self._stream = _side_stream(device) if device.type == "cuda" else None

    def decode(self, batch: EncodedBatch) -> Batch:
        """The batch, complete on the device: any stream may read it."""
        failed: dict[int, int] = {}  # the sample that DALI failed on, by slot
        while True:
            try:
                tokens = batch.tokens[batch.encoded_rows % len(batch.tokens)]
                parts = self._pipelines.run(Inputs(batch.encoded, batch.extents, tokens, batch.parameters))
                break
            except Rejected as rejected:
                rows = batch.encoded_rows[rejected.rows]
                culprits = {batch.slots[row]: int(batch.samples[row % len(batch.samples)]) for row in rows}
            _check_progress(set(culprits), frozenset(failed))
            failed |= culprits
            packing, batch = batch.packing, self._redraw(batch.number, frozenset(failed))
            if packing and self._plan.packer:  # a replacement has another caption, and should bring no new shape
                batch.packing = copy.copy(self._plan.packer)(batch.lengths, len(packing.captions))
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            result = self._to_torch(batch, parts)
        if self._stream:
            # Only this thread waits. DALI may reuse its buffers once `parts` is dropped, so the copies must be done.
            self._stream.synchronize()
        if failed:
            kept = failed.items() & set(zip(batch.slots, batch.samples.tolist(), strict=False))
            result.rescued = [describe_rescue(self._plan.dataset, sample) for _, sample in sorted(kept)]
        return result

    def _to_torch(self, batch: EncodedBatch, parts: list[tuple[Any, ...]]) -> Batch:
        device = self._device
        media: Any = torch.empty(0, device=device)
        if parts:
            media, tokens = _joined(parts, device)
            media = self._plan.transform.finish(media, batch.parameters)
        if batch.ready or not parts or self._plan.layout != Layout():
            tokens = to_device(batch.tokens, device)
        if batch.ready:
            ready = to_device(np.stack(list(batch.ready.values())), device)
            rows = np.argsort([*batch.encoded_rows, *batch.ready])
            media = torch.cat([media, ready])[to_device(rows, device)] if parts else ready
        ids = to_device(batch.identities, device)
        packing = packing_to_device(batch.packing, device) if batch.packing else None
        arrays = {name: to_device(rows, device) for name, rows in batch.arrays.items()}
        rest = batch.samples, batch.info, batch.bad, packing
        return Batch(
            media,
            tokens,
            batch.lengths,
            ids[0],
            *rest,
            arrays=arrays,
            identities=ids[1:],
            bad_negatives=batch.bad_negatives,
        )
