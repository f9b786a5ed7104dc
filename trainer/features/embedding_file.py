"""Writing a whole source's embeddings to an NPZ. They are kept piece by piece, so a stopped pass carries on."""

import contextlib
import itertools
import json
import shutil
import zipfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.identity import SampleNames
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import Batch
from dali_pipe.storage import fs
from dali_pipe.storage.transfer import Cache, local_home, output_file
from trainer.data.filling import Rows, fill
from trainer.evaluation.embedding import embed_media, embed_tokens
from trainer.evaluation.report import Evaluation
from trainer.features.cache import weights_digest
from trainer.models.encoder import Encoder
from trainer.models.trial_input import feature_width

VERSION = 1
_COMMENT_BYTES = 50_000  # a zip archive's comment holds 64 KiB


def write_embeddings(encoder: Encoder, evaluation: Evaluation, output: str) -> int:
    """Returns the number of rows. A sample without a caption that the model can read gets zeros for its text."""
    ranks, dataset, model = evaluation.ranks, evaluation.dataset, model_digest(encoder)
    inputs = model, encoder.spec.config, evaluation.transform, evaluation.precision.name, dataset.fingerprint
    name = ranks.on_first(lambda: digest(inputs, dataset.media_stamp()))
    codec = TokenCodec(evaluation.tokenizer)
    scratch = ranks.on_all(lambda: _scratch_for(output))
    rows = SideArray(scratch / f"rows-{name}", len(dataset), 2 * feature_width(encoder), "<f4")

    def compute(spans: list[range], view: int) -> Generator[Rows, None, None]:
        whole, size = range(spans[0].start, spans[-1].stop), evaluation.batch_size
        with contextlib.closing(iter(evaluation.loader(whole))) as batches:
            asked = (whole[start : start + size] for start in range(0, len(whole), size))
            each = (
                row for pair in zip(asked, batches, strict=True) for row in _rows_of(*pair, encoder, codec, evaluation)
            )
            yield from (list(itertools.islice(each, len(span))) for span in spans)

    def discard() -> None:
        for folder in scratch.glob("rows-*"):
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            scratch.rmdir()

    fill(rows, len(dataset), compute, ranks, "embeddings", Cache(scratch), dataset)
    try:
        count, key_length = ranks.on_first(lambda: _survey(rows, evaluation))
    except InputError as error:
        if "--max-bad-share" not in str(error):  # else the rows serve the next try
            discard()
        raise
    ranks.on_first(lambda: _write(rows, count, key_length, encoder.spec.modality, model, evaluation, output))
    discard()
    return count


def model_digest(encoder: Encoder) -> str:
    return weights_digest({name: tensor for name, tensor in encoder.weights().items() if not name.startswith("logit_")})


def _scratch_for(output: str) -> Path:
    """Beside the output, where there must be room for as much."""
    place = fs.absolute(output)
    scratch = local_home("embeddings", place) if fs.is_remote(place) else Path(f"{place}.partial")
    try:
        scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {output}: cannot be written: {error.strerror}") from error
    return scratch


def _rows_of(asked: range, batch: Batch, encoder: Encoder, codec: TokenCodec, evaluation: Evaluation) -> Rows:
    """Each sample's two embeddings end to end, or why it has none."""
    dataset, precision, rows = evaluation.dataset, evaluation.precision, {}
    if len(batch):
        media = embed_media(encoder, batch.media, precision).cpu().numpy()
        text = np.zeros_like(media)
        captions = {row: info.tokens[0] for row, info in enumerate(batch.info) if info.tokens}
        if captions := {row: ids for row, ids in captions.items() if not codec.is_unreadable(ids)}:
            text[list(captions)] = embed_tokens(
                encoder, list(captions.values()), dataset.context_length, dataset.pad_id, precision
            ).cpu()
        rows = dict(zip(batch.samples.tolist(), np.concatenate([media, text], 1), strict=True))
    reasons = (bad.reason for bad in batch.bad)
    return [rows[sample] if sample in rows else next(reasons) for sample in asked]


def _samples(rows: SideArray, evaluation: Evaluation) -> Iterator[tuple[str, str, bytes | str]]:
    """Each one's file, key and row."""
    names = SampleNames(evaluation.dataset)
    for span in (rows.span(chunk) for _, chunk in rows.chunks()):
        stretches = evaluation.dataset.entries(span.start, span.stop)
        named = ((part.file.path, names.of(part, entry)) for part, entries in stretches for entry in entries)
        yield from ((*name, row) for name, row in zip(named, rows.read(span), strict=True))


def _survey(rows: SideArray, evaluation: Evaluation) -> tuple[int, int]:
    """How many samples have a row, and the length of their longest key."""
    count, longest, example = 0, 1, None
    for file, key, row in _samples(rows, evaluation):
        if isinstance(row, str):
            example = example or BadSample(file, key, row)
        else:
            count, longest = count + 1, max(longest, len(key))
    evaluation.judge_bad_samples(rows.samples - count, example)
    return count, longest


def _write(
    rows: SideArray, count: int, key_length: int, modality: str, model: str, evaluation: Evaluation, output: str
) -> None:
    def usable() -> Iterator[tuple[str, bytes]]:
        return ((key, row) for _, key, row in _samples(rows, evaluation) if isinstance(row, bytes))

    dataset, key_type, width = evaluation.dataset, f"<U{key_length}", rows.width // 2
    about = {"version": VERSION, "model": model, "options": vars(dataset.options)}
    about["pixel_range"] = getattr(evaluation.transform, "pixel_range", ())
    about["index"] = dataset.shared.url or str(dataset.cache)
    about["data"] = sets if len(json.dumps(sets := list(map(str, dataset.sets)))) < _COMMENT_BYTES else None
    with output_file(output, rows.folder) as file, zipfile.ZipFile(file, "w") as archive:
        _add_array(archive, "key", key_type, (count,), (np.array(key, key_type).tobytes() for key, _ in usable()))
        _add_array(archive, modality, "<f4", (count, width), (row[: 4 * width] for _, row in usable()))
        _add_array(archive, "text", "<f4", (count, width), (row[4 * width :] for _, row in usable()))
        archive.comment = json.dumps(about).encode()  # so that programs which go through the arrays meet no new one


def _add_array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], rows: Iterable[bytes]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        member.writelines(rows)
