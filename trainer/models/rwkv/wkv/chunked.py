"""Bidirectional WKV as matrix products over chunks of tokens. It runs on any device, and compiles.

Token s reaches token t through the product of the decays between them. Writing that as a ratio of two running
products would overflow, so each pair is instead split at a pivot that lies between its two tokens, and both factors
stay at most 1. Inside a chunk the pivots are the middles of blocks of 2, 4, 8, ... tokens; between chunks they are the
chunks' edges, with a state carried across.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# exp(-exp(10)) is exactly 0 even in float64, so this cap changes nothing but keeps infinities out of the sums.
LARGEST_W = 10.0
_LONGEST_CHUNK = 32
_CPU_SLICE = 1 << 18  # elements of an input that are worked on at once, so that they stay in the cache


def chunked_wkv(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> Tensor:
    """r, k, v and w are [batch, tokens, heads, size], and u is [heads, size]."""
    whole = r.is_cuda or torch.compiler.is_compiling()
    size = len(r) if whole else max(1, _CPU_SLICE // r[0].numel())
    slices = zip(*(tensor.split(size) for tensor in (r, k, v, w)), strict=True)
    # The backward pass recomputes, because the intermediates are some forty times the inputs.
    parts = [checkpoint(_wkv, *part, u, use_reentrant=False, preserve_rng_state=False) for part in slices]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _wkv(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> Tensor:
    tokens = r.shape[1]
    chunks = -(-tokens // _LONGEST_CHUNK)
    length = -(-tokens // chunks)

    def in_chunks(x: Tensor) -> Tensor:  # [chunks, batch, heads, length, size]
        x = F.pad(x, (0, 0, 0, 0, 0, chunks * length - tokens)) if chunks * length > tokens else x
        return x.unflatten(1, (chunks, length)).permute(1, 0, 3, 2, 4).contiguous()

    r, k, v, log_decay = (in_chunks(x) for x in (r, k, v, -w.clamp(max=LARGEST_W).exp()))
    row = torch.arange(length, device=r.device)[:, None]
    column = row.T

    def decay_over(tokens_between: Tensor) -> Tensor:
        return (tokens_between.to(r.dtype) @ log_decay).exp()

    scores = torch.diag_embed((r * u[:, None] * k).sum(-1))
    for level in range((length - 1).bit_length()):
        own, other = row >> level, column >> level
        to_pivot = decay_over((own == other) & torch.where(own % 2 == 1, column < row, column > row))
        scores = torch.where(own ^ other == 1, (r * to_pivot) @ (k * to_pivot).mT, scores)
    y = scores @ v

    if chunks > 1:
        to_start, to_end = decay_over(column < row), decay_over(column > row)
        across = log_decay.sum(-2).exp()[..., None].unbind()
        rightward = _carry(((k * to_end)[:-1].mT @ v[:-1]).unbind(), across[:-1])
        leftward = _carry(((k * to_start)[1:].mT @ v[1:]).unbind()[::-1], across[:0:-1])[::-1]
        from_left, from_right = (r * to_start)[1:] @ torch.stack(rightward), (r * to_end)[:-1] @ torch.stack(leftward)
        y = y + F.pad(from_left, (0, 0) * 4 + (1, 0)) + F.pad(from_right, (0, 0) * 4 + (0, 1))
    return y.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens]


def _carry(additions: tuple[Tensor, ...], decays: tuple[Tensor, ...]) -> list[Tensor]:
    """The state after each chunk."""
    states = [additions[0]]
    for addition, decay in zip(additions[1:], decays[1:], strict=True):
        states.append(torch.addcmul(addition, decay, states[-1]))
    return states
