"""Documents and queries that are made of both an image and a text."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from dali_pipe.feed.layout import Layout

USUAL_TITLE_WEIGHT = 0.5


def with_titles(media: Tensor, titles: Tensor, has_title: Tensor, weight: float | None) -> Tensor:
    """All are of unit length."""
    share = has_title[..., None] * (USUAL_TITLE_WEIGHT if weight is None else weight)
    return F.normalize((1 - share) * media + share * titles, dim=-1)


def documents_and_queries(
    media: Tensor, text: Tensor, layout: Layout, arrays: Mapping[str, Tensor], title_weight: float | None
) -> dict[str, Tensor]:
    """From a batch's embeddings to outputs with a row for each sample."""
    media, text = (
        rows.unflatten(0, (count, -1)).transpose(0, 1) for rows, count in ((media, layout.media), (text, layout.texts))
    )
    if "caption_places" in arrays:
        text = text.take_along_dim(arrays["caption_places"][..., None], 1)
    documents, query = media[:, : layout.documents], text[:, 0]
    if layout.has_titles:
        documents = with_titles(documents, text[:, layout.queries :], arrays["has_title"], title_weight)
    if layout.has_query_media:
        has_text, has_media = arrays["query_parts"][..., None].unbind(1)
        query = F.normalize(has_text * query + has_media * media[:, -1], dim=-1)
    further = {"further_media": documents[:, 1:], "further_text": text[:, 1 : layout.queries]}
    return {"media": documents[:, 0], "text": query} | further
