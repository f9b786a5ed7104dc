"""The contrastive losses for a batch in which a sample has more than one image and one caption, or a grade.

Each rank scores its own documents against all ranks' queries, and its own queries against all ranks' documents. A pair
that is relevant is never a negative, whichever samples brought its halves. Tiles are computed again for the gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dali_pipe.index.relations import ABSENT
from dali_pipe.loading.batch import Batch
from trainer.losses import tiles
from trainer.losses.contrastive import ClipLoss, SigLipLoss
from trainer.losses.exchange import all_gather, gather_for_own_part
from trainer.losses.loss import Outputs, Term, Value
from trainer.runtime.ranks import Ranks

# From the ids of documents and of queries, which broadcast but for their last axis, to weights. 0 is not relevant.
Relevance = Callable[[Tensor, Tensor], Tensor]
_HIDDEN = -1e30  # finite, so that an anchor with no negatives has a gradient of 0


@dataclass(frozen=True)
class JudgedPairs:
    """All that the data calls relevant, on the device. See `Relations`."""

    pairs: Tensor
    weights: Tensor
    queries: int

    def __call__(self, documents: Tensor, queries: Tensor) -> Tensor:
        wanted = (documents * self.queries + queries).contiguous()
        places = torch.searchsorted(self.pairs, wanted).clamp_max(len(self.pairs) - 1)
        return torch.where(self.pairs[places] == wanted, self.weights[places], 0).amax(-1)


class _Items(NamedTuple):
    vectors: Tensor
    ids: Tensor

    def blocks(self, chosen: slice) -> "_Items":
        return _Items(*(part[:, chosen].flatten(0, 1) for part in self))


def _log_sum(anchors: Tensor, candidates: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    return (anchors * scale @ candidates.T).masked_fill(weights != 0, _HIDDEN).logsumexp(1)


def _sigmoid_sum(anchors: Tensor, candidates: Tensor, scale: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    logits = anchors * scale @ candidates.T + bias
    factors = torch.where(weights == 0, 1, weights.clamp_min(0))
    return (factors * F.softplus(torch.where(weights > 0, -logits, logits), threshold=40)).sum(1)


class RelevanceLoss(Term):
    """Under a softmax, each of a sample's own pairs competes with its negatives alone, and counts by its weight.

    Under a sigmoid, every relevant pair is a positive with its weight.
    """

    whole_batch = True

    def __init__(self, plain: ClipLoss, relevance: Relevance, captions: int) -> None:
        """`plain` is the loss for bare pairs. A sample's first `captions` texts are its own."""
        self._plain, self._relevance, self._captions = plain, relevance, captions
        self._is_sigmoid = isinstance(plain, SigLipLoss)
        self._tile: Callable = _sigmoid_sum if self._is_sigmoid else _log_sum
        self._weigh: Callable = self._weights

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._tile, self._weigh = compile(self._tile), compile(self._weights)

    def _weights(self, documents: Tensor, queries: Tensor) -> Tensor:
        """Below 0 where either only fills a place."""
        is_absent = (documents[..., 0] == ABSENT) | (queries[..., 0] == ABSENT)
        return torch.where(is_absent, -1, self._relevance(documents, queries))

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        documents, queries = (
            _Items(
                torch.cat([outputs[side][:, None], outputs[f"further_{side}"]], 1),
                torch.cat([batch.arrays[ids] for batch in batches]),
            )
            for side, ids in (("media", "document_ids"), ("text", "query_ids"))
        )
        own_documents, own_queries = documents.blocks(slice(1)), queries.blocks(slice(self._captions))
        scale, count = outputs["logit_scale"], len(outputs["media"])
        terms = (scale, outputs["logit_bias"]) if self._is_sigmoid else (scale,)
        by_document = self._against(own_documents, _of_all_ranks(queries.blocks(slice(None)), ranks), True, *terms)
        candidates = documents.blocks(slice(self._is_sigmoid, None))  # a sigmoid takes each pair once
        if len(candidates.ids):
            by_query = self._against(own_queries, _of_all_ranks(candidates, ranks), False, *terms)
        if self._is_sigmoid:
            return (by_document.sum() + (by_query.sum() if len(candidates.ids) else 0)) / count / self._captions, {}
        weights = self._weigh(documents.ids[:, :1], queries.ids[:, : self._captions])
        weights = weights.clamp_min(0) / (weights >= 0).sum(1, keepdim=True)
        logits = scale * (documents.vectors[:, :1] * queries.vectors[:, : self._captions]).sum(-1)
        both = F.softplus(by_document[:, None] - logits, threshold=40)
        both = both + F.softplus(by_query.view(count, -1) - logits, threshold=40)
        return (weights * both).sum() / count / 2, {}

    def _against(
        self, anchors: _Items, candidates: _Items, are_documents: bool, scale: Tensor, *bias: Tensor
    ) -> Tensor:
        """A value for each anchor."""
        height = max(1, tiles.TILE_ELEMENTS[scale.device.type] // len(candidates.ids))

        def tile(vectors: Tensor, ids: Tensor) -> Tensor:
            pair = (ids[:, None], candidates.ids[None])
            weights = self._weigh(*pair) if are_documents else self._weigh(*pair[::-1])
            return self._tile(vectors, candidates.vectors, scale, weights, *bias)

        if height >= len(anchors.ids):
            return tile(*anchors)
        parts: Iterator = zip(anchors.vectors.split(height), anchors.ids.split(height), strict=True)
        return torch.cat([checkpoint(tile, *part, use_reentrant=False, preserve_rng_state=False) for part in parts])

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float | None:
        return self._plain.of_set(outputs, ranks)


def _of_all_ranks(items: _Items, ranks: Ranks) -> _Items:
    return _Items(gather_for_own_part(items.vectors, ranks), all_gather(items.ids, ranks))
