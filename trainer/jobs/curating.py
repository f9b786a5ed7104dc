"""daliclip curate: a verdict for each sample."""

import dataclasses
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import usable_cores
from dali_pipe.feed import side_arrays
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.reader import Reader, Stored
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.selection.key_matching import describe_samples
from dali_pipe.storage.spreadsheet import write_csv
from dali_pipe.storage.transfer import output_file
from dali_pipe.tools import duplicates
from dali_pipe.tools.outputs import note_key_list, picture_beside
from dali_pipe.tools.sheet import save_picture, to_picture
from dali_pipe.tools.verdicts import Verdicts, curation_sheet
from dali_pipe.tools.verify import picture_of, verify
from trainer.data.filling import chunk_by_chunk, fill
from trainer.data.opening import image_transform
from trainer.evaluation.report import Evaluation
from trainer.features.cache import FeatureCache
from trainer.jobs.evaluating import prepare
from trainer.settings.passes import CurateSettings

_ONLY_FOR_ITS_TOKENIZER = "ViT-B-32"
_AT_ONCE = 64


def curate(settings: CurateSettings) -> str | None:
    """A summary, on rank 0."""
    if not (settings.model or settings.deduplicate or settings.min_side):
        raise InputError("there is nothing to check: give --model, --deduplicate or --min-side")
    if not settings.output.endswith((".parquet", ".csv", ".txt")):
        raise InputError(f"--output {settings.output}: must end in .parquet, .csv or .txt")
    named = dataclasses.replace(settings, model=settings.model or _ONLY_FOR_ITS_TOKENIZER)
    blueprint, evaluation = prepare(named, needs_weights=bool(settings.model))
    dataset, ranks = evaluation.dataset, evaluation.ranks
    transform = image_transform(blueprint.spec, settings)
    pictures = _store_thumbnails(evaluation, transform) if settings.deduplicate or settings.min_side else None
    embeddings = None
    if settings.model:
        ranks.on_first(lambda: check_captions_are_known(dataset, TokenCodec(evaluation.tokenizer)))
        encoder = blueprint.build().to(ranks.device).eval()
        outputs = FeatureCache(encoder, ranks, evaluation.precision, True, "the model", settings.decode_threads)
        embeddings = outputs.of_media(dataset, evaluation.transform), outputs.of_captions(dataset)

    def decide() -> str:
        verdicts = Verdicts.keeping_all(len(dataset))
        if embeddings:
            _score(*embeddings, verdicts)
        if pictures:
            _check_pictures(pictures, dataset, settings, transform, verdicts)
        if settings.keep_share:
            left = np.flatnonzero(verdicts.kept)
            worst = left[np.argsort(-verdicts.scores[left], kind="stable")][round(settings.keep_share * len(left)) :]
            verdicts.drop(worst, "low score")
        _write(settings.output, evaluation, verdicts)
        sheet = settings.sheet or picture_beside(settings.output)
        save_picture(curation_sheet(dataset, verdicts, transform), sheet)
        dropped = Counter(reason.partition(":")[0] for reason in verdicts.reasons if reason)
        lines = [f"kept {verdicts.kept.sum():,} of {len(dataset):,} samples; wrote {settings.output} and {sheet}"]
        return "\n".join(lines + [f"{reason}: {count:,}" for reason, count in dropped.most_common()])

    summary = ranks.on_first(decide)
    return summary if ranks.is_first else None


def _store_thumbnails(evaluation: Evaluation, transform: ImageTransform) -> SideArray:
    dataset, ranks, limit = evaluation.dataset, evaluation.ranks, (transform.max_pixels, transform.pixel_range)
    key = ranks.on_first(lambda: digest(side_arrays.VERSION, dataset.fingerprint, dataset.media_stamp(), limit))
    array = SideArray(dataset.cache / "arrays" / f"thumbnails-{key}", len(dataset), duplicates.ROW_BYTES, "u1")

    def of_sample(stored: Stored) -> np.ndarray | str:
        if isinstance(verified := verify(stored, transform, needs_captions=False), BadSample):
            return verified.reason
        if verified.content is None:
            raise InputError(f"{stored[0].file.path}: --deduplicate and --min-side are for images, and this is audio")
        return duplicates.thumbnail(
            to_picture(verified.content) if isinstance(verified.content, np.ndarray) else verified.content
        )

    reader = Reader(dataset)
    with ThreadPoolExecutor(ranks.cores) as pool:

        def compute(span: range, view: int) -> list[np.ndarray | str]:
            stretches = (reader.read_range(start, min(start + _AT_ONCE, span.stop)) for start in span[::_AT_ONCE])
            return [row for stored in stretches for row in pool.map(of_sample, stored)]

        fill(array, len(dataset), chunk_by_chunk(compute), ranks, "thumbnails", dataset.shared, dataset)
    return array


