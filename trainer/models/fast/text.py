"""The text transformer, and captions packed end to end in rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.feed.packing import ROW_TOKENS, Packing, RowPacker
from dali_pipe.index.tokens import TokenCodec, Tokenizer
from dali_pipe.loading.batch import packing_to_device
from trainer.models.fast.block import Pooled, blocks_flops, in_product_type, run_blocks
from trainer.models.tower import Captions, Flops, TextTower

# cuDNN's attention can give NaN for -inf. torch takes this value in its place, but only when it is given booleans.
_HIDDEN = -65504.0


def attention_mask(visible: Tensor, like: Tensor) -> Tensor:
    return in_product_type(torch.where(visible, 0.0, _HIDDEN).to(like.dtype))


def same_caption(packing: Packing) -> Tensor:
    """[rows, 1, width, width]. Gaps see each other, so no row of a softmax is empty."""
    return packing.captions[:, None, :, None] == packing.captions[:, None, None, :]


def first_cells(packing: Packing) -> Tensor:
    return packing.ends - packing.positions.flatten()[packing.ends]


class PackingTower(TextTower):
    """Does no work on padding, if `packs`."""

    packs = True
    extra_cells = 0  # after each caption
    context: int

    def row_packer(self, device: torch.device, training: bool = False) -> RowPacker | None:
        if not self.packs:
            return None
        if device.type != "cuda" and not self.is_compiled:
            return RowPacker(extra=self.extra_cells)
        # Fused attention wants aligned masks. Rows that only grow depend on earlier batches, as do the last bits of
        # the result, so a CPU keeps its bit-identical resume by doing without.
        width = max(ROW_TOKENS, -(-(self.context + self.extra_cells) // 16) * 16)
        return RowPacker(width, only_grows=training and device.type == "cuda", extra=self.extra_cells)

    def prepare(self, tokens: Tensor, lengths: np.ndarray, packing: Packing | None = None) -> Captions:
        if packing is None and (packer := self.row_packer(tokens.device)):
            packing = packing_to_device(packer(np.maximum(lengths, 1)), tokens.device)
        if packing is not None and self.is_compiled:
            torch._dynamo.maybe_mark_dynamic(packing.captions, 0)
            torch._dynamo.maybe_mark_dynamic(packing.positions, 0)
        return Captions(tokens, packing)


class Pooling(NamedTuple):
    """Which token stands for a caption."""

    rule: str  # first, last, argmax or eos
    end_id: int | None = None

    def places(self, tokens: Tensor) -> Tensor:
        if self.rule in ("first", "last"):
            return torch.full_like(tokens[:, 0], 0 if self.rule == "first" else tokens.shape[1] - 1)
        return (tokens if self.rule == "argmax" else tokens.eq(self.end_id or 0).int()).argmax(1)

    def avoids_padding(self, tokenizer: Tokenizer) -> bool:
        (caption,) = TokenCodec(tokenizer).encode(["a"])
        return int(self.places(torch.as_tensor(tokenizer(["a"])))) < len(caption)


class TextTransformer(PackingTower):
    """A subclass knows where its library keeps the weights."""

    def __init__(
        self, net: nn.Module, parts: set[str], stack: str, pooling: Pooling, is_causal: bool, packs: bool
    ) -> None:
        """Only a causal tower that pools before the padding `packs`: any other's result depends on the padding."""
        super().__init__(net, parts, [stack])
        self.blocks: Any = net.get_submodule(stack)
        self.pooling, self.is_causal, self.packs, self.context = pooling, is_causal, packs, len(self.tables()[1])
        self.savings = "packed captions, " * packs + "pooled last block"
        self._from_one_query = not is_causal and pooling.rule in ("first", "last")

    def tables(self) -> tuple[nn.Module, Tensor]:
        """The tokens' embedding layer, and the positions' table."""
        raise NotImplementedError

    def head(self, pooled: Tensor) -> Tensor:
        raise NotImplementedError

    def trunk(self, captions: Captions) -> Tensor:
        (tokens, packing), (embed, table) = captions, self.tables()
        pooled: Pooled
        mask: Tensor | None
        if packing is not None:
            x = embed(tokens[packing.captions, packing.positions]) + F.embedding(packing.positions, table)
            mask = attention_mask(same_caption(packing).tril(), x)
            pooled = first_cells(packing) + self.pooling.places(tokens)
        else:
            count, context = tokens.shape
            x, places = embed(tokens) + table[:context], torch.arange(context, device=tokens.device)
            mask = attention_mask(places[:, None] >= places, x) if self.is_causal else None
            if self._from_one_query:
                pooled = 0 if self.pooling.rule == "first" else context - 1
            else:
                pooled = torch.arange(count, device=tokens.device) * context + self.pooling.places(tokens)
        return self.head(run_blocks(self.blocks, x, mask, None, pooled))

    def flops(self) -> Flops | None:
        per_token, pooled = blocks_flops(self.blocks, self.context, True, self._from_one_query)
        return Flops(3 * pooled, 3 * per_token) if self.packs else Flops(3 * (pooled + self.context * per_token))
