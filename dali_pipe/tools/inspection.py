"""Looking a data set over: counts, sizes, caption lengths and problems."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from tqdm import tqdm

from dali_pipe.base.processes import usable_cores
from dali_pipe.feed.feed import BadSample
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.reader import Reader, Stored
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.tools.sheet import Tile, draw_sheet, to_picture
from dali_pipe.tools.verify import Verified, verify

_CHUNK = 256
_EXAMPLES = 5


def _spread(counts: Counter) -> str:
    values = sorted(counts)
    running = itertools.accumulate(counts[value] for value in values)
    median = next(value for value, seen in zip(values, running, strict=True) if 2 * seen >= counts.total())
    return f"{values[0]:g} to {values[-1]:g}, median {median:g}"


@dataclass
class Inspection:
    dataset: Dataset
    transform: ImageTransform
    usable: int = 0
    measures: dict[str, Counter] = field(default_factory=lambda: defaultdict(Counter))
    problems: Counter = field(default_factory=Counter)
    examples: dict[str, list[BadSample]] = field(default_factory=lambda: defaultdict(list))

    def samples(self, limit: int | None = None) -> Iterator[dict[str, Any]]:
        """A record for each usable sample, in the source's order, while the statistics add up."""
        reader, count = Reader(self.dataset), min(limit or len(self.dataset), len(self.dataset))
        needs_captions = self.dataset.total("captioned") > 0

        def measure(stored: Stored) -> dict[str, float] | BadSample:
            result = verify(stored, self.transform, needs_captions)
            return result.extent if isinstance(result, Verified) else result

        with (
            ThreadPoolExecutor(usable_cores()) as pool,
            tqdm(total=count, desc="decoding", disable=None, delay=1) as progress,
        ):
            for start in range(0, count, _CHUNK):
                chunk = reader.read_range(start, min(start + _CHUNK, count))
                for (part, entry, _), result in zip(chunk, pool.map(measure, chunk), strict=True):
                    if isinstance(grade := entry.roles().grade, str):
                        result = BadSample(part.file.path, entry.texts().key, grade)
                    if isinstance(result, BadSample):
                        self._note_problem(result)
                        continue
                    self.usable += 1
                    for name, value in result.items():
                        self.measures[name][value] += 1
                    if "grades" in part.summary.findings.roles:
                        self.measures["grade"][grade] += 1
                    self.measures["captions per sample"][entry.caption_count] += 1
                    self.measures["tokens per caption"].update(entry.lengths())
                    texts = entry.texts()
                    yield {"key": texts.key, "captions": texts.captions, **result} | (
                        {"labels": texts.labels} if texts.labels else {}
                    )
                progress.update(len(chunk))

    def _note_problem(self, bad: BadSample) -> None:
        kind = bad.reason.partition(":")[0]
        self.problems[kind] += 1
        if len(self.examples[kind]) < _EXAMPLES:
            self.examples[kind].append(bad)

    def summary(self) -> str:
        dataset, labels = self.dataset, self.dataset.labels()
        captions, cut = dataset.total("captions"), dataset.total("cut_captions")
        lines = [
            f"{len(dataset):,} samples in {len(dataset.parts):,} file(s): "
            f"{self.usable:,} usable, {self.problems.total():,} not"
        ]
        if unread := len(dataset) - self.usable - self.problems.total():
            lines[0] += f", {unread:,} not looked at"
        lines += [understood.line for understood in dataset.understood]
        lines += filter(None, [dataset.mixed_splits()])
        lines += [f"selected from {dataset.total('samples'):,} samples"] if dataset.selection else []
        lines += [f"{name}: {_spread(counts)}" for name, counts in self.measures.items() if counts]
        if captions:
            lines.append(
                f"captions cut to {dataset.context_length} tokens: {cut:,} of {captions:,} ({cut / captions:.1%})"
            )
        else:
            lines.append("no captions, so not for contrastive training: see --caption-column and --caption-template")
        if labels:
            lines.append(f"{len(labels):,} labels: {', '.join(labels[:8])}{', ...' * (len(labels) > 8)}")
        for kind, count in self.problems.most_common():
            lines.append(f"{kind}: {count:,}")
            lines += [f"  {bad.file}: {bad.key}{bad.reason.removeprefix(kind)}" for bad in self.examples[kind]]
        return "\n".join(lines)


def contact_sheet(dataset: Dataset, transform: ImageTransform, augment: bool, count: int = 32) -> Image.Image:
    """The first samples that training with seed 0 would see, straight from the pipeline."""
    from dali_pipe.loading.loader import Loader

    shape = next((part.summary.pixel_shape for part in dataset.parts if part.summary.pixel_shape), None)
    unnormalised = replace(
        transform, mean=(0, 0, 0), std=(1, 1, 1), size=(shape[1], shape[2]) if shape else transform.size
    )
    needs_captions = dataset.total("captioned") > 0
    loader = Loader(
        dataset,
        min(count, len(dataset)),
        unnormalised,
        device="cpu",
        augment=augment,
        needs_captions=needs_captions,
        describe=True,
    )
    with contextlib.closing(iter(loader)) as batches:
        batch = next(batches)
    tiles = []
    media = batch.media
    if transform.max_patches:
        patch, of_each = transform.patch_size, zip(media["patches"], media["grids"].tolist(), strict=True)
        media = [
            patches[: rows * columns]
            .view(rows, columns, patch, patch, 3)
            .permute(4, 0, 2, 1, 3)
            .reshape(3, rows * patch, -1)
            for patches, (rows, columns) in of_each
        ]
    for pixels, tokens, length, info in zip(media, batch.tokens.tolist(), batch.lengths, batch.info, strict=True):
        image = (
            to_picture(pixels.numpy())
            if shape
            else Image.fromarray((255 * pixels).round().byte().permute(1, 2, 0).numpy())
        )
        tiles.append(Tile(image, info.captions[info.tokens.index(tokens[:length])] if length else info.key))
    return draw_sheet(tiles, 8, "Samples as training sees them")