def _usable_rows(verdicts: Verdicts, *arrays: SideArray) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Drops the other samples."""
    for _, chunk in arrays[0].chunks():
        span = arrays[0].span(chunk)
        contents: Any
        for sample, *contents in zip(span, *(array.read(span) for array in arrays), strict=True):
            if reason := next((content for content in contents if isinstance(content, str)), None):
                verdicts.drop([sample], f"unusable: {reason}")
            else:
                yield (
                    sample,
                    [
                        np.frombuffer(content, array.dtype).reshape(-1, array.width)
                        for content, array in zip(contents, arrays, strict=True)
                    ],
                )


def _score(media: SideArray, text: SideArray, verdicts: Verdicts) -> None:
    for sample, (image, captions) in _usable_rows(verdicts, media, text):
        verdicts.scores[sample] = (captions.astype(np.float32) @ image[0].astype(np.float32)).mean()


def _check_pictures(
    pictures: SideArray, dataset: Dataset, settings: CurateSettings, transform: ImageTransform, verdicts: Verdicts
) -> None:
    with tempfile.TemporaryFile(dir=dataset.cache) as file:
        samples: list[int] = []
        for sample, (row,) in _usable_rows(verdicts, pictures):
            if min(duplicates.sizes(row)[0]) < (settings.min_side or 0):
                verdicts.drop([sample], "too small")
            elif verdicts.kept[sample]:
                file.write(row.data)  # a full disk would kill a writer to a map
                samples.append(sample)
        if not (settings.deduplicate and samples):
            return
        file.flush()
        usable = np.asarray(np.memmap(file, np.uint8, "r", shape=(len(samples), pictures.width)))
        _drop_copies(np.array(samples), usable, dataset, transform, verdicts)


def _drop_copies(
    samples: np.ndarray, thumbnails: np.ndarray, dataset: Dataset, transform: ImageTransform, verdicts: Verdicts
) -> None:
    """Of copies, one with a caption is kept before a larger one without."""
    groups, areas = duplicates.duplicate_groups(thumbnails), duplicates.sizes(thumbnails).prod(axis=1)
    suspects = np.flatnonzero(np.bincount(groups)[groups] > 1)
    suspects = suspects[np.argsort(groups[suspects], kind="stable")]

    def copies_in(group: np.ndarray) -> list[tuple[list[int], int]]:
        rows_of: dict[int, list[int]] = {}  # rows that name one file are its captions, and no copies
        merit = {}
        for row, sample in zip(group.tolist(), samples[group].tolist(), strict=True):
            ((part, (entry,)),) = dataset.entries(sample, sample + 1)
            rows_of.setdefault(dataset.identities(sample, part, entry)[0], []).append(row)
            merit[row] = bool(entry.caption_count), areas[row]
        images = {max(rows, key=merit.__getitem__): rows for rows in rows_of.values()}
        copies = duplicates.confirmed_copies(
            sorted(images, key=merit.__getitem__, reverse=True),
            thumbnails,
            lambda row: picture_of(dataset, int(samples[row]), transform)[0],
        )
        return [(images[copy], original) for copy, original in copies]

    with ThreadPoolExecutor(usable_cores()) as pool:
        parts = np.split(suspects, np.flatnonzero(np.diff(groups[suspects])) + 1) if len(suspects) else []
        for copies, original in itertools.chain.from_iterable(pool.map(copies_in, parts)):
            verdicts.drop(samples[copies], "duplicate")
            verdicts.originals[samples[copies]] = samples[original]


def _write(output: str, evaluation: Evaluation, verdicts: Verdicts) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    dataset = evaluation.dataset
    samples = describe_samples(dataset, dataset.metadata_files(evaluation.tokenizer))
    samples = samples.take(dataset.numbers) if dataset.selection else samples
    keys = samples["key"].combine_chunks()
    table = pa.table(
        {
            "key": keys,
            "keep": verdicts.kept,
            "score": pa.array(verdicts.scores, from_pandas=True),
            "reason": pa.array(verdicts.reasons, pa.string()),
            "duplicate_of": keys.take(pa.array(verdicts.originals, mask=verdicts.originals < 0)),
        }
        | {name: samples[name] for name in ("occurrence", "file", "bytes")}
    )
    kept = keys.filter(verdicts.kept)
    if output.endswith(".txt") and pa.compute.any(pa.compute.is_in(keys.filter(~verdicts.kept), kept)).as_py():
        raise InputError(f"--output {output}: some kept and dropped samples share a key. Write .parquet or .csv.")
    with output_file(output) as file:
        if output.endswith(".parquet"):
            pyarrow.parquet.write_table(table, file)
        elif output.endswith(".csv"):
            write_csv(file, [table.column_names])
            write_csv(file, (list(row.values()) for batch in table.to_batches(4096) for row in batch.to_pylist()))
        else:
            file.writelines(f"{key}\n".encode() for key in kept.to_pylist())
    if output.endswith(".txt"):
        note_key_list(output)
