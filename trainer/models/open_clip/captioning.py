"""CoCa's and MaMMUT's text towers and decoders, on packed captions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.feed.packing import Packing
from trainer.models.decoder import NO_TARGET, Decoded, Decoder, next_tokens
from trainer.models.fast.block import in_product_type, run_blocks
from trainer.models.fast.text import PackingTower, attention_mask, first_cells, same_caption
from trainer.models.tower import Captions


def _cells_by_caption(packing: Packing, context: int) -> Tensor:
    """[captions, context]: each position's flat cell. Those past a caption's end are some other's."""
    return (
        first_cells(packing)[:, None] + torch.arange(context, device=packing.ends.device)
    ) % packing.captions.numel()


class CocaText(PackingTower):
    """Its class token follows the padding. Here it follows the caption, and keeps its own position."""

    savings = "packed captions"

    def __init__(self, net: Any, parts: set[str]) -> None:
        super().__init__(net, parts)
        self.context = len(net.text.positional_embedding) - 1
        # The first CoCa's mask is off by one, so that its class token also sees the first padding.
        self.extra_cells = 1 if net.text.correct_cls_mask else 2

    def with_states(self, captions: Captions) -> tuple[Tensor, Tensor]:
        (tokens, packing), home = captions, self.net.text
        assert packing
        is_class = torch.zeros_like(packing.captions, dtype=torch.bool).flatten().index_fill(0, packing.ends, True)
        is_class = is_class.view_as(packing.captions)
        places = torch.where(is_class, self.context, packing.positions.clamp_max(self.context))
        is_key = F.pad(tokens != home.pad_id, (0, 1) if home.correct_cls_mask else (1, 0), value=True)
        is_key = is_key[packing.captions, places] & (is_class | (packing.positions < self.context))
        x = home.token_embedding(F.pad(tokens, (0, 1))[packing.captions, places])
        x = torch.where(is_class[..., None], home.cls_emb, x) + F.embedding(places, home.positional_embedding)
        mask = attention_mask(same_caption(packing).tril() & is_key[:, None, None], x)
        x = run_blocks(home.transformer.resblocks, x, mask, None, None)
        pooled, projection = home.ln_final(x.flatten(0, 1)[packing.ends]), home.text_projection
        if projection is not None:
            pooled = pooled @ projection if isinstance(projection, Tensor) else projection(pooled)
        return pooled, x

    def trunk(self, captions: Captions) -> Tensor:
        return self.with_states(captions)[0]


class MammutText(PackingTower):
    """The decoder's blocks without their cross-attention, seeing the whole caption."""

    savings = "packed captions"

    def __init__(self, net: Any, parts: set[str]) -> None:
        super().__init__(net, parts)
        self.context = net.text.context_length

    def with_states(self, captions: Captions) -> tuple[Tensor, Tensor]:
        (tokens, packing), home = captions, self.net.text
        assert packing
        in_cells = tokens[packing.captions, packing.positions]
        embedded = home.token_embedding(in_cells) + F.embedding(packing.positions, home.positional_embedding)
        mask = attention_mask(same_caption(packing) & (in_cells != home.pad_id)[:, None, None], embedded)
        x = home.ln_final(run_blocks(home.resblocks, embedded, mask, None, None))
        is_text = (tokens != home.pad_id)[..., None]
        pooled = (x.flatten(0, 1)[_cells_by_caption(packing, tokens.shape[1])] * is_text).sum(1) / is_text.sum(1)
        return pooled if home.text_projection is None else pooled @ home.text_projection, embedded

    def trunk(self, captions: Captions) -> Tensor:
        return self.with_states(captions)[0]


def home_decoder(net: Any) -> Any:
    return getattr(net, "text_decoder", None) or net.text


