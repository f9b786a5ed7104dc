import pytest
import torch

from tests.samples import TINY_MODEL, write_model
from trainer.models.freezing import frozen_names
from trainer.models.registry import resolve_model
from trainer.models.trial_input import synthetic_media
from trainer.settings.config import ModelSettings, TuningSettings

TIMM = ["test_convnext", "test_vit", "test_resnet", "test_efficientnet"]
TOWERS = {name: {"timm_model_name": name, "timm_pool": "avg", "image_size": 64} for name in TIMM}
TOWERS |= {"vitamin": {"timm_model_name": "vitamin_small_224", "timm_pool": "", "image_size": 224}}
TOWERS |= {"resnet": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}}
TOWERS |= {"vit": TINY_MODEL["vision_cfg"] | {"attentional_pool": True, "attn_pooler_heads": 2}}


class Reached(Exception):
    pass


def upstream(encoder, block, run):
    """The parameters that autograd finds behind a block's output."""

    def stop(module, inputs, output):
        (output[0] if isinstance(output, tuple) else output).sum().backward()
        raise Reached

    encoder.zero_grad()
    with block.register_forward_hook(stop), pytest.raises(Reached):
        run()
    return {name for name, tensor in encoder.weights().items() if tensor.grad is not None}


@pytest.mark.parametrize("name", [*TOWERS, "RWKV-CLIP-tiny", "CLAP-mini"])
def test_frozen_blocks_take_all_that_comes_before_them(tmp_path, name):
    model = write_model(tmp_path, TINY_MODEL | {"vision_cfg": TOWERS[name]}) if name in TOWERS else name
    blueprint = resolve_model(ModelSettings(model=model))
    encoder, tokens = blueprint.build().eval(), blueprint.tokenizer()(["a"])
    media = synthetic_media(encoder.spec, 1, torch.device("cpu"))
    runs = {
        "media": lambda: encoder.encode_media(media),
        "text": lambda: encoder.encode_text(tokens, (tokens > 0).sum(1).numpy()),
    }
    parameters = {name for name, tensor in encoder.weights().items() if tensor.requires_grad}
    cases = [("media", 1)] if name == "vitamin" else [("media", 2), ("text", 1)]  # ViTamin has no small size
    for tower, depth in cases:
        frozen = frozen_names(encoder, TuningSettings(**{f"freeze_{tower}_blocks": depth}))
        assert set(frozen) & parameters == upstream(
            encoder, list(encoder.layers(tower).values())[depth - 1], runs[tower]
        )


def test_a_branch_that_short_clips_skip_is_frozen_with_its_stem(tmp_path):
    audio = {"model_type": "HTSAT", "model_name": "tiny", "enable_fusion": True, "clip_samples": 24_000}
    model = write_model(tmp_path, {"embed_dim": 16, "audio_cfg": audio, "text_cfg": TINY_MODEL["text_cfg"]})
    encoder = resolve_model(ModelSettings(model=model)).build()
    state = torch.get_rng_state()
    frozen = frozen_names(encoder, TuningSettings(freeze_media_blocks=1))
    assert {name for name in encoder.weights() if "patch_embed" in name or "bn0" in name} < set(frozen)
    assert any("fusion_model" in name for name in frozen) and not any("blocks.1." in name for name in frozen)
    assert encoder.training and torch.get_rng_state().equal(state)
