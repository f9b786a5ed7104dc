"""Writing a whole source's embeddings to an NPZ, through files, so that memory does not grow with the source."""

import itertools
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dali_pipe.errors import InputError
from dali_pipe.storage import atomic_write
from trainer.evaluation.embedding import embed_media, embed_tokens
from trainer.evaluation.report import Evaluation
from trainer.models.encoder import Encoder


def write_embeddings(encoder: Encoder, evaluation: Evaluation, output: Path) -> int:
    """Returns the number of rows. A sample without a caption gets zeros for its text."""
    ranks = evaluation.ranks
    scratch = Path(ranks.on_first(lambda: _make_scratch(output)))
    try:
        shapes = ranks.gather(_write_own_part(encoder, evaluation, scratch))
        counts, widths, key_lengths = zip(*shapes, strict=True)
        rows, width, key_length = sum(counts), max(widths), max(key_lengths)
        if ranks.is_first:
            with atomic_write(output) as file, zipfile.ZipFile(file, "w") as archive:
                key_type = f"<U{max(1, key_length)}"
                _add_array(archive, "key", key_type, (rows,), _keys(scratch, ranks.size, key_type))
                for name, part in ((encoder.spec.modality, "media"), ("text", "text")):
                    _add_array(archive, name, "<f4", (rows, width), _chunks(scratch, ranks.size, part))
        return rows
    finally:
        if ranks.is_first:
            shutil.rmtree(scratch, ignore_errors=True)


def _make_scratch(output: Path) -> str:
    if output.is_dir():
        raise InputError(f"--output {output}: is a folder; name a .npz file")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix=f".{output.name}.", dir=output.absolute().parent)
    except OSError as error:
        raise InputError(f"--output {output}: cannot be written: {error.strerror}") from error


def _write_own_part(encoder: Encoder, evaluation: Evaluation, scratch: Path) -> tuple[int, int, int]:
    rank, dataset, precision = evaluation.ranks.rank, evaluation.dataset, evaluation.precision
    rows = width = key_length = 0
    with (
        open(scratch / f"key-{rank}", "w") as keys,
        open(scratch / f"media-{rank}", "wb") as media_file,
        open(scratch / f"text-{rank}", "wb") as text_file,
    ):
        for batch in evaluation.batches():
            media = embed_media(encoder, batch.media, precision).cpu().numpy()
            text = np.zeros_like(media)
            if captions := [info.tokens[0] for info in batch.info if info.tokens]:
                text[batch.lengths > 0] = embed_tokens(
                    encoder, captions, dataset.context_length, dataset.pad_id, precision
                ).cpu()
            media_file.write(media.tobytes())
            text_file.write(text.tobytes())
            keys.writelines(json.dumps(info.key) + "\n" for info in batch.info)
            rows, width, key_length = (
                rows + len(batch),
                media.shape[1],
                max(key_length, *(len(info.key) for info in batch.info)),
            )
    return rows, width, key_length


def _keys(scratch: Path, ranks: int, dtype: str) -> Iterator[bytes]:
    for rank in range(ranks):
        with open(scratch / f"key-{rank}") as file:
            while lines := list(itertools.islice(file, 4096)):
                yield np.array([json.loads(line) for line in lines], dtype).tobytes()


def _chunks(scratch: Path, ranks: int, part: str) -> Iterator[bytes]:
    for rank in range(ranks):
        with open(scratch / f"{part}-{rank}", "rb") as file:
            while chunk := file.read(1 << 22):
                yield chunk


def _add_array(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], content: Iterable[bytes]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        for chunk in content:
            member.write(chunk)
