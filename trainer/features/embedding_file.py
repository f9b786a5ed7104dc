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
from dali_pipe.sources.columns import NONE
from dali_pipe.storage import fs
from dali_pipe.storage.transfer import Cache, local_home, output_file
from trainer.data.filling import Rows, chunk_by_chunk, fill
from trainer.evaluation.documents import embed_documents
from trainer.evaluation.embedding import embed_tokens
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
    has_media = dataset.source_options[0].media_column != NONE
    arrays = (encoder.spec.modality, "text") if has_media else ("text",)
    name = ranks.on_first(lambda: digest(inputs, dataset.media_stamp(), encoder.media.width, evaluation.title_weight))
    codec = TokenCodec(evaluation.tokenizer)
    scratch = ranks.on_all(lambda: _scratch_for(output))
    rows = SideArray(scratch / f"rows-{name}", len(dataset), len(arrays) * feature_width(encoder), "<f4")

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

    of_texts = chunk_by_chunk(lambda span, _: _text_rows(span, encoder, codec, evaluation))
    fill(rows, len(dataset), compute if has_media else of_texts, ranks, "embeddings", Cache(scratch), dataset)
    try:
        count, key_length = ranks.on_first(lambda: _survey(rows, evaluation))
    except InputError as error:
        if "--max-bad-share" not in str(error):  # else the rows serve the next try
            discard()
        raise
    ranks.on_first(lambda: _write(rows, count, key_length, arrays, model, evaluation, output))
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
        media = embed_documents(encoder, batch, evaluation).cpu().numpy()
        text = np.zeros_like(media)
        captions = {row: info.tokens[0] for row, info in enumerate(batch.info) if info.tokens}
        if captions := {row: ids for row, ids in captions.items() if not codec.is_unreadable(ids)}:
            text[list(captions)] = embed_tokens(
                encoder, list(captions.values()), dataset.context_length, dataset.pad_id, precision
            ).cpu()
        rows = dict(zip(batch.samples.tolist(), np.concatenate([media, text], 1), strict=True))
    reasons = (bad.reason for bad in batch.bad)
    return [rows[sample] if sample in rows else next(reasons) for sample in asked]


def _text_rows(span: range, encoder: Encoder, codec: TokenCodec, evaluation: Evaluation) -> Rows:
    entries = [entry for _, of_part in evaluation.dataset.entries(span.start, span.stop) for entry in of_part]
    rows: list[np.ndarray | str] = [entry.texts().problem or "no text that the model can read" for entry in entries]
    tokens = {at: entry.tokens(0).tolist() for at, entry in enumerate(entries) if entry.caption_count}
    readable = [at for at, ids in tokens.items() if not codec.is_unreadable(ids)]
    for start in range(0, len(readable), evaluation.batch_size):
        chosen = readable[start : start + evaluation.batch_size]
        captions = [tokens[at] for at in chosen]
        vectors = embed_tokens(encoder, captions, codec.context_length, codec.pad_id, evaluation.precision)
        for at, vector in zip(chosen, vectors.cpu().numpy(), strict=True):
            rows[at] = vector
    return rows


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
    rows: SideArray,
    count: int,
    key_length: int,
    arrays: tuple[str, ...],
    model: str,
    evaluation: Evaluation,
    output: str,
) -> None:
    def usable() -> Iterator[tuple[str, bytes]]:
        return ((key, row) for _, key, row in _samples(rows, evaluation) if isinstance(row, bytes))

    dataset, key_type, width = evaluation.dataset, f"<U{key_length}", rows.width // len(arrays)
    about = {"version": VERSION, "model": model, "options": vars(dataset.options)}
    about["pixel_range"] = getattr(evaluation.transform, "pixel_range", ())
    about["index"] = dataset.shared.url or str(dataset.cache)
    about["data"] = sets if len(json.dumps(sets := list(map(str, dataset.sets)))) < _COMMENT_BYTES else None
    with output_file(output, rows.folder) as file, zipfile.ZipFile(file, "w") as archive:
        _add_array(archive, "key", key_type, (count,), (np.array(key, key_type).tobytes() for key, _ in usable()))
        for at, name in enumerate(arrays):
            part = slice(4 * width * at, 4 * width * (at + 1))
            _add_array(archive, name, "<f4", (count, width), (row[part] for _, row in usable()))
        archive.comment = json.dumps(about).encode()  # so that programs which go through the arrays meet no new one


def _add_array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], rows: Iterable[bytes]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        member.writelines(rows)
