"""A tower's outputs for a set, as a side array that is named by all that they depend on."""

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
from dali_pipe.feed.side_arrays import Rows, SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.relations import Relations
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import Batch
from dali_pipe.loading.loader import Loader
from dali_pipe.media.transform import Transform
from trainer.data.filling import fill, fill_plain, located, media_keys, stretch_by_stretch
from trainer.data.row_store import Compute, Need
from trainer.models.encoder import Encoder
from trainer.models.registry import Blueprint
from trainer.models.trial_input import synthetic_media
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks

_BATCH = {"cpu": 32, "cuda": 256}  # fixed, like the stretches that they divide
# Samples, to see whether a tokenizer of the user's has changed. Shards come in great numbers.
_RETOKENIZED_OF_A_TABLE, _RETOKENIZED_OF_A_SHARD = 100_000, 128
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
        size = _BATCH[self.ranks.device.type]

        def compute(samples: Dataset, spans: list[range], view: int) -> Generator[Rows, None, None]:
            options: dict[str, Any] = {"spans": spans, "view": view if views else None, "describe": False}
            options |= {"device": self.ranks.device, "threads": self.threads or self.ranks.cores}
            with contextlib.closing(iter(Loader(samples, size, transform, train=False, **options))) as batches:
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

        def make(samples: Dataset) -> Compute:
            projected = self._projected("media", lambda trunk: trunk.of_media(samples, transform, views))
            return projected or functools.partial(compute, samples)

        array = dataclasses.replace(self._located("media", dataset, (transform, bool(views))), views=views)
        return fill(array, dataset, media_keys(dataset, self.ranks), make, self.ranks, f"{self.owner}'s media outputs")

    def of_captions(self, dataset: Dataset) -> SideArray:
        def compute(samples: Dataset, span: range, view: int) -> list[np.ndarray | str]:
            entries = [entry for _, of_part in samples.entries(span.start, span.stop) for entry in of_part]
            # The fingerprint of a user's tokenizer may miss a difference.
            has_texts = all(entry.texts().captions for entry in entries if entry.caption_count)
            if samples.tokenizer_fingerprint == self._codec.fingerprint and (
                self._codec.is_identified or not has_texts
            ):
                ids = [entry.tokens(at).tolist() for entry in entries for at in range(entry.caption_count)]
            else:
                ids = self._codec.encode_many([caption for entry in entries for caption in entry.texts().captions])
            rows = dict(self._encode_captions(ids))
            places = iter(range(len(ids)))
            counts = (entry.caption_count for entry in entries)
            return [np.stack([rows[next(places)] for _ in range(count)]) if count else "no caption" for count in counts]

        def make(samples: Dataset) -> Compute:
            projected = self._projected("text", lambda trunk: trunk.of_captions(samples))
            return projected or stretch_by_stretch(functools.partial(compute, samples))

        array = dataclasses.replace(self._located("text", dataset, self._codec.fingerprint), per_caption=True)
        own = self.ranks.on_all(
            lambda: [self._text_key(dataset, at) for at in self.ranks.share(range(len(dataset.parts)))]
        )
        keys = [key for of_rank in self.ranks.gather(own) for key in of_rank]
        return fill(array, dataset, keys, make, self.ranks, f"{self.owner}'s text outputs")

    def _text_key(self, dataset: Dataset, place: int) -> str:
        """It does not depend on the index's tokenizer, so students share a teacher's rows."""
        summary = dataset.parts[place].summary
        key = summary.digest if summary.findings.brings_tokens else summary.text_digest
        if self._codec.is_identified:
            return key
        some = dataset.of_parts([place]).spread(_RETOKENIZED_OF_A_TABLE if summary.base else _RETOKENIZED_OF_A_SHARD)
        return digest(key, self._codec.encode([caption for _, entry in some for caption in entry.texts().captions]))

    def of_texts(self, relations: Relations) -> SideArray:
        """A row for each distinct query, negative and title."""

        def compute(span: range, view: int) -> Rows:
            rows = dict(self._encode_captions([relations.listed("tokens", text).tolist() for text in span]))
            return [rows[at] for at in range(len(span))]

        dataset, texts = relations.samples, range(relations.about["texts"])
        array, need = self._located("text", dataset, None), Need(digest(relations.about["tokens"], texts), texts)
        return fill_plain(array, need, stretch_by_stretch(compute), dataset, self.ranks, f"{self.owner}'s text outputs")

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

        return stretch_by_stretch(compute)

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

    def trial(self, tower: str) -> np.ndarray:
        """Its output for a made-up input, by which a change to its code shows."""
        if tower == "media":
            return self._encode(tower, synthetic_media(self.encoder.spec, 1, self.ranks.device), exactly=True)[0]
        return self._encode(tower, *self._on_device(self._codec.encode([_TRIAL_CAPTION])), exactly=True)[0]

    def _located(self, tower: str, dataset: Dataset, inputs: object) -> SideArray:
        def describe() -> tuple[SideArray, object, np.ndarray]:
            trial = self.trial(tower)
            array = SideArray(dataset.cache.folder, len(trial), "<f2" if self.whole else "<f4")
            return array, (side_arrays.VERSION, self._identity(tower), inputs), trial

        return located(tower, describe, dataset, self.ranks)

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
