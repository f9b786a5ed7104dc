"""An open_clip model as an `Encoder`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.open_clip.plain import PlainClip
from trainer.models.open_clip.towers import SelfAttention

_PLAIN_ATTENTION = {"in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"}


def library_model(folder: Path, from_scratch: bool) -> Any:
    import open_clip

    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it would warn of random weights, which we load next
    try:
        # As in open_clip, a Hugging Face text tower starts from its own pretrained weights.
        options = {"load_weights": False, "pretrained_text": from_scratch, "device": torch.get_default_device()}
        net = open_clip.create_model(f"local-dir:{folder}", **options)
    except (TypeError, ValueError, OSError, ImportError, RuntimeError) as error:
        raise InputError(f"--model: open_clip cannot build this configuration: {error}") from error
    return with_linear_attention(net)


def with_linear_attention(net: Any) -> Any:
    from open_clip.transformer import Attention

    for name, block in list(net.named_modules()):
        attention: Any = getattr(block, "attn", None) if name.rpartition(".")[0].endswith("resblocks") else None
        is_plain = type(attention) is Attention and set(attention.state_dict()) == _PLAIN_ATTENTION
        if attention and is_plain and not hasattr(block, "ln_1_kv") and isinstance(attention.ln_q, nn.Identity):
            qkv = nn.Linear(attention.in_proj_weight.shape[1], len(attention.in_proj_weight), device="meta")
            qkv.weight, qkv.bias = attention.in_proj_weight, attention.in_proj_bias
            block.attn = SelfAttention(qkv, attention.out_proj, attention.num_heads)
    return net


class OpenClipEncoder(Encoder):
    def load_weights(self, stored: Mapping[str, Tensor], origin: str) -> None:
        """open_clip's two model classes keep the same text tower at the top level and under "text."."""
        if isinstance(self.net, PlainClip):
            converted = {name.removeprefix("text."): tensor for name, tensor in stored.items()}
        else:
            from open_clip.convert import convert_state_dict
            from open_clip.model import convert_to_custom_text_state_dict
            from open_clip.naflex_convert import convert_naflex_state_dict

            converted = convert_naflex_state_dict(self.net, convert_state_dict(self.net, dict(stored)))
            if "positional_embedding" in converted and not hasattr(self.net, "positional_embedding"):
                converted = convert_to_custom_text_state_dict(converted)
        super().load_weights(converted, origin)
