"""Running encoded batches through DALI, and surviving the samples that it fails on."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from dali_pipe.batch import Batch, packing_to_device, to_device
from dali_pipe.errors import is_out_of_memory
from dali_pipe.feed import EncodedBatch, FeedPlan
from dali_pipe.screening import Bytes
from dali_pipe.transform import Transform


def define_pipeline(
    transform: Transform, batch_size: int, train: bool, device: torch.device, threads: int, hardware_share: float
) -> Pipeline:
    on_gpu = device.type == "cuda"
    # One batch at a time, so that a failure is known to be this batch's. The loader overlaps several decoders.
    pipeline = Pipeline(batch_size, threads, device.index if on_gpu else None, prefetch_queue_depth=1)
    with pipeline:
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1, no_copy=not on_gpu)
        tokens = fn.external_source(name="tokens", dtype=types.INT64, ndim=1)
        media = transform.define_graph(encoded, on_gpu, train, hardware_share)
        pipeline.set_outputs(*([media.gpu(), tokens.gpu()] if on_gpu else [media, tokens]))
    return pipeline


def _graph_inputs(parameters: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: values for name, values in parameters.items() if not name.startswith("_")}


def decode_screened(transform: Transform, screened: Sequence[tuple[Bytes, int, int]], threads: int = 1) -> Any:
    """A few samples that are already in memory, as evaluation would see them, on the CPU."""
    parameters = transform.parameters(np.array([item[1:] for item in screened]), None)
    pipeline = define_pipeline(transform, len(screened), False, torch.device("cpu"), threads, 0)
    encoded = [np.frombuffer(item[0], np.uint8) for item in screened]
    media, _ = pipeline.run(encoded=encoded, tokens=np.zeros((len(screened), 1), np.int64), **_graph_inputs(parameters))
    return transform.finish(torch.from_dlpack(media.as_tensor()).clone(), parameters)


class Decoder:
    """One DALI pipeline, for one thread. `redraw` makes a batch again with some of its slots distrusted."""

    def __init__(
        self,
        plan: FeedPlan,
        device: torch.device,
        threads: int,
        hardware_share: float,
        redraw: Callable[[int, frozenset[int]], EncodedBatch],
    ) -> None:
        self._plan, self._device, self._redraw = plan, device, redraw
        train = plan.order is not None and plan.augment
        self._define = lambda: define_pipeline(plan.transform, plan.batch_size, train, device, threads, hardware_share)
        self._pipeline: Pipeline | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def decode(self, batch: EncodedBatch) -> Batch:
        """The batch, complete on the device: any stream may read it."""
        distrusted: frozenset[int] = frozenset()
        while True:
            everything = np.arange(len(batch.encoded_rows))
            if len(everything) and self._pipeline is None:
                # A missing driver or library shows here, where no sample gets the blame.
                self._pipeline = self._define()
                self._pipeline.build()
            try:
                outputs = self._run(batch, everything) if len(everything) else ()
                break
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                culprits = {batch.slots[batch.encoded_rows[at]] for at in self._failing(batch, everything)}
                if culprits <= distrusted:  # not the samples' fault
                    raise
                distrusted |= culprits
                packing, batch = batch.packing, self._redraw(batch.number, distrusted)
                if packing and self._plan.packer:  # a replacement has another caption, and should bring no new shape
                    batch.packing = copy.copy(self._plan.packer)(batch.lengths, len(packing.captions))
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            result = self._to_torch(batch, outputs)
        if self._stream:
            # Only this thread waits. DALI may reuse its buffers once `outputs` is dropped, so the copies must be done.
            self._stream.synchronize()
        return result

    def _run(self, batch: EncodedBatch, chosen: np.ndarray) -> tuple[Any, ...]:
        pipeline, self._pipeline = self._pipeline or self._define(), None  # a failure leaves a pipeline unusable
        outputs = pipeline.run(
            encoded=[np.frombuffer(batch.encoded[at], np.uint8) for at in chosen.tolist()],
            tokens=batch.tokens[batch.encoded_rows[chosen]],
            **{name: values[chosen] for name, values in _graph_inputs(batch.parameters).items()},
        )
        self._pipeline = pipeline
        return outputs

    def _failing(self, batch: EncodedBatch, suspects: np.ndarray) -> list[int]:
        """Bisect for the samples that DALI rejects."""
        culprits: list[int] = []
        for half in np.array_split(suspects, min(2, len(suspects))):
            try:
                self._run(batch, half)
            except RuntimeError:
                culprits += half.tolist() if len(half) == 1 else self._failing(batch, half)
        return culprits

    def _to_torch(self, batch: EncodedBatch, outputs: tuple[Any, ...]) -> Batch:
        device = self._device
        media: Any = torch.empty(0, device=device)
        if outputs:
            media, tokens = (torch.from_dlpack(output.as_tensor()) for output in outputs)
            if self._stream:  # torch's allocator knows when the training stream is done with memory; DALI's does not
                media, tokens = media.clone(), tokens.clone()
            media = self._plan.transform.finish(media, batch.parameters)
        if batch.ready or not outputs:
            tokens = to_device(batch.tokens, device)
        if batch.ready:
            ready = to_device(np.stack(list(batch.ready.values())), device)
            rows = np.argsort([*batch.encoded_rows, *batch.ready])
            media = torch.cat([media, ready])[to_device(rows, device)] if outputs else ready
        pair_ids = to_device(batch.pair_ids, device)
        packing = packing_to_device(batch.packing, device) if batch.packing else None
        return Batch(media, tokens, batch.lengths, pair_ids, batch.samples, batch.info, batch.bad, packing)
