"""The bidirectional RWKV-6 block that both towers of RWKV-CLIP are made of. Names are those of its checkpoints."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.rwkv.wkv import Wkv

_MIX_RANK, _DECAY_RANK = 32, 64


@dataclass(frozen=True)
class BlockShape:
    width: int
    heads: int
    hidden: int
    layers: int
    grid: int | None = None  # patches along a side in the image tower; None in the text tower
    dropout: float = 0.0

    @property
    def is_text(self) -> bool:
        return self.grid is None

    def shifted(self, x: Tensor) -> Tensor:
        """Each head's channels come from the neighbours in equal shares: two in a text, four in a grid."""
        # A negative pad cuts at one end what the positive one adds at the other.
        if self.grid is None:
            parts = x.unflatten(2, (self.heads, 2, -1)).unbind(3)
            pads = [(1, -1), (-1, 1)]
        else:
            side = math.isqrt(x.shape[1])
            parts = x.reshape(len(x), side, side, self.heads, 4, -1).unbind(4)
            pads = [(1, -1), (-1, 1), (0, 0, 1, -1), (0, 0, -1, 1)]  # type: ignore[list-item]
        return torch.stack([F.pad(part, (0, 0, 0, 0, *pad)) for part, pad in zip(parts, pads, strict=True)], -2).view(
            x.shape
        )


def _channels(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.reshape(1, 1, -1).clone())


def _uniform(limit: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-limit, limit))


def _linear(shape: BlockShape, inputs: int, outputs: int, text_gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    if shape.is_text and text_gain:
        nn.init.orthogonal_(layer.weight, text_gain)
    elif shape.is_text:
        nn.init.zeros_(layer.weight)
    return layer


class TokenMix(nn.Module):
    def __init__(self, shape: BlockShape, layer: int) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        depth, power, channel = layer / (shape.layers - 1), 1 - layer / shape.layers, torch.arange(width)
        ramp, spread = (channel / width) ** power, channel / (width - 1)
        self.time_maa_x, self.time_maa_w, self.time_maa_k = (_channels(1 - ramp) for _ in range(3))
        self.time_maa_v = _channels(1 - ramp - 0.3 * depth)
        self.time_maa_r, self.time_maa_g = (_channels(1 - ramp.sqrt()) for _ in range(2))
        down, up = (0.0, 0.01) if shape.is_text else (1e-4, 1e-4)
        self.time_maa_w1, self.time_maa_w2 = _uniform(down, width, 5 * _MIX_RANK), _uniform(up, 5, _MIX_RANK, width)
        self.time_decay = _channels(-6 + 5 * spread ** (0.7 + 1.3 * depth))
        self.time_decay_w1, self.time_decay_w2 = _uniform(down, width, _DECAY_RANK), _uniform(up, _DECAY_RANK, width)
        self.time_faaaa = nn.Parameter((depth * (1 - spread) + 0.1 * ((channel + 1) % 3 - 1)).view(shape.heads, -1))
        self.receptance, self.key, self.value, self.gate, self.output = (
            _linear(shape, width, width, gain) for gain in (1, 0.1, 1, 0.1, 0)
        )
        self.ln_x = nn.GroupNorm(shape.heads, width, eps=6.4e-4 if shape.is_text else 1e-5)
        nn.init.constant_(self.ln_x.weight, ((layer + 1) / shape.layers) ** 0.7 if shape.is_text else 1)

    def forward(self, x: Tensor, wkv: Wkv) -> Tensor:
        change = self.shape.shifted(x) - x
        hints = torch.tanh(torch.addcmul(x, change, self.time_maa_x) @ self.time_maa_w1).split(_MIX_RANK, -1)
        bases = self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g
        xw, xk, xv, xr, xg = (
            torch.addcmul(x, change, base + hint @ up)
            for base, hint, up in zip(bases, hints, self.time_maa_w2.unbind(), strict=True)
        )
        w = self.time_decay + torch.tanh(xw @ self.time_decay_w1) @ self.time_decay_w2
        inputs = [
            part.to(w.dtype).unflatten(2, (self.shape.heads, -1))
            for part in (self.receptance(xr), self.key(xk), self.value(xv), w)
        ]
        with torch.autocast(x.device.type, enabled=False):
            y = wkv(*inputs, self.time_faaaa)  # type: ignore[call-arg]
            # The group norm, as a layer norm over each head: torch's group norm is slow on such small groups.
            y = F.layer_norm(y, y.shape[-1:], eps=self.ln_x.eps).flatten(2)
        return self.output(torch.addcmul(self.ln_x.bias, y, self.ln_x.weight) * F.silu(self.gate(xg)))


class ChannelMix(nn.Module):
    def __init__(self, shape: BlockShape, layer: int) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        ramp = (torch.arange(width) / width) ** (1 - layer / shape.layers)
        if shape.is_text:
            self.time_maa_k, self.time_maa_r = _channels(1 - ramp), _channels(1 - ramp)
        else:  # the image tower stores one minus the same thing, and weight decay acts on what is stored
            self.spatial_mix_k, self.spatial_mix_r = _channels(ramp), _channels(ramp)
        self.key = _linear(shape, width, shape.hidden, 0.5 * (shape.hidden / width) ** 0.5)
        self.receptance, self.value = _linear(shape, width, width, 0), _linear(shape, shape.hidden, width, 0)

    def forward(self, x: Tensor) -> Tensor:
        shares = (
            (self.time_maa_k, self.time_maa_r)
            if self.shape.is_text
            else (1 - self.spatial_mix_k, 1 - self.spatial_mix_r)
        )
        change = self.shape.shifted(x) - x
        xk, xr = (torch.addcmul(x, change, share) for share in shares)
        return torch.sigmoid(self.receptance(xr)) * self.value(F.relu(self.key(xk)).square())


class RwkvBlock(nn.Module):
    def __init__(self, shape: BlockShape, layer: int) -> None:
        super().__init__()
        self.ln0 = nn.LayerNorm(shape.width) if layer == 0 else nn.Identity()
        self.ln1, self.ln2 = nn.LayerNorm(shape.width), nn.LayerNorm(shape.width)
        self.att, self.ffn = TokenMix(shape, layer), ChannelMix(shape, layer)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor, wkv: Wkv, paths: Tensor | None) -> Tensor:
        """`paths` [2, batch, 1, 1] scale the two branches: drop path, drawn outside so that blocks compile alike."""
        x = self.ln0(x)
        mixed = self.att(self.ln1(x), wkv)
        x = self.dropout(x + (mixed if paths is None else mixed * paths[0]))
        mixed = self.ffn(self.ln2(x))
        return self.dropout(x + (mixed if paths is None else mixed * paths[1]))
