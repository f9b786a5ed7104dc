"""Our towers against their home libraries: outputs and raw gradients."""

import copy
import functools

import numpy as np
import open_clip
import pytest
import torch
import transformers

from dali_pipe.feed.packing import RowPacker
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import packing_to_device
from tests.families import write_composed, write_siglip
from tests.samples import TINY_MODEL, metrics, write_model
from trainer.export import clip_layouts
from trainer.export.to_transformers import converted_clip_tokenizer
from trainer.models.open_clip import towers
from trainer.models.open_clip.adapter import with_linear_attention
from trainer.models.registry import resolve_model
from trainer.models.tower import Captions
from trainer.settings.config import ModelSettings

CAPTIONS = ["a", "two boats", "red green blue " * 40, "", "blue picture 12 and more", "a <end_of_text> red [PAD] boats"]


def timm_vit(name, pool="token", proj=None, **changes):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2} | changes
    vision = {"timm_model_name": name, "timm_pool": pool, "timm_proj": proj, "timm_model_kwargs": sizes}
    return {"embed_dim": 32, "custom_text": True, "vision_cfg": vision | {"image_size": 32}}


def changed(section, **changes):
    return {section: TINY_MODEL[section] | changes}


BIDIRECTIONAL = changed("text_cfg", no_causal_mask=True, pool_type="last", proj_bias=True)
SIGLIP = timm_vit("vit_base_patch16_siglip_224", "map", "none") | BIDIRECTIONAL
EVA = timm_vit("eva02_base_patch16_clip_224")
PE = timm_vit("vit_pe_core_tiny_patch16_384", "map", attn_pool_num_heads=2)
OPEN_CLIP = {
    "layer scale": changed("vision_cfg", ls_init_value=0.1) | changed("text_cfg", ls_init_value=0.1),
    "clipa": changed("vision_cfg", no_ln_pre=True, pool_type="avg", final_ln_after_pool=True) | BIDIRECTIONAL,
    "oblong": changed("vision_cfg", image_size=[32, 48]) | changed("text_cfg", pool_type="eos", eos_id=49407),
    "fixed positions": changed("vision_cfg", pos_embed_type="sin_cos_2d") | changed("text_cfg", pool_type="last"),
    "first token": changed("text_cfg", no_causal_mask=True, pool_type="first"),
    "bidirectional argmax": changed("text_cfg", no_causal_mask=True),
    "attentional pool": changed("vision_cfg", attentional_pool=True, attn_pooler_heads=2, attn_pooler_queries=4),
    "siglip": SIGLIP,
    "eva": EVA,
    "pe": PE,
    "registers": timm_vit("vit_medium_patch16_reg4_gap_256", "avg", "linear"),
    "timm's clip": timm_vit("vit_base_patch16_clip_224", proj="mlp"),
}


def built(model, **settings):
    """In float64, and with no weight left at a start that would hide it."""
    torch.manual_seed(0)
    blueprint = resolve_model(ModelSettings(model=model, **settings))
    encoder = blueprint.build().double()
    with torch.no_grad():
        for weight in encoder.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return encoder.eval(), TokenCodec(blueprint.tokenizer())


def images_for(encoder):
    size = encoder.spec.preprocess["size"]
    return torch.randn(3, 3, *([size] * 2 if isinstance(size, int) else size)).to(encoder.logit_scale)


def every_layout(encoder, codec):
    """The captions' tokens, and ways to run them: as tightly packed as can be, as on a GPU, and as ONNX has them."""
    tokens, tower = torch.as_tensor(codec.tokenizer(CAPTIONS)), encoder.text
    lengths = np.array([len(ids) for ids in codec.encode(CAPTIONS)])
    layouts = [tower.prepare(tokens, lengths), Captions(tokens)]
    if tower.row_packer(tokens.device):
        layouts.append(Captions(tokens, packing_to_device(RowPacker(80, True)(lengths), tokens.device)))
    return tokens, [functools.partial(tower, captions) for captions in layouts]


def outputs_and_gradients(run, weights):
    features = run()
    upstream = torch.randn(features.shape, generator=torch.Generator().manual_seed(1)).to(features)
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    gradients = torch.autograd.grad(features, list(trained.values()), upstream, allow_unused=True)
    return {"features": features} | {name: own for name, own in zip(trained, gradients, strict=True) if own is not None}


def assert_same(encoder, ours, library, theirs, tolerance=1e-6):
    expected = outputs_and_gradients(theirs, dict(library.named_parameters()))
    largest = max(value.norm() for value in expected.values())
    for run in ours:
        found = outputs_and_gradients(run, encoder.weights())
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert (found[name] - value).norm() <= tolerance * (value.norm() + 1e-3 * largest), name


def open_clip_twin(model, encoder):
    twin = open_clip.create_model(model, load_weights=False).double().eval()
    twin.load_state_dict(encoder.weights())
    return twin


@pytest.mark.parametrize("change", OPEN_CLIP.values(), ids=OPEN_CLIP)
def test_open_clips_towers(tmp_path, change):
    encoder, codec = built(model := write_model(tmp_path, TINY_MODEL | change))
    twin, images, (tokens, layouts) = open_clip_twin(model, encoder), images_for(encoder), every_layout(encoder, codec)
    assert encoder.media.savings and encoder.text.savings
    assert_same(encoder, [lambda: encoder.media(images)], twin, lambda: twin.encode_image(images))
    assert_same(encoder, layouts, twin, lambda: twin.encode_text(tokens))


