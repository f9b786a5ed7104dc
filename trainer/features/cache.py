"""A tower's outputs for a whole set, as a side array that is named by all that they depend on."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.device import to_device
from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.feed import side_arrays
from dali_pipe.feed.packing import padded
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.relations import Relations
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import Batch
from dali_pipe.loading.loader import Loader
from dali_pipe.media.transform import Transform
from trainer.data.filling import Compute, Rows, chunk_by_chunk, current_revision, fill, forget_returned_files
from trainer.models.encoder import Encoder
from trainer.models.registry import Blueprint
from trainer.models.trial_input import synthetic_media
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks

# Fixed, because a row's last bits depend on its batch, and a resumed run may have to compute it again.
# Both divide a chunk, so a batch is the same wherever its pass began.
_BATCH = {"cpu": 32, "cuda": 256}
_RETOKENIZED = 100_000  # samples, to see whether a tokenizer of the user's has changed
_TRIAL_CAPTION = "two red boats in the water"


def weights_digest(weights: dict[str, Tensor]) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for name, tensor in sorted(weights.items()):
        hashed.update(name.encode())
        hashed.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


@dataclass
class FeatureCache:
    """With `whole`, unit-length embeddings in float16. Without, what a frozen tower hands to its projection."""

    encoder: Encoder  # in evaluation mode, on the rank's device
    ranks: Ranks
    precision: Precision
    whole: bool
    owner: str  # for messages
    threads: int | None = None

    @functools.cached_property
    def _codec(self) -> TokenCodec:
        return TokenCodec(Blueprint(self.encoder.spec).tokenizer())

    def of_media(self, dataset: Dataset, transform: Transform, views: int = 0) -> SideArray:
        def compute(spans: list[range], view: int) -> Generator[Rows, None, None]:
            whole, size = range(spans[0].start, spans[-1].stop), _BATCH[self.ranks.device.type]
            options: dict[str, Any] = {"span": whole, "view": view if views else None, "describe": False}
            options |= {"device": self.ranks.device, "threads": self.threads or self.ranks.cores}
            with contextlib.closing(iter(Loader(dataset, size, transform, train=False, **options))) as batches:
                for span in spans:
                    yield rows_of(span, itertools.islice(batches, len(span[::size])))
                next(batches, None)  # at its end the loader reports the samples that it rescued

        def rows_of(span: range, batches: Iterator[Batch]) -> Rows:
            rows: dict[int, np.ndarray] = {}
            reasons = []
            for batch in batches:
                reasons += [bad.reason for bad in batch.bad]
                if len(batch):
                    rows |= dict(zip(batch.samples.tolist(), self._encode("media", batch.media), strict=True))
            unusable = iter(reasons)
            return [rows[sample] if sample in rows else next(unusable) for sample in span]

        def name() -> tuple[np.ndarray, object]:
            media = synthetic_media(self.encoder.spec, 1, self.ranks.device)
            return self._encode("media", media, exactly=True)[0], (dataset.media_stamp(), transform, bool(views))

        def make() -> Compute:
            return self._projected("media", lambda trunk: trunk.of_media(dataset, transform, views)) or compute

        return self._stored("media", dataset, name, make, dataset.total("samples"), views)

    def of_captions(self, dataset: Dataset) -> SideArray:
        def compute(span: range, view: int) -> list[np.ndarray | str]:
            samples = [entry for _, entries in dataset.entries(span.start, span.stop) for entry in entries]
            # The fingerprint of a user's tokenizer may miss a difference.
            has_texts = all(entry.texts().captions for entry in samples if entry.caption_count)
            if dataset.tokenizer_fingerprint == self._codec.fingerprint and (
                self._codec.is_identified or not has_texts
            ):
                ids = [entry.tokens(at).tolist() for entry in samples for at in range(entry.caption_count)]
            else:
                ids = self._codec.encode([caption for entry in samples for caption in entry.texts().captions])
            rows = dict(self._encode_captions(ids))
            places = iter(range(len(ids)))
            counts = (entry.caption_count for entry in samples)
            return [np.stack([rows[next(places)] for _ in range(count)]) if count else "no caption" for count in counts]

        def name() -> tuple[np.ndarray, object]:
            trial = self._encode("text", *self._on_device(self._codec.encode([_TRIAL_CAPTION])), exactly=True)
            if self._codec.is_identified:
                return trial[0], self._codec.fingerprint
            captions = [caption for _, entry in dataset.spread(_RETOKENIZED) for caption in entry.texts().captions]
            return trial[0], (self._codec.fingerprint, digest(self._codec.encode(captions)))

        def make() -> Compute:
            return self._projected("text", lambda trunk: trunk.of_captions(dataset)) or chunk_by_chunk(compute)

        return self._stored("text", dataset, name, make, dataset.total("captions"))

    def of_texts(self, relations: Relations) -> SideArray:
        """A row for each distinct query, negative and title."""
        dataset, count = relations.samples, relations.about["texts"]

        def compute(span: range, view: int) -> Rows:
            rows = dict(self._encode_captions([relations.listed("tokens", text).tolist() for text in span]))
            return [rows[at] for at in range(len(span))]

        def locate() -> SideArray:
            trial = self._encode("text", *self._on_device(self._codec.encode([_TRIAL_CAPTION])), exactly=True)[0]
            name = digest(side_arrays.VERSION, self._identity("text"), relations.about["tokens"], count)
            array = SideArray(
                dataset.cache / "arrays" / f"text-{name}", count, len(trial), "<f2" if self.whole else "<f4"
            )
            return current_revision(array, trial, dataset.shared)

        array = self.ranks.on_first(locate)
        array = dataclasses.replace(array, folder=dataset.cache / "arrays" / array.folder.name)
        fill(array, count, chunk_by_chunk(compute), self.ranks, f"{self.owner}'s text outputs", dataset.shared)
        return array

    def _projected(self, tower: str, store: Callable[["FeatureCache"], SideArray]) -> Compute | None:
        """A model with frozen towers has left most of its work in their arrays."""
        if not (self.whole and self.encoder.projections):
            return None
        trunk = store(dataclasses.replace(self, whole=False))

        @torch.no_grad()
        def project(rows: bytes) -> np.ndarray:
            features = to_device(
                np.frombuffer(bytearray(rows), trunk.dtype).reshape(-1, trunk.width), self.ranks.device
            )
            return self._checked(F.normalize(self.encoder.towers[tower].project(features), dim=-1).cpu().numpy())

        def compute(span: range, view: int) -> Rows:
            return [rows if isinstance(rows, str) else project(rows) for rows in trunk.read(span, [view] * len(span))]

        return chunk_by_chunk(compute)

    def _encode_captions(self, ids: list[list[int]]) -> Iterator[tuple[int, np.ndarray]]:
        by_length, size = sorted(range(len(ids)), key=lambda at: len(ids[at])), 4 * _BATCH[self.ranks.device.type]
        for start in range(0, len(ids), size):
            chosen = by_length[start : start + size]
            yield from zip(chosen, self._encode("text", *self._on_device([ids[at] for at in chosen])), strict=True)

    def _on_device(self, ids: list[list[int]]) -> tuple[Tensor, np.ndarray]:
        tokens, lengths = padded(ids, self._codec.context_length, self._codec.pad_id)
        return to_device(tokens, self.ranks.device), lengths

    @torch.no_grad()
    def _encode(self, tower: str, *inputs: Any, exactly: bool = False) -> np.ndarray:
        side = self.encoder.towers[tower]
        with (Precision("fp32", self.ranks.device) if exactly else self.precision).autocast():
            features = side.trunk(inputs[0] if tower == "media" else self.encoder.text.prepare(*inputs))
            features = F.normalize(side.project(features).float(), dim=-1) if self.whole else features
        return self._checked(features.float().cpu().numpy())

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        if not np.isfinite(rows).all():
            raise InputError(f"{self.owner} gives outputs that are not finite in {self.precision.name}")
        return rows

    def _stored(
        self, tower: str, dataset: Dataset, name: Any, make_compute: Callable[[], Compute], rows: int, views: int = 0
    ) -> SideArray:
        def locate() -> tuple[SideArray, SideArray | None]:
            trial, inputs = name()
            identity = side_arrays.VERSION, self._identity(tower), inputs

            def of(samples: Dataset) -> SideArray:
                folder = dataset.cache / "arrays" / f"{tower}-{digest(identity, samples.fingerprint)}"
                array = SideArray(
                    folder, len(samples), len(trial), "<f2" if self.whole else "<f4", tower == "text", views
                )
                return current_revision(array, trial, dataset.shared)

            return of(dataset), of(dataset.view(None)) if dataset.selection and not views else None

        array, whole = (
            located
            and dataclasses.replace(located, folder=dataset.cache / "arrays" / located.folder.name)  # this node's cache
            for located in self.ranks.on_first(locate)
        )
        assert array
        compute: Compute
        if whole and tower == "media":
            self.ranks.on_all(lambda: forget_returned_files(whole, dataset.view(None), dataset.shared))
        if whole and all(self.ranks.gather(all(whole.has(*chunk) for chunk in whole.chunks()))):
            compute = chunk_by_chunk(functools.partial(_rows_of_subset, whole, dataset))
        else:
            compute = make_compute()
        fill(
            array,
            rows * len(dataset) // dataset.total("samples"),
            compute,
            self.ranks,
            f"{self.owner}'s {tower} outputs",
            dataset.shared,
            dataset if tower == "media" else None,
        )
        return array

    def _identity(self, tower: str) -> object:
        encoder, other = self.encoder, "text" if tower == "media" else "media"
        weights = {
            name: tensor
            for name, tensor in encoder.weights().items()
            if encoder.tower_of(name) != other
            and not name.startswith("logit_")
            and (self.whole or name not in encoder.projections)
        }
        architecture = {key: value for key, value in encoder.spec.config.items() if key != "embed_dim"}
        return weights_digest(weights), architecture, self.precision.name, self.ranks.device.type, self.whole


def _rows_of_subset(whole: SideArray, dataset: Dataset, span: range, view: int) -> list[np.ndarray | str]:
    contents = whole.read(dataset.numbers[span.start : span.stop].tolist())
    return [content if isinstance(content, str) else np.frombuffer(content, whole.dtype) for content in contents]
