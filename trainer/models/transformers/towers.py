"""CLIP's and SigLIP's towers in Transformers: ours where they do the same, and else the library's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import Tokenizer
from trainer.models.fast.block import Block, attend_from, in_product_type
from trainer.models.fast.image import Stem, VisionTower
from trainer.models.fast.naflex import FlexibleStem, FlexibleTower, Patches, coordinates
from trainer.models.fast.text import Pooling, TextTransformer, attention_mask
from trainer.models.tower import Captions, MediaTower, TextTower

POOLS_GREATEST_ID = 2  # with this as the end token's id, CLIP pools as it does in open_clip
_IMAGE = {"vision_model", "visual_projection"}, "vision_model.encoder.layers"
_TEXT = {"text_model", "text_projection"}, "text_model.encoder.layers"


class _Block(Block):
    def attention_norm(self, x: Tensor) -> Tensor:
        return self.layer_norm1(x)

    def attention_inputs(self) -> Sequence[Any]:
        return self.self_attn.q_proj, self.self_attn.k_proj, self.self_attn.v_proj

    def attention_output(self, mixed: Tensor) -> Tensor:
        return self.self_attn.out_proj(mixed)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.layer_norm2(x))


def _take_over(model: Any) -> bool:
    """Put our blocks in the place of the library's, unless those drop attention's weights."""
    if model.config.attention_dropout:
        return False
    for number, block in enumerate(model.encoder.layers):
        model.encoder.layers[number] = _Block(block, model.config.num_attention_heads)
    return True


def _grid(embeddings: Any) -> tuple[int, int]:
    side = embeddings.image_size // embeddings.patch_size
    return side, side


class _ClipImage(VisionTower):
    pooled_token, savings = 0, "pooled last block"

    def stem(self) -> Stem:
        model = self.net.vision_model
        embeddings, table = model.embeddings, model.embeddings.position_embedding.weight
        first = embeddings.class_embedding + table[:1]
        return Stem(embeddings.patch_embedding, table[1:], _grid(embeddings), first, model.pre_layrnorm)

    def head(self, x: Tensor) -> Tensor:
        return self.net.visual_projection(self.net.vision_model.post_layernorm(x))


class _SiglipImage(VisionTower):
    savings = "pooling without keys or values"

    def stem(self) -> Stem:
        embeddings = self.net.vision_model.embeddings
        return Stem(embeddings.patch_embedding, embeddings.position_embedding.weight, _grid(embeddings), None, None)

    def head(self, x: Tensor) -> Tensor:
        return _pooled_by_probe(self.net.vision_model, x)


def _pooled_by_probe(model: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    pool, attention = model.head, model.head.attention
    to_query, to_key, to_value = attention.in_proj_weight.chunk(3)
    query_bias, _, value_bias = attention.in_proj_bias.chunk(3)
    query, x = F.linear(pool.probe[0], to_query, query_bias), in_product_type(model.post_layernorm(x))
    x = attention.out_proj(attend_from(query, x, to_key, to_value, value_bias, attention.num_heads, mask))
    return x + pool.mlp(pool.layernorm(x))


class _Siglip2Image(FlexibleTower):
    def stem(self) -> FlexibleStem:
        embeddings = self.net.vision_model.embeddings
        table = embeddings.position_embedding.weight.unflatten(0, (embeddings.position_embedding_size, -1))
        return FlexibleStem(embeddings.patch_embedding, table, "bilinear")

    def head(self, x: Tensor, is_real: Tensor) -> Tensor:
        return _pooled_by_probe(self.net.vision_model, x, attention_mask(is_real[:, None], x))

    def native_input(self, media: Patches) -> Patches:
        mask = coordinates(media)[1].int()
        return {"pixel_values": media["patches"], "pixel_attention_mask": mask, "spatial_shapes": media["grids"]}


class _Text(TextTransformer):
    def tables(self) -> tuple[nn.Module, Tensor]:
        embeddings = self.net.text_model.embeddings
        return embeddings.token_embedding, embeddings.position_embedding.weight

    def head(self, pooled: Tensor) -> Tensor:
        model = self.net.text_model
        return (self.net.text_projection if self.is_causal else model.head)(model.final_layer_norm(pooled))


class _LibraryImage(MediaTower):
    def trunk(self, images: Tensor) -> Tensor:
        resample = images.shape[-1] != self.net.config.vision_config.image_size
        pooled = self.net.vision_model(pixel_values=images, interpolate_pos_encoding=resample).pooler_output
        return self.net.visual_projection(pooled) if hasattr(self.net, "visual_projection") else pooled


class _LibraryText(TextTower):
    def trunk(self, captions: Captions) -> Tensor:
        pooled = self.net.text_model(input_ids=captions.tokens).pooler_output
        return self.net.text_projection(pooled) if hasattr(self.net, "text_projection") else pooled


def image_tower(net: Any) -> MediaTower:
    if net.config.model_type == "siglip2":
        if not _take_over(net.vision_model):
            raise InputError("--model: a siglip2 model with attention_dropout is not covered. Set that to 0.")
        return _Siglip2Image(net, *_IMAGE)
    if not _take_over(net.vision_model):
        return _LibraryImage(net, _IMAGE[0], _IMAGE[1:])
    return (_ClipImage if net.config.model_type == "clip" else _SiglipImage)(net, *_IMAGE)


def text_tower(net: Any, tokenizer: Callable[[], Tokenizer]) -> TextTower:
    if not _take_over(net.text_model):
        return _LibraryText(net, _TEXT[0], _TEXT[1:])
    if net.config.model_type != "clip":
        return _Text(net, *_TEXT, Pooling("last"), is_causal=False, packs=False)
    end = net.config.text_config.eos_token_id
    pooling = Pooling("argmax" if end == POOLS_GREATEST_ID else "eos", end)
    return _Text(net, *_TEXT, pooling, is_causal=True, packs=pooling.avoids_padding(tokenizer()))
