"""Writing a whole source's embeddings to an NPZ, through files, so that memory does not grow with the source."""

import contextlib
import itertools
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dali_pipe.errors import InputError
from dali_pipe.storage import is_remote
from dali_pipe.transfer import output_file
from trainer.evaluation.embedding import embed_media, embed_tokens
from trainer.evaluation.report import Evaluation
from trainer.evaluation.stored import weights_digest
from trainer.models.encoder import Encoder
from trainer.runtime.ranks import Ranks

VERSION = 1
_COMMENT_BYTES = 50_000  # a zip archive's comment holds 64 KiB


def write_embeddings(encoder: Encoder, evaluation: Evaluation, output: str) -> int:
    """Returns the number of rows. A sample without a caption gets zeros for its text."""
    ranks = evaluation.ranks
    with contextlib.ExitStack() as stack:
        scratch = Path(ranks.on_all(lambda: stack.enter_context(_scratch_for(output))))
        shapes = ranks.gather(_write_own_part(encoder, evaluation, scratch))
        counts, widths, key_lengths = zip(*shapes, strict=True)
        rows, width, key_type = sum(counts), max(widths), f"<U{max(1, *key_lengths)}"
        file = stack.enter_context(output_file(output)) if ranks.is_first else None
        with zipfile.ZipFile(file, "w") if file else contextlib.nullcontext() as archive:
            arrays = [
                ("key", key_type, (rows,), _keys(scratch / "key", key_type)),
                (encoder.spec.modality, "<f4", (rows, width), _pieces(scratch / "media")),
                ("text", "<f4", (rows, width), _pieces(scratch / "text")),
            ]
            for name, dtype, shape, own in arrays:
                _add_array(archive, name, dtype, shape, _of_all_ranks(own, ranks))
            if archive:  # a comment, so that programs which go through the arrays meet no new one
                dataset = evaluation.dataset
                about = {"version": VERSION, "model": model_digest(encoder), "options": vars(dataset.options)}
                about["index"] = dataset.shared.url or str(dataset.cache)
                about["data"] = dataset.sources if len(json.dumps(dataset.sources)) < _COMMENT_BYTES else None
                archive.comment = json.dumps(about).encode()
    return rows


def model_digest(encoder: Encoder) -> str:
    return weights_digest({name: tensor for name, tensor in encoder.weights().items() if not name.startswith("logit_")})


def _scratch_for(output: str) -> tempfile.TemporaryDirectory:
    """Beside the output, where there must be room for as much."""
    if is_remote(output):
        return tempfile.TemporaryDirectory()
    if (path := Path(output).absolute()).is_dir():
        raise InputError(f"--output {output}: is a folder; name a .npz file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent)
    except OSError as error:
        raise InputError(f"--output {output}: cannot be written: {error.strerror}") from error


def _write_own_part(encoder: Encoder, evaluation: Evaluation, scratch: Path) -> tuple[int, int, int]:
    dataset, precision = evaluation.dataset, evaluation.precision
    rows = width = key_length = 0
    with (
        open(scratch / "key", "w") as keys,
        open(scratch / "media", "wb") as media_file,
        open(scratch / "text", "wb") as text_file,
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


def _keys(path: Path, dtype: str) -> Iterator[bytes]:
    with open(path) as file:
        while lines := list(itertools.islice(file, 4096)):
            yield np.array([json.loads(line) for line in lines], dtype).tobytes()


def _pieces(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 22), b"")


def _of_all_ranks(own: Iterator[bytes], ranks: Ranks) -> Iterator[bytes]:
    """Through the network, since nodes need share no disk."""
    for rank in range(ranks.size):
        while piece := ranks.broadcast(next(own, b"") if rank == ranks.rank else b"", rank):
            yield piece


def _add_array(
    archive: zipfile.ZipFile | None, name: str, dtype: str, shape: tuple[int, ...], content: Iterable[bytes]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) if archive else open(os.devnull, "wb") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
        for chunk in content:
            member.write(chunk)
