"""Embedding documents and queries, either of which may be an image with a text."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.errors import Unusable
from dali_pipe.index.reader import Reader
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import Batch
from dali_pipe.sources.judgements import Query
from dali_pipe.storage import fs
from trainer.evaluation.embedding import embed_media, embed_shared_texts, embed_tokens
from trainer.evaluation.report import Evaluation
from trainer.models.documents import with_titles
from trainer.models.encoder import Encoder


@contextlib.contextmanager
def _at_full_width(encoder: Encoder) -> Iterator[int | None]:
    """--dim cuts the mixed vector, as it does one that is stored."""
    width, encoder.media.width, encoder.text.width = encoder.media.width, None, None
    try:
        yield width
    finally:
        encoder.media.width = encoder.text.width = width


@torch.no_grad()
def embed_documents(encoder: Encoder, batch: Batch, evaluation: Evaluation) -> Tensor:
    dataset, precision = evaluation.dataset, evaluation.precision
    with _at_full_width(encoder) as width:
        with precision.autocast():
            vectors = F.normalize(encoder.media.of_batch(batch).float(), dim=-1)
        if titled := {row: info.roles.tokens[0] for row, info in enumerate(batch.info) if info.roles.title}:
            titles = embed_tokens(encoder, list(titled.values()), dataset.context_length, dataset.pad_id, precision)
            has_title = torch.ones((), device=vectors.device)
            vectors[list(titled)] = with_titles(vectors[list(titled)], titles, has_title, evaluation.title_weight)
    return F.normalize(vectors[:, :width], dim=-1) if width else vectors


@torch.no_grad()
def embed_queries(encoder: Encoder, queries: Sequence[Query], evaluation: Evaluation) -> tuple[Tensor, dict[int, str]]:
    """On every rank. Also gives the reason for each whose image is unusable."""
    ranks, having = evaluation.ranks, [at for at, query in enumerate(queries) if query.media is not None]
    tokens = TokenCodec(evaluation.tokenizer).encode([query.text for query in queries])
    with _at_full_width(encoder) as width:
        vectors = embed_shared_texts(encoder, tokens, evaluation)
        of_rank = dict(_embed_files(encoder, {at: queries[at] for at in having[ranks.rank :: ranks.size]}, evaluation))
    images = {at: found for part in ranks.gather(of_rank) for at, found in part.items()} if having else {}
    for at, found in images.items():
        if not isinstance(found, str):
            vectors[at] = vectors[at] * bool(queries[at].text) + torch.from_numpy(found).to(vectors)
    return F.normalize(vectors[:, :width], dim=-1), {at: of for at, of in images.items() if isinstance(of, str)}


def _embed_files(
    encoder: Encoder, queries: dict[int, Query], evaluation: Evaluation
) -> Iterator[tuple[int, np.ndarray | str]]:
    from dali_pipe.loading.decoder import decode_checked

    reader, transform, places = Reader(evaluation.dataset.with_further_files()), evaluation.transform, list(queries)
    for start in range(0, len(places), evaluation.batch_size):
        evaluation.beat()
        checked = {}
        for at in places[start : start + evaluation.batch_size]:
            try:
                if isinstance(place := queries[at].media, int):
                    data = reader.read_range(place, place + 1)[0][2]
                else:
                    data = fs.read_whole(str(place)) if fs.stat(str(place)) else "missing file"
                if isinstance(data, str):
                    raise Unusable(data)
                checked[at] = transform.check(data)
                transform.check(data, distrust=True)  # so that one damaged file fails alone
            except Unusable as reason:
                checked.pop(at, None)
                yield at, str(reason)
        if checked:
            media = decode_checked(transform, list(checked.values()), evaluation.ranks.cores)
            media = torch.utils._pytree.tree_map(lambda part: part.to(evaluation.ranks.device), media)
            yield from zip(checked, embed_media(encoder, media, evaluation.precision).cpu().numpy(), strict=True)
