"""Any other open_clip architecture, run by open_clip's own code."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
from open_clip.convert import convert_state_dict
from open_clip.model import convert_to_custom_text_state_dict
from open_clip.naflex_convert import convert_naflex_state_dict
from open_clip.transformer import Attention, PatchDropout
from torch import Tensor, nn

from dali_pipe.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.open_clip.transformer import SelfAttention
from trainer.models.positions import allow_other_sizes
from trainer.models.spec import ModelSpec
from trainer.models.tower import Tower


class _AdaptableAttention(SelfAttention):
    """open_clip's plain self-attention, whose bare input matrix PEFT cannot wrap, as two linear layers."""

    def __init__(self, original: Any) -> None:
        super().__init__(original.out_proj.in_features, original.num_heads)
        self.qkv.weight, self.qkv.bias, self.proj = original.in_proj_weight, original.in_proj_bias, original.out_proj

    def forward(self, x: Tensor, k_x: None = None, v_x: None = None, attn_mask: Tensor | None = None) -> Tensor:
        if attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (len(x), self.heads))
        return self.proj(self.attend(x, attn_mask))


class OpenClipAdapter(Encoder):
    def __init__(self, spec: ModelSpec, folder: Path, from_scratch: bool) -> None:
        logging.getLogger("open_clip").setLevel(logging.ERROR)  # it would warn of random weights, which we load next
        try:
            # As in open_clip, a Hugging Face text tower starts from its own pretrained weights.
            net = open_clip.create_model(f"local-dir:{folder}", load_weights=False, pretrained_text=from_scratch)
        except (TypeError, ValueError, OSError, ImportError, RuntimeError) as error:
            raise InputError(f"--model: open_clip cannot build this configuration: {error}") from error
        parts = {name.partition(".")[0] for name in net.state_dict()} - {"logit_scale", "logit_bias"}
        media = "audio" if spec.modality == "audio" else "visual"
        super().__init__(spec, net, Tower.by_convention(net, {media}), Tower.by_convention(net, parts - {media}))

    def encode_media(self, media: Any) -> Tensor:
        return self.net.encode_image(media, normalize=False)

    def encode_text(self, tokens: Tensor, lengths: np.ndarray) -> Tensor:
        return self.net.encode_text(tokens, normalize=False)

    def load_weights(self, stored: Mapping[str, Tensor], origin: str) -> None:
        converted = convert_naflex_state_dict(self.net, convert_state_dict(self.net, dict(stored)))
        if "positional_embedding" in converted and not hasattr(self.net, "positional_embedding"):
            converted = convert_to_custom_text_state_dict(converted)
        super().load_weights(converted, origin)

    def allow_other_image_sizes(self) -> None:
        allow_other_sizes(getattr(self.net.visual, "trunk", None))

    def use_activation_checkpointing(self) -> None:
        self.net.set_grad_checkpointing(True)

    def use_patch_dropout(self, share: float) -> None:
        visual = getattr(self.net, "visual", None)
        if visual is None or not hasattr(visual, "patch_dropout"):
            raise InputError(
                "--patch-dropout needs open_clip's own ViT; for a timm tower set it in the model's configuration"
            )
        visual.patch_dropout = PatchDropout(share)

    def prepare_for_lora(self) -> None:
        block: Any
        for block in self.layers().values():
            attention: Any = getattr(block, "attn", None)
            plain = {"in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"}
            is_plain = type(attention) is Attention and set(attention.state_dict()) == plain
            if is_plain and not hasattr(block, "ln_1_kv") and isinstance(attention.ln_q, nn.Identity):
                block.attn = _AdaptableAttention(attention)
