"""Choosing, reading and checking the samples of each batch. Imports neither DALI nor torch."""

import bisect
import copy
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from dali_pipe.base.errors import InputError, Unusable
from dali_pipe.base.hashing import below, mix
from dali_pipe.feed.captions import caption_ids, choose_captions, padded_tokens, with_repeats
from dali_pipe.feed.layout import Layout
from dali_pipe.feed.order import Order
from dali_pipe.feed.packing import Packing, RowPacker, padded
from dali_pipe.feed.related import Further, Related, RelatedPlan
from dali_pipe.feed.side_arrays import SideArray, view_keys
from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.index_file import Entry
from dali_pipe.index.reader import DEFAULT_BUFFER, Draws, Reader, Stored
from dali_pipe.media.header_check import Bytes
from dali_pipe.media.transform import Transform
from dali_pipe.sources.record import Roles

_MAX_ATTEMPTS, _MOST_LINKED = 200, 8
_PLANNED_AT_ONCE = 8192
_AUGMENTATION, _VIEW = 101, 104


class BadSample(NamedTuple):
    file: str
    key: str
    reason: str


class SampleInfo(NamedTuple):
    number: int
    key: str
    captions: list[str]
    labels: list[str]
    tokens: list[list[int]]
    media_id: int
    pair_id: int
    roles: Roles = Roles()


@dataclass
class EncodedBatch:
    number: int
    samples: np.ndarray
    encoded: list[Bytes]  # the media of the rows in `encoded_rows`
    encoded_rows: np.ndarray
    extents: np.ndarray  # of those rows, as checked
    parameters: dict[str, np.ndarray]  # for those rows
    ready: dict[int, np.ndarray]  # the other rows, which were stored as floats
    tokens: np.ndarray
    lengths: np.ndarray
    identities: np.ndarray  # [3 or more, rows]: of each one's group, image, drawn caption and other captions
    slots: list[int]  # each row's place in the batch as planned; evaluation leaves gaps where it drops a sample
    info: list[SampleInfo]
    bad: list[BadSample]
    packing: Packing | None = None
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    bad_negatives: list[BadSample] = field(default_factory=list)

    def nbytes(self) -> int:
        return sum(map(len, self.encoded)) + sum(pixels.nbytes for pixels in self.ready.values())


@dataclass(frozen=True)
class FeedPlan:
    """One rank's share. Without an `order`, that is the samples in `spans`, once, as they are stored."""

    dataset: Dataset
    transform: Transform
    batch_size: int
    order: Order | None = None
    spans: Sequence[range] = ()  # each begins a batch. With an order: this rank's slots of the global batch
    augment: bool = True
    needs_captions: bool = True
    describe: bool = False
    buffer_bytes: int = DEFAULT_BUFFER
    packer: RowPacker | None = None  # for training
    arrays: Mapping[str, SideArray] = field(default_factory=dict)
    needs_media: bool = True  # without it, the arrays say which samples are usable
    view: int | None = None  # without an order: this stored view of each sample
    layout: Layout = Layout()
    related: RelatedPlan | None = None

    @functools.cached_property
    def first_batches(self) -> list[int]:
        """Of each span, and last the number of all."""
        return list(itertools.accumulate((len(span[:: self.batch_size]) for span in self.spans), initial=0))

    def samples_of(self, batch: int) -> range:
        start = (batch - self.first_batches[at := bisect.bisect_right(self.first_batches, batch) - 1]) * self.batch_size
        return self.spans[at][start : start + self.batch_size]

    @property
    def is_augmented(self) -> bool:
        return self.view is not None if self.order is None else self.augment

    @property
    def views(self) -> int:
        """Above 0, training shows only the views that the arrays were made from."""
        return max((array.views for array in self.arrays.values()), default=0)


# sample number, part, entry, and what the header check gave: bytes (or ready-made pixels) and their extent
_Row = tuple[int, Part, Entry, Bytes | np.ndarray, int, int]
_Beside = dict[int, tuple[bytes | str, ...]]  # by slot: what each side array has for the sample


