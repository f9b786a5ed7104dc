"""timm's vision transformers, the plain one and EVA's, as in SigLIP, EVA02 and the Perception Encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from timm import layers
from timm.models import eva, vision_transformer
from torch import Tensor, nn

from trainer.models.fast.block import Block, attend_from, in_product_type
from trainer.models.fast.image import Stem, VisionTower, cuts_plain_patches
from trainer.models.positions import allow_other_sizes


class TimmBlock(Block):
    def __init__(self, home: Any) -> None:
        super().__init__(home, home.attn.num_heads)
        if not hasattr(home, "ls1"):
            self.ls1 = self.ls2 = nn.Identity()

    def attention_norm(self, x: Tensor) -> Tensor:
        return self.norm1(x)

    def attention_inputs(self) -> Sequence[Any]:
        attn = self.attn
        return (attn.q_proj, attn.k_proj, attn.v_proj) if attn.qkv is None else (attn.qkv,)

    def attention_output(self, mixed: Tensor) -> Tensor:
        return self.drop_path1(self.ls1(self.attn.proj(self.attn.norm(mixed))))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.drop_path2(self.ls2(self.mlp(self.norm2(x))))


def _are_idle(*modules: Any) -> bool:
    return all(
        module is None or type(module) is nn.Identity or (type(module) is nn.Dropout and not module.p)
        for module in modules
    )


def is_plain_block(block: Any) -> bool:
    if type(block) not in (vision_transformer.Block, eva.EvaBlock):
        return False
    attn = block.attn
    return (
        type(attn) in (layers.Attention, layers.AttentionRope, eva.EvaAttention)
        and not [*block.parameters(recurse=False), *attn.parameters(recurse=False)]
        and _are_idle(attn.q_norm, attn.k_norm, attn.attn_drop, attn.proj_drop, getattr(attn, "gate", None))
        and getattr(attn, "num_kv_groups", 1) == 1
        and not getattr(attn, "rotate_half", False)
    )


def is_faint(block: Any) -> bool:
    layer_scale = getattr(block.ls1, "gamma", None)  # as it is before any weights are loaded
    return layer_scale is not None and (layer_scale.is_meta or layer_scale.max().item() < 0.09)


def is_plain_vit(trunk: Any) -> bool:
    """Whether it uses nothing but what `TimmVit` does."""
    if type(trunk) not in (vision_transformer.VisionTransformer, eva.Eva):
        return False
    embedding, rope = trunk.patch_embed, getattr(trunk, "rope", None)
    return (
        type(embedding) is layers.PatchEmbed
        and cuts_plain_patches(embedding.proj)
        and not embedding.dynamic_img_pad
        and _are_idle(embedding.norm, trunk.pos_drop)
        and trunk.pos_embed is not None
        and bool(trunk.global_pool)
        and (rope is None or type(rope) is layers.RotaryEmbeddingCat)
        and all(map(is_plain_block, trunk.blocks))
    )


def _has_one_plain_query(pool: Any) -> bool:
    return (
        type(pool) is layers.AttentionPoolLatent
        and pool.latent_len == 1
        and pool.pool == "token"
        and pool.pos_embed is None
        and pool.mlp is not None
        and pool.kv.bias is not None
        and _are_idle(pool.q_norm, pool.k_norm, pool.proj_drop)
    )


class TimmVit(VisionTower):
    """`net.visual.trunk`, and then `head`, if what --freeze holds goes on beyond the trunk."""

    def __init__(self, net: Any, head: nn.Module | None = None) -> None:
        self.vit, self._head = (vit := net.visual.trunk), head
        for number, block in enumerate(vit.blocks):
            vit.blocks[number] = TimmBlock(block)
        super().__init__(net, {"visual"}, "visual.trunk.blocks")
        self.patch_dropout = getattr(vit.patch_drop, "prob", 0.0)
        self.has_rotations = getattr(vit, "rope", None) is not None
        self.has_faint_blocks = is_faint(vit.blocks[0])
        self._pools_by_query = _has_one_plain_query(vit.attn_pool)
        if vit.attn_pool is None and vit.global_pool == "token":
            self.pooled_token, self.savings = 0, "pooled last block"
        elif self._pools_by_query:
            self.savings = "pooling without keys or values"

    def allow_other_sizes(self) -> None:
        allow_other_sizes(self.vit)

    def stem(self) -> Stem:
        vit = self.vit
        tokens = [token[0] for token in (vit.cls_token, vit.reg_token) if token is not None]
        prefix, positions = torch.cat(tokens) if tokens else None, vit.pos_embed[0]
        if prefix is not None and not vit.no_embed_class:
            prefix, positions = prefix + positions[: len(prefix)], positions[len(prefix) :]
        return Stem(vit.patch_embed.proj, positions, vit.patch_embed.grid_size, prefix, vit.norm_pre)

    def rotations(self, grid: tuple[int, int]) -> Tensor:
        sines, cosines = self.vit.rope.get_embed(grid).chunk(2, -1)
        signs = torch.arange(sines.shape[-1], device=sines.device) % 2 * 2 - 1
        return torch.stack([sines * signs, cosines], 1)

    def head(self, x: Tensor) -> Tensor:
        vit, x = self.vit, self.vit.norm(x)
        if self.pooled_token is None:
            x = self._pool_by_query(x) if self._pools_by_query else vit.pool(x)
        x = vit.head(vit.head_drop(vit.fc_norm(x)))
        return x if self._head is None else self._head(x)

    def _pool_by_query(self, x: Tensor) -> Tensor:
        vit, pool = self.vit, self.vit.attn_pool
        x = x if getattr(vit, "pool_include_prefix", True) else x[:, vit.num_prefix_tokens :]  # EVA's always does
        to_key, to_value = pool.kv.weight.chunk(2)
        x = attend_from(
            pool.q(pool.latent[0]), in_product_type(x), to_key, to_value, pool.kv.bias.chunk(2)[1], pool.num_heads
        )
        x = pool.proj(x)
        return x + pool.mlp(pool.norm(x))
