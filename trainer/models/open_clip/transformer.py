"""The transformer that both of CLIP's towers use. Its last block works only on the tokens that get pooled."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class SelfAttention(nn.Module):
    has_open_clip_keys = True  # `qkv` and `proj` are stored as in_proj and out_proj

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        nn.init.xavier_uniform_(self.qkv.weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.proj.bias)

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)

    def attend_from_first(self, x: Tensor) -> Tensor:
        """`attend(x, None)[:, 0]`, with no keys or values made: their matrices act on one vector for each head."""
        if type(self.qkv) is not nn.Linear:  # LoRA and float8 are more than their matrix
            return self.attend(x, None)[:, 0]
        to_query, to_key, to_value = self.qkv.weight.unflatten(0, (3, self.heads, -1))
        query_bias, _, value_bias = self.qkv.bias.view(3, self.heads, -1)  # the keys' bias shifts all scores alike
        query = (torch.einsum("bw,hdw->bhd", x[:, 0], to_query) + query_bias) * to_key.shape[1] ** -0.5
        seen = (torch.einsum("bhd,hdw->bhw", query, to_key) @ x.mT).softmax(-1) @ x
        return (torch.einsum("bhw,hdw->bhd", seen, to_value) + value_bias).flatten(1)


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, quick_gelu: bool) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, hidden)
        self.c_proj = nn.Linear(hidden, width)
        self.quick_gelu = quick_gelu

    def forward(self, x: Tensor) -> Tensor:
        x = self.c_fc(x)
        return self.c_proj(x * torch.sigmoid(1.702 * x) if self.quick_gelu else F.gelu(x))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: float, quick_gelu: bool) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = SelfAttention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = Mlp(width, int(width * mlp_ratio), quick_gelu)

    def forward(self, x: Tensor, mask: Tensor | None, is_last: bool, pooled: Tensor | None) -> Tensor:
        """The last block returns one vector for each flat index in `pooled`, or else for each row's first token."""
        if is_last and pooled is None:
            x, mixed = x[:, 0], self.attn.attend_from_first(self.ln_1(x))
        else:
            mixed = self.attn.attend(self.ln_1(x), mask)
            x, mixed = (part.flatten(0, 1)[pooled] if is_last else part for part in (x, mixed))
        x = x + self.attn.proj(mixed)
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, mlp_ratio: float, quick_gelu: bool) -> None:
        super().__init__()
        self.resblocks = nn.ModuleList(Block(width, heads, mlp_ratio, quick_gelu) for _ in range(layers))
        self.width, self.heads, self.hidden = width, heads, int(width * mlp_ratio)
        self.checkpointing = False
        self.rows_vary = False  # tells the compiler not to specialise on the number of rows

    def forward(self, x: Tensor, mask: Tensor | None = None, pooled: Tensor | None = None) -> Tensor:
        for number, block in enumerate(self.resblocks, 1):
            if self.rows_vary and not torch.compiler.is_compiling():  # the blocks are compiled one by one
                torch._dynamo.maybe_mark_dynamic(x, 0)
                torch._dynamo.maybe_mark_dynamic(mask, 0)
            is_last = number == len(self.resblocks)
            arguments = x, mask, is_last, pooled if is_last else None
            recompute = self.checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)
        return x

    def forward_flops(self, tokens: int, pooled: int, attended_pairs: int, from_first: bool = False) -> float:
        projections, rest = 6 * self.width**2, 2 * self.width**2 + 4 * self.width * self.hidden
        whole_block = tokens * (projections + rest) + 4 * self.width * attended_pairs
        if from_first:
            last_attention = pooled * projections + 4 * self.heads * self.width * tokens
        else:
            last_attention = tokens * (projections + 4 * self.width)
        return (len(self.resblocks) - 1) * whole_block + last_attention + pooled * rest
