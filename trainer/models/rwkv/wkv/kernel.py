"""Bidirectional WKV in Triton, with the pivots that `chunked` explains.

One program takes one chunk of one head, and walks outwards over the other chunks as attention kernels do. That is
quadratic in the length, but needs no size x size state in registers, and these sequences are short. The gradient of
the decay is a plain sum of terms: the usual shortcut subtracts running sums, and exp(w) then magnifies their rounding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainer.models.rwkv.wkv import chunked

CHUNK = tl.constexpr(16)
_LEVELS = tl.constexpr(4)
_LARGEST_W = tl.constexpr(chunked.LARGEST_W)
LAUNCH = {"num_warps": 8, "num_stages": 1}


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="tf32x3")  # tensor cores, at float32's accuracy


@triton.jit
def _cells(chunk: tl.tensor, T: tl.tensor, H: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Offsets of this program's head in a chunk, and which of them exist."""
    head = tl.program_id(0).to(tl.int64)
    token, slot = chunk * CHUNK + tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)[None, :]
    return ((head // H * T + token) * H + head % H) * N + slot, (token < T) & (slot < N)


@triton.jit
def _log_decay(W: tl.tensor, at: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real, -tl.exp(tl.minimum(tl.load(W + at, real, 0.0), _LARGEST_W)), 0.0)


@triton.jit
def _halves(level: tl.tensor) -> tuple:
    """For blocks of 2 << level tokens: which tokens lie between each and its pivot, and which pairs straddle it."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    own, other = row >> level, column >> level
    return ((own == other) & tl.where(own % 2 == 1, column < row, column > row)).to(tl.float32), (own ^ other) == 1


@triton.jit
def _towards(direction: tl.tensor) -> tl.tensor:
    """Which tokens lie between each and the chunk's left (-1) or right (1) edge."""
    return ((tl.arange(0, CHUNK)[None, :] - tl.arange(0, CHUNK)[:, None]) * direction > 0).to(tl.float32)


@triton.jit
def forward_kernel(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, U: tl.tensor, Y: tl.tensor,
    T: tl.int32, H: tl.int32, N: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    chunk, chunks, slot = tl.program_id(1), tl.num_programs(1), tl.arange(0, WIDTH)
    at, real = _cells(chunk, T, H, N, WIDTH)
    r, k, v = tl.load(R + at, real, 0.0), tl.load(K + at, real, 0.0), tl.load(V + at, real, 0.0)
    a = _log_decay(W, at, real)
    u = tl.load(U + tl.program_id(0) % H * N + slot, slot < N, 0.0)[None, :]

    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for level in range(_LEVELS):
        between, straddles = _halves(level)
        decay = tl.exp(_dot(between, a))
        scores += tl.where(straddles, _dot(r * decay, tl.trans(k * decay)), 0.0)
    y = _dot(scores, v) + tl.sum(r * u * k, 1)[:, None] * v

    for side in range(2):
        direction = 2 * side - 1
        query = r * tl.exp(_dot(_towards(direction), a))
        crossed = tl.zeros((1, WIDTH), tl.float32)
        other = chunk + direction
        while (other >= 0) & (other < chunks):
            there, exists = _cells(other, T, H, N, WIDTH)
            far_a = _log_decay(W, there, exists)
            key = tl.load(K + there, exists, 0.0) * tl.exp(_dot(_towards(-direction), far_a) + crossed)
            y += _dot(_dot(query, tl.trans(key)), tl.load(V + there, exists, 0.0))
            crossed += tl.sum(far_a, 0)[None, :]
            other += direction
    tl.store(Y + at, y, real)


@triton.jit
def backward_kernel(
    R: tl.tensor, K: tl.tensor, V: tl.tensor, W: tl.tensor, U: tl.tensor, DY: tl.tensor,
    DR: tl.tensor, DK: tl.tensor, DV: tl.tensor, DA: tl.tensor, PAIRS: tl.tensor,
    T: tl.int32, H: tl.int32, N: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """PAIRS[head, i, j] gets what chunks i and j add to the decays between them, and [head, i, i] i's part of du."""
    chunk, chunks, slot = tl.program_id(1), tl.num_programs(1), tl.arange(0, WIDTH)
    at, real = _cells(chunk, T, H, N, WIDTH)
    r, k, v = tl.load(R + at, real, 0.0), tl.load(K + at, real, 0.0), tl.load(V + at, real, 0.0)
    a, dy = _log_decay(W, at, real), tl.load(DY + at, real, 0.0)
    u = tl.load(U + tl.program_id(0) % H * N + slot, slot < N, 0.0)[None, :]
    pairs = PAIRS + (tl.program_id(0).to(tl.int64) * chunks + chunk) * chunks * N + slot

    own = tl.sum(dy * v, 1)[:, None]
    tl.store(pairs + chunk * N, tl.sum(own * r * k, 0), slot < N)
    dr, dk, da = own * u * k, own * u * r, tl.zeros((CHUNK, WIDTH), tl.float32)
    by_score, scores = _dot(dy, tl.trans(v)), tl.zeros((CHUNK, CHUNK), tl.float32)
    for level in range(_LEVELS):
        between, straddles = _halves(level)
        decay, straddling = tl.exp(_dot(between, a)), tl.where(straddles, by_score, 0.0)
        scores += tl.where(straddles, _dot(r * decay, tl.trans(k * decay)), 0.0)
        more_dr, more_dk = decay * _dot(straddling, k * decay), decay * _dot(tl.trans(straddling), r * decay)
        dr, dk = dr + more_dr, dk + more_dk
        da += _dot(tl.trans(between), r * more_dr + k * more_dk)
    dv = _dot(tl.trans(scores), dy) + tl.sum(r * u * k, 1)[:, None] * dy

    for side in range(2):
        direction = 2 * side - 1
        to_edge = tl.exp(_dot(_towards(direction), a))
        side_dr, side_dk = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK, WIDTH), tl.float32)
        crossed = tl.zeros((1, WIDTH), tl.float32)
        other = chunk + direction
        while (other >= 0) & (other < chunks):
            there, exists = _cells(other, T, H, N, WIDTH)
            far_a = _log_decay(W, there, exists)
            far_decay = tl.exp(_dot(_towards(-direction), far_a) + crossed)
            far_k, far_v = tl.load(K + there, exists, 0.0) * far_decay, tl.load(V + there, exists, 0.0)
            pair_dr = to_edge * _dot(_dot(dy, tl.trans(far_v)), far_k)
            tl.store(pairs + other * N, tl.sum(r * pair_dr, 0), slot < N)
            side_dr += pair_dr
            far_r, far_dy = tl.load(R + there, exists, 0.0) * far_decay, tl.load(DY + there, exists, 0.0)
            side_dk += to_edge * _dot(_dot(v, tl.trans(far_dy)), far_r)
            dv += _dot(_dot(k * to_edge, tl.trans(far_r)), far_dy)
            crossed += tl.sum(far_a, 0)[None, :]
            other += direction
        dr, dk = dr + side_dr, dk + side_dk
        da += _dot(_towards(-direction), r * side_dr + k * side_dk)
    tl.store(DR + at, dr, real)
    tl.store(DK + at, dk, real)
    tl.store(DV + at, dv, real)
    tl.store(DA + at, da, real)


def padded_width(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def _launch(kernel: triton.JITFunction, *tensors: Tensor) -> None:
    batch, tokens, heads, size = tensors[0].shape
    kernel[batch * heads, triton.cdiv(tokens, CHUNK.value)](*tensors, tokens, heads, size, padded_width(size), **LAUNCH)


@torch.library.custom_op("daliclip::wkv", mutates_args=())
def triton_wkv(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor) -> Tensor:
    y = r.new_empty(r.shape)
    _launch(forward_kernel, *(tensor.contiguous() for tensor in (r, k, v, w, u)), y)
    return y


@torch.library.custom_op("daliclip::wkv_backward", mutates_args=())
def _backward(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, dy: Tensor) -> list[Tensor]:
    batch, tokens, heads, size = r.shape
    chunks = triton.cdiv(tokens, CHUNK.value)
    dr, dk, dv, da = (r.new_empty(r.shape) for _ in range(4))
    pairs = r.new_empty(batch, heads, chunks, chunks, size)
    _launch(backward_kernel, *(tensor.contiguous() for tensor in (r, k, v, w, u, dy)), dr, dk, dv, da, pairs)
    # A chunk lies between all pairs that have one chunk before it and one after it.
    both_ways = (pairs + pairs.transpose(2, 3)).permute(0, 1, 4, 2, 3).triu(2)
    crossing = torch.nn.functional.pad(both_ways.cumsum(3), (0, 0, 1, -1)).triu(1).sum(4)
    da += crossing.permute(0, 3, 1, 2).repeat_interleave(CHUNK.value, 1)[:, :tokens]
    du = pairs.diagonal(dim1=2, dim2=3).sum((0, 3)).contiguous()
    return [dr, dk, dv, da.mul_(w.clamp(max=chunked.LARGEST_W).exp_().neg_()), du]


triton_wkv.register_fake(lambda r, k, v, w, u: r.new_empty(r.shape))
_backward.register_fake(lambda *tensors: [tensor.new_empty(tensor.shape) for tensor in tensors[:5]])
triton_wkv.register_autograd(
    lambda ctx, dy: tuple(_backward(*ctx.saved_tensors, dy)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
