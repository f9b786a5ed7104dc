"""daliclip curate: a verdict for each sample."""

import dataclasses
import functools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.feed import side_arrays
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.reader import Reader, Stored
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.tools import duplicates
from dali_pipe.tools.judging import Checks, judged
from dali_pipe.tools.outputs import picture_beside
from dali_pipe.tools.sheet import save_picture, to_picture
from dali_pipe.tools.verdict_file import check_room_for, write_verdicts
from dali_pipe.tools.verdict_sheet import curation_sheet
from dali_pipe.tools.verdicts import REASONS, Verdicts
from dali_pipe.tools.verify import verify
from trainer.data.filling import fill, located, media_keys, stretch_by_stretch
from trainer.data.opening import image_transform
from trainer.data.row_store import Compute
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
    ranks.on_first(lambda: check_room_for(settings.output, len(dataset)))
    transform = image_transform(blueprint.spec, settings)
    pictures = _store_thumbnails(evaluation, transform) if settings.deduplicate or settings.min_side else None
    embeddings = None
    if settings.model:
        ranks.on_first(lambda: check_captions_are_known(dataset, TokenCodec(evaluation.tokenizer)))
        encoder = blueprint.build().to(ranks.device).eval()
        outputs = FeatureCache(encoder, ranks, evaluation.precision, True, "the model", settings.decode_threads)
        embeddings = outputs.of_media(dataset, evaluation.transform), outputs.of_captions(dataset)

    def write(verdicts: Verdicts | None) -> str:
        assert verdicts
        write_verdicts(settings.output, verdicts, dataset, evaluation.tokenizer)
        sheet = settings.sheet or picture_beside(settings.output)
        save_picture(curation_sheet(dataset, verdicts, transform), sheet)
        kept, *counts = verdicts.counts()
        dropped = Counter(dict(zip(REASONS[1:], counts, strict=True)))
        lines = [f"kept {kept:,} of {len(dataset):,} samples; wrote {settings.output} and {sheet}"]
        return "\n".join(lines + [f"{reason}: {count:,}" for reason, count in dropped.most_common() if count])

    checks = Checks(embeddings, pictures, settings.min_side or 0, settings.deduplicate, settings.keep_share)
    with judged(dataset, checks, transform, ranks) as verdicts:
        summary = ranks.on_first(lambda: write(verdicts))
    return summary if ranks.is_first else None


def _store_thumbnails(evaluation: Evaluation, transform: ImageTransform) -> SideArray:
    dataset, ranks, limit = evaluation.dataset, evaluation.ranks, (transform.max_pixels, transform.pixel_range)
    described = SideArray(dataset.cache.folder, duplicates.ROW_BYTES, "u1"), (side_arrays.VERSION, limit), np.zeros(1)
    array = located("thumbnails", lambda: described, dataset, ranks)

    def of_sample(stored: Stored) -> np.ndarray | str:
        if isinstance(verified := verify(stored, transform, needs_captions=False), BadSample):
            return verified.reason
        if verified.content is None:
            raise InputError(f"{stored[0].file.path}: --deduplicate and --min-side are for images, and this is audio")
        return duplicates.thumbnail(
            to_picture(verified.content) if isinstance(verified.content, np.ndarray) else verified.content
        )

    def compute(reader: Reader, span: range, view: int) -> list[np.ndarray | str]:
        stretches = (reader.read_range(start, min(start + _AT_ONCE, span.stop)) for start in span[::_AT_ONCE])
        return [row for stored in stretches for row in pool.map(of_sample, stored)]

    def make(samples: Dataset) -> Compute:
        return stretch_by_stretch(functools.partial(compute, Reader(samples)))

    with ThreadPoolExecutor(ranks.cores) as pool:
        return fill(array, dataset, media_keys(dataset, ranks), make, ranks, "thumbnails")