@dataclass
class Feed:
    plan: FeedPlan
    reader: Reader = field(init=False)

    def __post_init__(self) -> None:
        self.reader = Reader(self.plan.dataset, self.plan.buffer_bytes, self.plan.needs_media)
        usual = -(-self.plan.dataset.total("captions") // (self.plan.dataset.total("captioned") or 1))
        self._linked_captions = min(usual, _MOST_LINKED) if usual > 1 and self.plan.order else 0
        self._related = self.plan.related and Related(self.plan.related, self.plan.layout, self.plan.transform)

    def batches(self, first: int) -> Generator[EncodedBatch, None, None]:
        plan = self.plan
        if plan.order is None:
            yield from map(self.batch, range(first, plan.first_batches[-1]))
            return
        count, packer = _PLANNED_AT_ONCE // plan.batch_size + 1, copy.copy(plan.packer)
        for start in itertools.count(first, count):
            positions = self._positions(plan.order, np.arange(start, start + count))
            draws = [column.reshape(positions.shape) for column in plan.order.draw(positions.ravel())]
            for at in range(count):
                planned = Draws(*(column[at] for column in draws))
                batch = self._draw(plan.order, start + at, positions[at], planned, frozenset())
                batch.packing = packer(batch.lengths) if packer else None
                yield batch

    def batch(self, number: int, distrusted: frozenset[int] = frozenset()) -> EncodedBatch:
        """Any one batch. `distrusted` are slots whose sample DALI failed on."""
        plan = self.plan
        if plan.order is not None:
            positions = self._positions(plan.order, np.array([number]))[0]
            samples = plan.order.draw(positions).samples
            draws = Draws(samples, samples, samples + 1, np.ones(len(samples), bool))
            return self._draw(plan.order, number, positions, draws, distrusted)
        wanted = plan.samples_of(number)
        bad: list[BadSample] = []
        stored = self.reader.read_range(wanted.start, wanted.stop)
        beside = self._read_arrays(range(len(wanted)), wanted, None)
        rows = {
            slot: self._check(wanted[slot], item, slot in distrusted, bad, beside.get(slot, ()))
            for slot, item in enumerate(stored)
        }
        return self._assemble(number, {slot: row for slot, row in rows.items() if row}, None, bad, beside)

    def _views(self, keys: np.ndarray) -> np.ndarray:
        return below(self.plan.views or 1, keys, _VIEW)

    def _read_arrays(self, slots: Sequence[int], samples: Sequence[int], keys: np.ndarray | None) -> _Beside:
        if not self.plan.arrays:
            return {}
        views = None if keys is None else self._views(keys[slots]).tolist()
        columns = [array.read(samples, views) for array in self.plan.arrays.values()]
        return dict(zip(slots, zip(*columns, strict=True), strict=True))

    def _positions(self, order: Order, numbers: np.ndarray) -> np.ndarray:
        size, (slots,) = self.plan.batch_size, self.plan.spans
        steps, micro_batches = np.divmod(numbers, len(slots) // size)
        return (steps * order.slots + slots.start + micro_batches * size)[:, None] + np.arange(size)

    def _draw(
        self, order: Order, number: int, positions: np.ndarray, draws: Draws, distrusted: frozenset[int]
    ) -> EncodedBatch:
        rows: dict[int, _Row] = {}
        bad: list[BadSample] = []
        beside: _Beside = {}
        pending, keys = list(range(len(positions))), mix(order.seed, _AUGMENTATION, positions)
        for attempt in range(1, _MAX_ATTEMPTS):
            # Only planned draws are reported, so that the bad share is the data's own.
            reported = bad if attempt == 1 else []
            samples = draws.samples.tolist()
            beside |= self._read_arrays(pending, samples, keys)
            problems = self._problems(pending, samples, distrusted)
            for slot, sample, stored in zip(pending, samples, self.reader.read(draws), strict=True):
                if row := self._check(
                    sample, stored, slot in distrusted, reported, (*beside.get(slot, ()), *problems.get(slot, ()))
                ):
                    rows[slot] = row
            pending = [slot for slot in pending if slot not in rows]
            if not pending:
                return self._assemble(number, dict(sorted(rows.items())), keys, bad, beside, distrusted)
            if not rows and attempt * len(pending) > 2000:
                break
            draws = order.replace(positions[pending], attempt)
        raise InputError(f"{bad[0].file}: found almost no usable samples. For example {bad[0].key}: {bad[0].reason}.")

    def _problems(self, slots: list[int], samples: list[int], distrusted: frozenset[int]) -> _Beside:
        if not self._related:
            return {}
        first_query = self.plan.layout.documents * self.plan.batch_size
        problems = self._related.problems(samples, lambda at: first_query + slots[at] in distrusted)
        return {slot: (problem,) for slot, problem in zip(slots, problems, strict=True)}

    def _check(
        self, sample: int, stored: Stored, distrust: bool, bad: list[BadSample], beside: tuple[bytes | str, ...]
    ) -> _Row | None:
        part, entry, _ = stored
        try:
            data = usable_bytes(stored, self.plan.needs_captions, beside)
            if not self.plan.needs_media:
                return sample, part, entry, data, 0, 0
            if shape := part.summary.pixel_shape:
                return sample, part, entry, ready_pixels(data, shape), shape[1], shape[2]
            return sample, part, entry, *self.plan.transform.check(data, distrust)
        except Unusable as reason:
            bad.append(BadSample(part.file.path, entry.texts().key, str(reason)))
            return None

    def _assemble(
        self,
        number: int,
        by_slot: dict[int, _Row],
        keys: np.ndarray | None,
        bad: list[BadSample],
        beside: _Beside,
        distrusted: frozenset[int] = frozenset(),
    ) -> EncodedBatch:
        plan, dataset = self.plan, self.plan.dataset
        samples, parts, entries, media, heights, widths = zip(*by_slot.values(), strict=True) if by_slot else [()] * 6
        choices, drawing_keys = choose_captions(entries, keys, plan.layout.captions), keys
        tokens, lengths = padded_tokens(dataset, entries * len(choices), choices.ravel().tolist())
        drawn_ids = caption_ids(tokens).reshape(choices.shape)
        ready = {at: pixels for at, pixels in enumerate(media) if type(pixels) is np.ndarray}
        encoded_rows = np.delete(np.arange(len(samples) * plan.needs_media), list(ready))
        extents = np.array([heights, widths], np.int64).T[encoded_rows]
        numbers = np.array(samples, np.int64)
        named = np.array(list(map(dataset.identities, samples, parts, entries)), np.int64).reshape(-1, 2)
        if plan.view is not None:
            keys = view_keys(numbers, plan.view)
        elif keys is not None and plan.views:
            keys = view_keys(numbers, self._views(keys))
        keys = keys[encoded_rows] if keys is not None and plan.is_augmented else None
        batch = EncodedBatch(
            number=number,
            samples=numbers,
            encoded=[media[at] for at in encoded_rows.tolist()],
            encoded_rows=encoded_rows,
            extents=extents,
            parameters=plan.transform.parameters(extents, keys) if len(extents) else {},
            ready=ready,
            tokens=tokens,
            lengths=lengths,
            identities=np.stack([named[:, 1], named[:, 0], drawn_ids[0], *self._all_captions(entries)]),
            slots=list(by_slot),
            info=[describe_sample(dataset, *row[:3]) for row in by_slot.values()] if plan.describe else [],
            bad=bad,
        )
        for at, (name, array) in enumerate(plan.arrays.items()):
            drawn = choices.clip(0) if name == "text" else choices[:1]
            contents = [cast(bytes, beside[slot][at]) for slot in by_slot]
            batch.arrays[name] = array.stack(contents * len(drawn), drawn.ravel().tolist())
        if len(choices) > 1 and not self._related:
            places = with_repeats(choices)
            batch.arrays["caption_places"] = places.T.copy()
            batch.arrays["caption_ids"] = np.take_along_axis(drawn_ids, places, 0).T.copy()
        if self._related and drawing_keys is not None:
            own = list(zip(media, heights, widths, strict=True))
            further = self._related.further(numbers, choices, drawing_keys, own, distrusted)
            self._extend(batch, further, drawing_keys)
        return batch

    def _extend(self, batch: EncodedBatch, further: Further, keys: np.ndarray) -> None:
        plan, count = self.plan, len(batch.samples)
        if further.media:
            slots = count + np.arange(len(further.media))
            extents = np.array([checked[1:] for checked in further.media], np.int64)
            keys = mix(keys[slots % count], slots // count)
            parameters = plan.transform.parameters(extents, keys if plan.is_augmented else None)
            batch.parameters = {
                name: np.concatenate([batch.parameters.get(name, more[:0]), more]) for name, more in parameters.items()
            }
            batch.encoded += [checked[0] for checked in further.media]
            batch.slots += slots.tolist()
            batch.encoded_rows, batch.extents = (
                np.append(batch.encoded_rows, slots),
                np.vstack([batch.extents, extents]),
            )
        if further.texts:
            tokens, lengths = padded(further.texts, plan.dataset.context_length, plan.dataset.pad_id)
            batch.tokens, batch.lengths = np.vstack([batch.tokens, tokens]), np.append(batch.lengths, lengths)
        batch.arrays |= further.arrays
        batch.bad_negatives = list(map(BadSample._make, further.bad))

    def _all_captions(self, entries: Sequence[Entry]) -> Iterator[np.ndarray]:
        """A caption that was not drawn is still no negative. Those of a sample with fewer come round again."""
        for at in range(self._linked_captions if entries else 0):
            choices = [at % (entry.caption_count or 1) for entry in entries]
            yield caption_ids(padded_tokens(self.plan.dataset, entries, choices)[0])


def usable_bytes(stored: Stored, needs_captions: bool, cached: Sequence[bytes | str] = ()) -> Bytes:
    """A text in the place of bytes says why there are none."""
    _, entry, data = stored
    if reason := next((content for content in (data, *cached) if isinstance(content, str)), None):
        raise Unusable(reason)
    if needs_captions and not entry.caption_count:
        raise Unusable("no caption")
    return cast(Bytes, data)


def ready_pixels(data: Bytes, shape: tuple[int, ...]) -> np.ndarray:
    pixels = np.frombuffer(data, "<f4").reshape(shape)
    if not np.isfinite(pixels).all():
        raise Unusable("its pixels are not finite")
    return pixels


def describe_rescue(dataset: Dataset, number: int) -> BadSample:
    part, entry = dataset.entry(number)
    return BadSample(part.file.path, entry.texts().key, "DALI cannot decode it")


def describe_sample(dataset: Dataset, number: int, part: Part, entry: Entry) -> SampleInfo:
    texts = entry.texts()
    tokens = [entry.tokens(caption).tolist() for caption in range(entry.caption_count)]
    identities = dataset.identities(number, part, entry)
    return SampleInfo(number, texts.key, texts.captions, texts.labels, tokens, *identities, Roles(*texts.roles))
