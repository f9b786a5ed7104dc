"""Batches on the device, prefetched."""

import collections
import itertools
import logging
import os
import threading
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.base.processes import usable_cores
from dali_pipe.feed.feed import BadSample, EncodedBatch, Feed, FeedPlan
from dali_pipe.feed.layout import Layout
from dali_pipe.feed.order import Order
from dali_pipe.feed.packing import RowPacker
from dali_pipe.feed.process import FeedProcess
from dali_pipe.feed.read_ahead import ReadAhead
from dali_pipe.feed.related import RelatedPlan
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.reader import DEFAULT_BUFFER
from dali_pipe.loading import memory
from dali_pipe.loading.batch import Batch
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.media.transform import Transform
from dali_pipe.sources.classes import ask_for_names

log = logging.getLogger("daliclip")


def hardware_decoder_share(threads: int) -> float:
    """The share of JPEGs for the GPU's fixed decoder: it takes what the host's threads would be too few for.

    The line runs through DALI's default (0.65, at about 16 threads) and NVIDIA's Hopper test (0.12 at 70 threads).
    """
    return min(0.9, max(0.12, 0.65 - (threads - 16) * 0.53 / 54))


class Loader:
    """One rank's batches.

    With `train`, iteration is endless, shuffled and augmented, and starts after `start_step` global batches. A global
    batch larger than `batch_size * world_size` comes as several batches in a row. Without `train`, it is one pass
    over this rank's stretch of the data, in order, without the bad samples.

    Without `normalize`, images come as uint8, a quarter of the size, and the caller applies the transform's mean and
    std. A data set that holds ready-made floats gives normalised float32 either way.

    `arrays` come back in `Batch.arrays`; without `needs_media` nothing else is read or decoded. To fill one, make a
    pass over some `spans` of samples, in each of its augmented `view`s.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        transform: Transform | None = None,
        *,
        train: bool = True,
        device: torch.device | str | None = None,
        seed: int = 0,
        start_step: int = 0,
        rank: int = 0,
        world_size: int = 1,
        global_batch_size: int | None = None,
        weights: Sequence[float] = (),
        augment: bool = True,
        needs_captions: bool | None = None,
        describe: bool | None = None,
        threads: int | None = None,
        prefetch: int = 3,
        hardware_share: float | None = None,
        buffer_bytes: int = DEFAULT_BUFFER,
        packer: RowPacker | None = None,
        normalize: bool = True,
        arrays: Mapping[str, SideArray] | None = None,
        needs_media: bool = True,
        spans: Sequence[range] | None = None,
        view: int | None = None,
        layout: Layout | None = None,
        related: RelatedPlan | None = None,
    ) -> None:
        transform = transform or ImageTransform()
        slots = global_batch_size or batch_size * world_size
        needs_captions = train if needs_captions is None else needs_captions
        if batch_size < 1 or start_step < 0 or not 0 <= rank < world_size:
            raise InputError(f"cannot load with {batch_size=}, {start_step=}, {rank=} and {world_size=}")
        if slots % (batch_size * world_size):
            raise InputError(f"a global batch of {slots} does not divide into {world_size} x {batch_size} samples")
        if weights and dataset.weights:
            raise InputError("the sets have weights of their own, so --train-weights cannot be given too")
        if train and not all(weights := weights or dataset.weights) and dataset.weights:
            raise InputError(f"{dataset.sources[weights.index(0)]}: has no weight. Give each set one, or none.")
        _check_data(dataset, transform, weights if train else (), needs_captions)
        if train and (spans or view is not None):
            raise InputError("spans and view are for a pass with train=False")
        if any(array.samples != len(dataset) for array in (arrays or {}).values()):
            raise InputError(f"{dataset.sources[0]}: cached features were made for another number of samples")
        shared = slots if train else len(dataset)
        self.plan = FeedPlan(
            dataset,
            transform,
            batch_size,
            order=Order(dataset.source_sizes(), seed, slots, weights) if train else None,
            spans=[range(shared * rank // world_size, shared * (rank + 1) // world_size)] if spans is None else spans,
            augment=augment,
            needs_captions=needs_captions,
            describe=not train if describe is None else describe,
            buffer_bytes=buffer_bytes,
            packer=packer,
            arrays=dict(arrays or {}),
            needs_media=needs_media,
            view=view,
            layout=layout or Layout(),
            related=related,
        )
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._threads = threads or max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self._hardware_share = hardware_decoder_share(self._threads) if hardware_share is None else hardware_share
        self._first = start_step * slots // (batch_size * world_size) if train else 0
        self._normalize = normalize or any(part.summary.pixel_shape for part in dataset.parts)
        self._images = batch_size * self.plan.layout.media
        self._prefetch = memory.waiting_batches(transform, self._images, prefetch, self._normalize)

    def device_bytes(self) -> int:
        """An upper bound on the memory that this loader holds on its device while it runs."""
        return memory.device_bytes(self.plan.transform, self._images, self._prefetch, self._normalize, self._threads)

    def __len__(self) -> int:
        """The batches in this rank's pass. Training has no end."""
        if self.plan.order:
            raise TypeError("a training Loader is endless")
        return self.plan.first_batches[-1]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Generator[Batch, None, None]:
        process = FeedProcess(self.plan, self._first) if self.plan.order else None
        encoded = ReadAhead(process.batches() if process else Feed(self.plan).batches(self._first), memory.DECODERS)
        local = threading.local()

        def redraw(number: int, distrusted: frozenset[int]) -> EncodedBatch:
            return encoded.read_now(lambda: Feed(self.plan).batch(number, distrusted))

        def decode(at: int) -> Batch | None:
            if not hasattr(local, "decoder"):
                if self.device.type == "cuda":
                    torch.cuda.set_device(self.device)
                threads = -(-self._threads // memory.DECODERS)
                local.decoder = Decoder(self.plan, self.device, threads, self._hardware_share, redraw, self._normalize)
            batch = encoded.take(at)
            return None if batch is None else local.decoder.decode(batch)

        decoders, places = ThreadPoolExecutor(memory.DECODERS, "decode"), itertools.count()
        ahead: collections.deque[Future[Batch | None]] = collections.deque()
        rescued: list[BadSample] = []
        try:
            from dali_pipe.loading.decoder import Decoder  # a second's work, during which the feed starts

            while True:
                while len(ahead) <= self._prefetch:
                    ahead.append(decoders.submit(decode, next(places)))
                batch = ahead.popleft().result()
                if batch is None:
                    break
                if self.device.type == "cuda":
                    for tensor in batch.tensors():
                        tensor.record_stream(torch.cuda.current_stream(self.device))
                if not process:
                    rescued += batch.rescued
                yield batch
        finally:
            encoded.close()
            if process:
                process.stop()
            decoders.shutdown(cancel_futures=True)
            memory.release_host_memory()
        if rescued:
            log.warning(f"{len(rescued):,} sample(s) were decoded without DALI, such as {': '.join(rescued[0])}")


def _check_data(dataset: Dataset, transform: Transform, weights: Sequence[float], needs_captions: bool) -> None:
    if weights and (len(weights) != len(dataset.sources) or min(weights) <= 0):
        raise InputError(
            f"give one positive weight for each of the {len(dataset.sources)} sources, not {list(weights)}"
        )
    if weights and not all(sizes := dataset.source_sizes()):
        raise InputError(f"{dataset.sources[sizes.index(0)]}: has a weight, but none of its samples is selected")
    captioned = {part.source for part in dataset.parts if part.summary.captioned}
    for number, source in enumerate(dataset.sources):
        if needs_captions and number not in captioned:
            if (classes := dataset.of_source(number).classes()).are_unnamed:
                raise ask_for_names(source, classes)
            raise InputError(
                f"{source}: no usable samples: none has both media and a caption. Name the captions' column or JSON "
                "field with --caption-column, or make captions from labels with --caption-template."
            )
    wanted = (3, *transform.shape) if isinstance(transform, ImageTransform) and not transform.max_patches else None
    for part in dataset.parts:
        if part.summary.pixel_shape and part.summary.pixel_shape != wanted:
            raise InputError(
                f"{part.file.path}: holds ready-made images of shape {list(part.summary.pixel_shape)}, "
                f"but the model takes {list(wanted) if wanted else 'files'}"
            )