def write_transformers_clip(folder):
    for part in (
        transformers.CLIPModel(transformers.CLIPConfig(**clip_layouts.config_to_transformers(TINY_MODEL))),
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        converted_clip_tokenizer(77),
    ):
        part.save_pretrained(folder)
    return f"transformers:{folder}"


def compare_with_transformers(encoder, codec, source, tolerance):
    twin = transformers.AutoModel.from_pretrained(source).to(encoder.logit_scale).eval()
    twin.load_state_dict(encoder.weights())
    images, (tokens, layouts) = images_for(encoder), every_layout(encoder, codec)
    assert encoder.media.savings and encoder.text.savings
    ours = [lambda: encoder.media(images)]
    assert_same(encoder, ours, twin, lambda: twin.get_image_features(images).pooler_output, tolerance)
    assert_same(encoder, layouts, twin, lambda: twin.get_text_features(tokens).pooler_output, tolerance)


@pytest.mark.parametrize("write", [write_transformers_clip, write_siglip])
def test_transformers_towers(tmp_path, write):
    encoder, codec = built(model := write(tmp_path / "model"))
    assert ("packed" in encoder.text.savings) == (write is write_transformers_clip)
    compare_with_transformers(encoder, codec, model.removeprefix("transformers:"), 1e-6)


@pytest.mark.parametrize(
    "kind", ["bert", "distilbert", "electra", "modernbert", "roberta", "xlm-roberta", "camembert", "mpnet", "t5", "mt5"]
)
def test_berts_relatives_are_packed(tmp_path, kind):
    encoder, codec = built(write_composed(tmp_path, text=kind), context_length=40)
    (tokens, layouts), twin = every_layout(encoder, codec), copy.deepcopy(encoder.net)
    is_real = (tokens != codec.pad_id)[..., None]

    def padded():
        states = twin.text.transformer(input_ids=tokens, attention_mask=is_real[..., 0].long()).last_hidden_state
        return twin.text.proj((states * is_real).sum(1) / is_real.sum(1))

    assert len(layouts) == 3
    assert_same(encoder, layouts, twin, padded, 1e-4)  # some of them keep to float32 inside


@pytest.mark.parametrize("pooler", ["mean_pooler", "cls_pooler", "cls_last_hidden_state_pooler"])
def test_open_clips_hugging_face_text_tower_is_packed(tmp_path, pooler):
    write_composed(tmp_path)
    source = str(tmp_path / "bert")
    text = {"hf_model_name": source, "hf_tokenizer_name": source, "hf_pooler_type": pooler, "context_length": 40}
    model = write_model(tmp_path / "model", TINY_MODEL | {"text_cfg": text})
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path / "model")
    encoder, codec = built(model)
    twin, (tokens, layouts) = open_clip_twin(model, encoder), every_layout(encoder, codec)
    assert len(layouts) == 3
    assert_same(encoder, layouts, twin, lambda: twin.encode_text(tokens))


@pytest.mark.parametrize("change", [SIGLIP, EVA, PE], ids=["siglip", "eva", "pe"])
def test_other_image_sizes_are_as_in_timm(tmp_path, change):
    encoder, _ = built(model := write_model(tmp_path / "model", TINY_MODEL | change))
    vision = copy.deepcopy(change["vision_cfg"])
    vision["timm_model_kwargs"]["dynamic_img_size"] = True
    twin = open_clip_twin(write_model(tmp_path / "twin", TINY_MODEL | change | {"vision_cfg": vision}), encoder)
    encoder.media.allow_other_sizes()
    images = torch.randn(2, 3, 16, 16).double()
    assert_same(encoder, [lambda: encoder.media(images)], twin, lambda: twin.encode_image(images), 1e-4)
    assert built(model, image_size=48)[0].media(torch.randn(2, 3, 48, 48).double()).shape == (2, 32)


def test_a_rotary_model_trains_at_other_sizes_and_exports(tmp_path, train, daliclip):
    options = ["--image-size", 48, "--early-image-size", 16, "--patch-dropout", 0.25]
    logged = train(*options, model=write_model(tmp_path / "model", TINY_MODEL | PE)).err
    assert "image is fast (pooling without keys or values); text is fast (packed captions" in logged
    assert all(np.isfinite(line["loss"]) and line["tflops"] > 0 for line in metrics(tmp_path / "run"))
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out")


def test_towers_that_do_more_than_ours_stay_their_librarys(tmp_path):
    odd = timm_vit("vit_base_patch16_clip_224", qk_norm=True) | changed("text_cfg", qk_norm=True)
    encoder, _ = built(write_model(tmp_path, TINY_MODEL | odd))
    assert not encoder.media.savings and not encoder.text.savings


def test_at_least_130_of_open_clips_configurations_get_a_fast_text_tower():
    fast = 0
    for config in map(open_clip.get_model_config, open_clip.list_models()):
        text = config.get("text_cfg")
        if text and not text.get("hf_model_name") and not {"multimodal_cfg", "genlip_cfg", "genlap_cfg"} & set(config):
            with torch.device("meta"):  # its depth and the other tower decide nothing, and take time to build
                net = open_clip.CustomTextCLIP(config["embed_dim"], TINY_MODEL["vision_cfg"], text | {"layers": 1})
            fast += bool(towers.text_tower(with_linear_attention(net), text, None).savings)
    assert fast >= 130
