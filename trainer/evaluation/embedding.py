"""Unit-length embeddings, without gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.device import to_device
from dali_pipe.feed.packing import padded
from trainer.evaluation.report import Evaluation
from trainer.models.encoder import Encoder
from trainer.runtime.precision import Precision


@torch.no_grad()
def embed_media(encoder: Encoder, media: Any, precision: Precision) -> Tensor:
    with precision.autocast():
        return F.normalize(encoder.encode_media(media).float(), dim=-1)


@torch.no_grad()
def embed_tokens(
    encoder: Encoder, captions: Sequence[Sequence[int]], context: int, pad_id: int, precision: Precision
) -> Tensor:
    tokens, lengths = padded(captions, context, pad_id)
    with precision.autocast():
        return F.normalize(encoder.encode_text(to_device(tokens, precision.device), lengths).float(), dim=-1)


def embed_shared_texts(
    encoder: Encoder, captions: Sequence[Sequence[int]], evaluation: Evaluation, size: int = 0
) -> Tensor:
    """Embed a list that all ranks hold, a part on each, and give the whole result to all."""
    ranks, dataset, size = evaluation.ranks, evaluation.dataset, size or evaluation.batch_size
    of_rank = captions[len(captions) * ranks.rank // ranks.size : len(captions) * (ranks.rank + 1) // ranks.size]
    parts = []
    for start in range(0, len(of_rank), size):
        evaluation.beat()
        parts.append(
            embed_tokens(
                encoder, of_rank[start : start + size], dataset.context_length, dataset.pad_id, evaluation.precision
            )
        )
    return gather_rows(parts, evaluation)


def gather_rows(parts: list[Tensor], evaluation: Evaluation) -> Tensor:
    """All ranks' rows in order, on this rank's device. Ranks may have different numbers of them, or none."""
    of_rank = torch.cat(parts).cpu().numpy() if parts else None
    parts.clear()
    arrays = [array for array in evaluation.ranks.gather(of_rank) if array is not None]
    return torch.from_numpy(arrays[0] if len(arrays) == 1 else np.concatenate(arrays)).to(evaluation.ranks.device)
