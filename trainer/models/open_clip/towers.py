"""Choosing each tower of an open_clip model: ours where it does the same, and else open_clip's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.index.tokens import TokenCodec, Tokenizer
from trainer.models.decoder import Decoder
from trainer.models.fast.block import Block
from trainer.models.fast.image import Stem, VisionTower
from trainer.models.fast.masked_text import MaskedText, mean_of
from trainer.models.fast.text import Pooling, TextTransformer
from trainer.models.open_clip.captioning import CocaText, LibraryDecoder, MammutText, PackedDecoder
from trainer.models.positions import allow_other_sizes
from trainer.models.tower import Captions, MediaTower, TextTower

_BLOCK_PARTS = {"ln_1", "attn", "ls_1", "ln_2", "mlp", "ls_2"}


class SelfAttention(nn.Module):
    """open_clip's plain self-attention as two linear layers, which LoRA and float8 can replace."""

    has_open_clip_keys = True  # `qkv` and `proj` are stored as in_proj and out_proj

    def __init__(self, qkv: nn.Linear, proj: nn.Linear, heads: int) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = qkv, proj, heads

    def forward(self, x: Tensor, k_x: None = None, v_x: None = None, attn_mask: Tensor | None = None) -> Tensor:
        """For a block that open_clip runs."""
        if attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (len(x), self.heads))
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2))
        return self.proj(F.scaled_dot_product_attention(q, k, v, attn_mask=attn_mask).transpose(1, 2).flatten(2))


class _Block(Block):
    def attention_norm(self, x: Tensor) -> Tensor:
        return self.ln_1(x)

    def attention_inputs(self) -> Sequence[Any]:
        return (self.attn.qkv,)

    def attention_output(self, mixed: Tensor) -> Tensor:
        return self.ls_1(self.attn.proj(mixed))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.ls_2(self.mlp(self.ln_2(x)))


def _is_plain(transformer: Any) -> bool:
    blocks = getattr(transformer, "resblocks", ())
    return bool(blocks) and all(set(b._modules) == _BLOCK_PARTS and type(b.attn) is SelfAttention for b in blocks)


def _take_over(*transformers: Any) -> bool:
    """Put our blocks in the place of open_clip's, if all are plain."""
    if not all(map(_is_plain, transformers)):
        return False
    for blocks in (transformer.resblocks for transformer in transformers):
        for number, block in enumerate(blocks):
            blocks[number] = _Block(block, block.attn.heads)
    return True


