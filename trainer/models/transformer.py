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

    def attend(self, x: Tensor, mask: Tensor | None, first_only: bool = False) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        mixed = F.scaled_dot_product_attention(q[:, :, :1] if first_only else q, k, v, attn_mask=mask)
        return mixed.transpose(1, 2).flatten(2)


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
        mixed = self.attn.attend(self.ln_1(x), mask, first_only=is_last and pooled is None)
        if is_last:
            x, mixed = (part[:, 0] if pooled is None else part.flatten(0, 1)[pooled] for part in (x, mixed))
        x = x + self.attn.proj(mixed)
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, mlp_ratio: float, quick_gelu: bool) -> None:
        super().__init__()
        self.resblocks = nn.ModuleList(Block(width, heads, mlp_ratio, quick_gelu) for _ in range(layers))
        self.width, self.hidden = width, int(width * mlp_ratio)
        self.checkpointing = False
        self.rows_vary = False  # tells the compiler not to specialise on the number of rows

    def forward(self, x: Tensor, mask: Tensor | None = None, pooled: Tensor | None = None) -> Tensor:
        for number, block in enumerate(self.resblocks, 1):
            if self.rows_vary:
                torch._dynamo.maybe_mark_dynamic(x, 0)
                torch._dynamo.maybe_mark_dynamic(mask, 0)
            is_last = number == len(self.resblocks)
            arguments = x, mask, is_last, pooled if is_last else None
            recompute = self.checkpointing and torch.is_grad_enabled()
            x = checkpoint(block, *arguments, use_reentrant=False) if recompute else block(*arguments)
        return x

    def forward_flops(self, tokens: int, pooled: int, attended_pairs: int) -> float:
        projections, rest = 6 * self.width**2, 2 * self.width**2 + 4 * self.width * self.hidden
        whole_blocks = len(self.resblocks) - 1
        attention = whole_blocks * 4 * self.width * attended_pairs + 4 * self.width * tokens
        return tokens * (projections + whole_blocks * (projections + rest)) + pooled * rest + attention
