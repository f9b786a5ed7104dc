"""timm's NaFlex vision transformer, as open_clip holds it."""

from typing import Any

import torch
from torch import Tensor

from dali_pipe.base.errors import InputError
from trainer.models.fast.naflex import FlexibleStem, FlexibleTower, Patches, coordinates
from trainer.models.fast.timm_vit import TimmBlock, is_faint, is_plain_block


def _is_plain(vit: Any) -> bool:
    embeds = vit.embeds
    return (
        embeds.is_linear
        and embeds.channels_last
        and (embeds.pos_embed_type, embeds.pos_embed_antialias, embeds.pos_drop.p) == ("learned", True, 0)
        and embeds.pos_embed_interp_mode in ("bilinear", "bicubic")
        and not (embeds.pos_embed_ar_preserving or embeds.pos_embed_align_corners or embeds.pos_embed_use_grid_sample)
        and vit.rope is None
        and vit.global_pool in ("avg", "map", "token", "")
        and all(map(is_plain_block, vit.blocks))
    )


class NaFlexVit(FlexibleTower):
    def __init__(self, net: Any) -> None:
        self.vit = vit = net.visual.trunk
        if not _is_plain(vit):
            raise InputError("--max-patches: covers NaFlex towers with a learned position table and plain attention")
        for number, block in enumerate(vit.blocks):
            vit.blocks[number] = TimmBlock(block)
        super().__init__(net, {"visual"}, "visual.trunk.blocks")
        self.patch_dropout, self.has_faint_blocks = getattr(vit.patch_drop, "prob", 0.0), is_faint(vit.blocks[0])

    def stem(self) -> FlexibleStem:
        embeds = self.vit.embeds
        tokens = [token[0] for token in (embeds.cls_token, embeds.reg_token) if token is not None]
        prefix = torch.cat(tokens) if tokens else None
        return FlexibleStem(self._embed, embeds.pos_embed[0], embeds.pos_embed_interp_mode, prefix, self.vit.norm_pre)

    def _embed(self, patches: Tensor) -> Tensor:
        embeds = self.vit.embeds
        return embeds.norm(embeds.proj(patches if embeds.norm_input is None else embeds.norm_input(patches)))

    def trunk(self, media: Patches) -> Tensor:
        return self.with_tokens(media)[0]

    def with_tokens(self, media: Patches) -> tuple[Tensor, Tensor, Tensor | None]:
        net, (x, is_real) = self.net, self.states(media)
        x = self.vit.norm(x)
        tokens = x[:, self.vit.num_prefix_tokens :]
        if getattr(net, "attn_pool", None) is None:
            return net.visual.head(self.vit.forward_head(x, patch_valid=is_real)), tokens, is_real
        pooled = net.attn_pool(tokens := net.pool_norm(tokens), key_valid=is_real)  # CoCa's
        seen = (pooled, None) if net.attn_pool_type == "cascade" else (tokens, is_real)
        return net.attn_pool_contrastive(*seen)[:, 0], pooled, None

    def native_input(self, media: Patches) -> Patches:
        places, is_real = coordinates(media)
        return {"patches": media["patches"], "patch_coord": places, "patch_valid": is_real}
