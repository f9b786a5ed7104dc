"""BERT's relatives, on their own layers in Transformers, which take packed rows under a mask of ours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.models.fast.text import PackingTower, attention_mask, first_cells, same_caption
from trainer.models.tower import Captions

# How each kind numbers its tokens. Relative positions are the same in a packed row as alone.
_NUMBERING = {
    **dict.fromkeys(("bert", "distilbert", "electra", "modernbert"), "from zero"),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), "after the padding's id"),
    **dict.fromkeys(("t5", "mt5"), "relative"),
}


class Encoded(NamedTuple):
    states: Tensor  # [captions, context, width]
    is_real: Tensor  # [captions, context]


class MaskedText(PackingTower):
    """`net.text.transformer`. A subclass pools what `encode` gives."""

    def __init__(self, net: Any, parts: set[str], context: int, pad_id: int) -> None:
        super().__init__(net, parts)
        self.transformer, self.context, self._pad_id = net.text.transformer, context, pad_id
        config = self.transformer.config
        config.use_cache = False  # a recomputed block would write to it twice
        self.packs = config.model_type in _NUMBERING and not getattr(config, "is_decoder", False)
        self.savings = "packed captions" * self.packs

    def prepare(self, tokens: Tensor, lengths: Any, packing: Any = None) -> Captions:
        if self.packs or self.is_compiled:
            return super().prepare(tokens, lengths, packing)
        return Captions(tokens[:, : max(1, lengths.max())])

    def encode(self, captions: Captions) -> Encoded:
        tokens, packing = captions
        is_real = tokens != self._pad_id
        if packing is None:
            return Encoded(self.transformer(input_ids=tokens, attention_mask=is_real.long()).last_hidden_state, is_real)
        cells = packing.captions, packing.positions
        config, like = self.transformer.config, self.transformer.get_input_embeddings().weight
        visible = same_caption(packing) & is_real[cells][:, None, None]
        inputs: dict[str, Any] = {"attention_mask": attention_mask(visible, like)}
        if config.model_type == "modernbert":  # most of its layers see only a window
            places = torch.arange(visible.shape[-1], device=tokens.device)
            near = attention_mask(visible & ((places[:, None] - places).abs() <= config.local_attention // 2), like)
            inputs["attention_mask"] = {"full_attention": inputs["attention_mask"], "sliding_attention": near}
        if _NUMBERING[config.model_type] == "from zero":
            inputs["position_ids"] = packing.positions
        elif _NUMBERING[config.model_type] != "relative":
            inputs["position_ids"] = _numbered_after(tokens, self.transformer.embeddings)[cells]
        states = self.transformer(input_ids=tokens[cells], **inputs).last_hidden_state.flatten(0, 1)
        # The padding gets other captions' states, which no pooling reads. Wrapping round keeps their gradients apart.
        places = first_cells(packing)[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        return Encoded(states[places % len(states)], is_real)


def _numbered_after(tokens: Tensor, embeddings: nn.Module) -> Tensor:
    first: Any = embeddings.padding_idx
    is_counted = tokens != first
    return is_counted.cumsum(1) * is_counted + first


def mean_of(encoded: Encoded) -> Tensor:
    weights = encoded.is_real[..., None]
    return (encoded.states * weights).sum(1) / weights.sum(1).clamp_min(1)