class _Vit(VisionTower):
    def __init__(self, net: Any) -> None:
        super().__init__(net, {"visual"}, "visual.transformer.resblocks")
        self.patch_dropout = getattr(net.visual.patch_dropout, "prob", 0.0)
        if net.visual.attn_pool is None and net.visual.pool_type == "tok":
            self.pooled_token, self.savings = 0, "pooled last block"

    def stem(self) -> Stem:
        vit = self.net.visual
        table = vit.positional_embedding
        return Stem(vit.conv1, table[1:], vit.grid_size, vit.class_embedding + table[:1], vit.ln_pre)

    def head(self, x: Tensor) -> Tensor:
        vit = self.net.visual
        pooled = vit._pool(x)[0] if self.pooled_token is None else vit.ln_post(x)
        return pooled if vit.proj is None else pooled @ vit.proj

    def with_tokens(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        vit = self.net.visual
        pooled, tokens = vit._pool(self.states(images, None))
        return pooled if vit.proj is None else pooled @ vit.proj, tokens, None

    def flops(self, shape: tuple[int, int]) -> Any:
        return super().flops(shape) if self.net.visual.attn_pool is None else None


class _Text(TextTransformer):
    def __init__(self, net: Any, parts: set[str], pooling: Pooling, is_causal: bool, packs: bool) -> None:
        self.home = getattr(net, "text", net)  # in the CLIP class the text tower's parts sit at the top level
        super().__init__(
            net, parts, "text." * hasattr(net, "text") + "transformer.resblocks", pooling, is_causal, packs
        )

    def tables(self) -> tuple[nn.Module, Tensor]:
        return self.home.token_embedding, self.home.positional_embedding

    def head(self, pooled: Tensor) -> Tensor:
        x, projection = self.home.ln_final(pooled), self.home.text_projection
        return x if projection is None else x @ projection if isinstance(projection, Tensor) else projection(x)


class _HuggingFaceText(MaskedText):
    def trunk(self, captions: Captions) -> Tensor:
        text, encoded = self.net.text, self.encode(captions)
        if type(text.pooler).__name__ == "MeanPooler":
            return text.proj(mean_of(encoded))
        layer = getattr(text.transformer, "pooler", None) if type(text.pooler).__name__ == "ClsPooler" else None
        return text.proj(encoded.states[:, 0] if layer is None else layer(encoded.states))


class _LibraryImage(MediaTower):
    def trunk(self, images: Tensor) -> Tensor:
        return self.net.encode_image(images, normalize=False)

    def with_tokens(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        features, tokens, *_ = self.net._encode_image(images, normalize=False)
        return features, tokens, None

    def allow_other_sizes(self) -> None:
        allow_other_sizes(getattr(self.net.visual, "trunk", None))

    def drop_patches(self, share: float) -> None:
        from open_clip.transformer import PatchDropout

        if not hasattr(self.net.visual, "patch_dropout"):
            super().drop_patches(share)
        self.net.visual.patch_dropout = PatchDropout(share)


class _LibraryText(TextTower):
    def trunk(self, captions: Captions) -> Tensor:
        return self.net.encode_text(captions.tokens, normalize=False)


def image_tower(net: Any) -> MediaTower:
    visual = net.visual
    if hasattr(visual, "class_embedding") and _take_over(visual.transformer):
        return _Vit(net)
    if hasattr(visual, "trunk") and not visual.output_tokens:
        from trainer.models.fast.timm_vit import TimmVit, is_plain_vit

        if is_plain_vit(visual.trunk):
            return TimmVit(net, visual.head)
    return _LibraryImage(net, {"visual"})


def text_tower(net: Any, config: dict[str, Any], tokenizer: Callable[[], Tokenizer] | None) -> TextTower:
    """`config` is the text tower's. `tokenizer` loads the model's, unless that is CLIP's."""
    parts = {name.partition(".")[0] for name in net.state_dict()} - {"logit_scale", "logit_bias", "visual", "audio"}
    home = getattr(net, "text", net)
    if config.get("hf_model_name") and home.config.pad_token_id is not None:
        poolers = ("MeanPooler", "ClsPooler", "ClsLastHiddenStatePooler")
        tower = _HuggingFaceText(net, parts, config.get("context_length", 77), home.config.pad_token_id)
        # Else open_clip takes the tokenizer's padding for text.
        pads_alike = tokenizer is not None and TokenCodec(tokenizer()).pad_id == home.config.pad_token_id
        if tower.packs and pads_alike and type(home.pooler).__name__ in poolers:
            return tower
    is_causal = not config.get("no_causal_mask")
    if has_decoder(net):
        pads_alike = (TokenCodec(tokenizer()).pad_id if tokenizer else 0) == getattr(home, "pad_id", None)
        is_coca = is_causal and getattr(home, "cls_emb", None) is not None
        is_mammut = (
            not hasattr(net, "text_decoder") and getattr(home, "use_pad_mask", False) and home.pool_type == "avg"
        )
        stacks = (home.transformer, net.text_decoder) if is_coca else (home,)
        packs = pads_alike and (is_coca or is_mammut) and _take_over(*stacks)
        return (CocaText if is_coca else MammutText)(net, parts) if packs else _LibraryText(net, parts)
    pooling = Pooling(config.get("pool_type", "argmax"), getattr(home, "eos_id", getattr(net, "text_eos_id", None)))
    is_plain = (
        config.get("text_arch", "clip") == "clip"
        and not (config.get("hf_model_name") or config.get("embed_cls") or getattr(home, "use_pad_mask", False))
        and pooling.rule != "none"
        and isinstance(getattr(home, "positional_embedding", None), torch.Tensor)
    )
    if not (config and is_plain and _take_over(home.transformer)):
        return _LibraryText(net, parts)
    is_clips = tokenizer is None and (pooling.rule == "argmax" or pooling == ("eos", 49407))
    packs = is_causal and (is_clips or (tokenizer is not None and pooling.avoids_padding(tokenizer())))
    return _Text(net, parts, pooling, is_causal, packs)


def has_decoder(net: Any) -> bool:
    return hasattr(net, "text_decoder") or hasattr(net, "map_viz2txt_kv")


def decoder(net: Any, media: MediaTower, text: TextTower) -> Decoder | None:
    if not has_decoder(net):
        return None
    return (PackedDecoder if isinstance(text, CocaText | MammutText) else LibraryDecoder)(net, media, text)