class LibraryDecoder(Decoder):
    """For the architectures that we do not pack."""

    def __init__(self, net: Any, media: Any, text: Any) -> None:
        self.net, self.media, self.text, self.home = net, media, text, home_decoder(net)

    def head(self) -> tuple[Tensor, Tensor | None]:
        return self.home.lm_head_params

    def seen(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The images' features, the tokens that the decoder attends to, and which are real if not all are."""
        media, tokens, is_real = self.media.with_tokens(images)
        return media, tokens @ self.net.map_viz2txt_kv if hasattr(self.net, "map_viz2txt_kv") else tokens, is_real

    def __call__(self, images: Tensor, captions: Captions) -> Decoded:
        (media, seen, is_real), tokens = self.seen(images), captions.tokens
        each = len(tokens) // len(seen)
        seen, is_real = seen.repeat(each, 1, 1), None if is_real is None else is_real.repeat(each, 1)
        if hasattr(self.net, "text_decoder"):
            text, states = self.net._encode_text(tokens, normalize=False)
            states = self.home(seen, states, return_hidden=True)
        else:
            text = self.text(captions)
            states = self.home(tokens, context=seen, context_valid=is_real, mode="caption", return_hidden=True)
        targets = next_tokens(tokens, self.net.pad_id)[:, : states.shape[1]]
        owners = torch.arange(len(tokens), device=tokens.device).repeat_interleave(states.shape[1])
        return Decoded(media, text, states.flatten(0, 1), targets.flatten(), owners)


class PackedDecoder(LibraryDecoder):
    def __call__(self, images: Tensor, captions: Captions) -> Decoded:
        (tokens, packing), home = captions, self.home
        assert packing
        (media, seen, is_real), (text, x) = self.seen(images), self.text.with_states(captions)
        real = None if is_real is None else attention_mask(is_real[:, None, None], x)
        # The blocks' norms of the image differ only in their factors, which go into their matrices.
        seen = in_product_type(F.layer_norm(seen, seen.shape[-1:], eps=home.cross_attn[0].ln_1_kv.eps))
        mask, cells = attention_mask(same_caption(packing).tril(), x), _cells_by_caption(packing, tokens.shape[1])
        every = getattr(home, "cross_step", 1)
        for number, block in enumerate(home.resblocks):
            x = block(x, mask, None, None)
            if number % every == 0:
                x = _attend_to_image(home.cross_attn[number // every], x, seen, real, cells, packing)
        targets = next_tokens(tokens, self.net.pad_id, self.text.extra_cells)[packing.captions, packing.positions]
        targets = torch.where(packing.captions < 0, NO_TARGET, targets)
        return Decoded(media, text, home.ln_final(x).flatten(0, 1), targets.flatten(), packing.captions.flatten())


def _attend_to_image(
    block: Any, x: Tensor, seen: Tensor, mask: Tensor | None, cells: Tensor, packing: Packing
) -> Tensor:
    """A row holds captions of several images, so the queries alone are laid out by image for the attention."""
    attention, norm, (images, _, width), context = block.attn, block.ln_1_kv, seen.shape, cells.shape[1]
    (to_query, to_others), (query_bias, others_bias) = (
        part.split([width, 2 * width]) for part in (attention.in_proj_weight, attention.in_proj_bias)
    )
    others = F.linear(seen, to_others * norm.weight, others_bias + (to_others * norm.bias).sum(1))
    k, v = others.unflatten(-1, (2, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    by_image = cells.unflatten(0, (-1, images)).transpose(0, 1).flatten(1)
    q = F.linear(block.ln_1(x), to_query, query_bias).flatten(0, 1)[by_image].unflatten(-1, (attention.num_heads, -1))
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask).transpose(1, 2).flatten(2)
    owners = packing.captions.clamp_min(0)
    mixed = mixed[owners % images, owners // images * context + packing.positions.clamp_max(context - 1)]
    x = x + block.ls_1(attention.out_proj(mixed))
    return x + block.ls_2(block.mlp(block.ln_2(x)))
