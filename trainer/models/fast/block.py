"""The transformer block. A tower's last one finishes only the tokens that get pooled."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.float8 import Float8Linear
from trainer.models.token_linear import TokenLinear

# None keeps every token. A number picks that token of each row, and a tensor those cells of all rows end to end.
Pooled = int | Tensor | None


class Block(nn.Module):
    """Takes a library's block's place, with the same modules under the same names. A subclass knows those names."""

    def __init__(self, home: nn.Module, heads: int) -> None:
        super().__init__()
        self.heads = heads
        for name, child in home.named_children():
            self.add_module(name, child)
        for module in self.modules():
            if type(module) is nn.Linear:
                module.__class__ = TokenLinear

    def __getattr__(self, name: str) -> Any:  # a module's type is unknown to the type checker
        return super().__getattr__(name)

    def attention_norm(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def attention_inputs(self) -> Sequence[Any]:
        """The linear layers for queries, keys and values: one for all three, or one each."""
        raise NotImplementedError

    def attention_output(self, mixed: Tensor) -> Tensor:
        raise NotImplementedError

    def feed_forward(self, x: Tensor) -> Tensor:
        """With its norm."""
        raise NotImplementedError

    def forward(self, x: Tensor, mask: Tensor | None, rotations: Tensor | None, pooled: Pooled) -> Tensor:
        normed, layers = in_product_type(self.attention_norm(x)), self.attention_inputs()
        if isinstance(pooled, int) and rotations is None and _are_bare(layers):
            x, mixed = x[:, pooled], _attend_from_token(normed, pooled, layers, self.heads)
        else:
            q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in _queries_keys_values(normed, layers))
            if rotations is not None:
                q, k = _rotated(q, rotations), _rotated(k, rotations)
            q = q[:, pooled, None] if isinstance(pooled, int) else q
            mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
            mixed = mixed.transpose(1, 2).flatten(2)
            if isinstance(pooled, int):
                x, mixed = x[:, pooled], mixed[:, 0]
            elif pooled is not None:
                x, mixed = x.flatten(0, 1)[pooled], mixed.flatten(0, 1)[pooled]
        # A float32 layer scale must not widen the stream.
        x = (x + self.attention_output(mixed)).to(x.dtype)
        return (x + self.feed_forward(x)).to(x.dtype)


def run_blocks(blocks: Any, x: Tensor, mask: Tensor | None, rotations: Tensor | None, pooled: Pooled) -> Tensor:
    *early, last = blocks
    for block in early:
        x = block(x, mask, rotations, None)
    return last(x, mask, rotations, pooled)


def in_product_type(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _are_bare(layers: Sequence[nn.Module]) -> bool:
    """A LoRA layer is more than its matrix."""
    return all(isinstance(layer, TokenLinear) for layer in layers)


def _joined(layers: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The matrix and the bias that do the work of all these layers."""
    biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
    if len(layers) == 1:
        return layers[0].weight, biases[0]
    return torch.cat([layer.weight for layer in layers]), torch.cat(biases)


def _queries_keys_values(x: Tensor, layers: Sequence[Any]) -> Sequence[Tensor]:
    if len(layers) == 1:
        return layers[0](x).chunk(3, -1)
    # One product reads the input once, rounds it once, and gives it one gradient.
    if type(layers[0]) is Float8Linear or (torch.compiler.is_compiling() and _are_bare(layers)):
        return layers[0].multiply(x, *_joined(layers)).chunk(3, -1)
    return [layer(x) for layer in layers]


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    """Rotary positions on neighbouring pairs of channels. The sines bring their signs."""
    sines, cosines = rotations.unbind(-2)
    return (x * cosines + x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * sines).to(x.dtype)


def _attend_from_token(x: Tensor, token: int, layers: Sequence[Any], heads: int) -> Tensor:
    (to_query, to_key, to_value), (query_bias, _, value_bias) = (part.chunk(3) for part in _joined(layers))
    return attend_from(F.linear(x[:, token], to_query, query_bias), x, to_key, to_value, value_bias, heads)


def attend_from(
    query: Tensor,
    x: Tensor,
    to_key: Tensor,
    to_value: Tensor,
    value_bias: Tensor,
    heads: int,
    mask: Tensor | None = None,
) -> Tensor:
    """Attention from one query for each row, or one for all, with no keys or values made.

    Their matrices act on one vector for each head. The keys' bias would shift all scores alike.
    """
    query, to_key, to_value = (
        query.unflatten(1, (heads, -1)),
        to_key.unflatten(0, (heads, -1)),
        to_value.unflatten(0, (heads, -1)),
    )
    probes = torch.einsum("bhd,hdw->bhw", query * query.shape[-1] ** -0.5, to_key)
    seen = (probes @ x.mT if mask is None else probes @ x.mT + mask).softmax(-1) @ x
    return torch.einsum("bhw,hdw->bhd", seen, to_value).flatten(1) + value_bias


def blocks_flops(blocks: Sequence[Any], keys: int, pools: bool, from_one_query: bool) -> tuple[float, float]:
    """The forward arithmetic for each token, which attends to so many `keys`, and for each pooled one."""
    width = blocks[0].attention_inputs()[0].in_features
    products = sum(2 * layer.weight.numel() for layer in blocks[0].modules() if isinstance(layer, nn.Linear))
    per_token = (len(blocks) - pools) * (products + 4 * width * keys)
    if not pools:
        return per_token, 0
    if from_one_query:
        return per_token + 4 * blocks[0].heads * width, products
    return per_token + 6 * width**2 + 4 * width * keys, products - 6 * width**2
