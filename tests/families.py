"""A tiny model of each family, and sound for the one that listens."""

import json

import torch
from safetensors.torch import save_file

from tests.samples import TINY_MODEL, encode_sound, tone, write_model
from trainer.models.registry import resolve_model
from trainer.settings.config import ModelSettings


def write_inputs(folder):
    import transformers

    from trainer.export import clip_layouts

    def model(name, **vision):
        return write_model(folder / f"{name}-model", TINY_MODEL | {"vision_cfg": {"image_size": 32} | vision})

    torch.manual_seed(0)
    # Little for Inductor to do, and enough weights for the text tower to be cut into chunks.
    shallow = {name: TINY_MODEL[name] | {"layers": 1} for name in ("vision_cfg", "text_cfg")}
    shallow["text_cfg"]["width"] = 192
    places = {
        "clip": write_model(folder / "clip-model", TINY_MODEL),
        "wide": write_model(folder / "wide-model", TINY_MODEL | shallow),
        "resnet": model("resnet", layers=[1, 1, 1, 1], width=4, head_width=32),
        "timm": model("timm", timm_model_name="test_convnext", timm_pool=""),
    }
    places |= {name: folder / f"{name}-files" for name in ("weights", "rwkv", "clips", "transformers")}
    places["wide_weights"] = folder / "wide-weights"
    for name, file in (("clip", "weights"), ("wide", "wide_weights")):
        weights = resolve_model(ModelSettings(model=places[name])).build().weights()
        save_file({name: tensor.detach() for name, tensor in weights.items()}, places[file])
    sizes = {"width": 32, "image_size": 32, "patch_size": 8, "image_heads": 2, "text_heads": 2}
    places["rwkv"].write_text(json.dumps(sizes | {"image_layers": 2, "text_layers": 2}))
    for number in range(12):
        (of_class := places["clips"] / ("even", "odd")[number % 2]).mkdir(parents=True, exist_ok=True)
        sound = encode_sound(tone(400, 8000, 0.2 * (1 + number)), 8000, "WAV")
        (of_class / f"{number}.wav").write_bytes(sound)
    for part in (
        transformers.CLIPModel(transformers.CLIPConfig(**clip_layouts.config_to_transformers(TINY_MODEL))),
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        transformers.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[]),
    ):
        part.save_pretrained(places["transformers"])
    return places | {"composed": write_composed(folder)}


def write_composed(folder, image="test_vit", text="bert"):
    """Folders that timm and Transformers load as pretrained models."""
    import timm
    import transformers
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    arguments = {"img_size": 32, "patch_size": 8, "depth": 2} if image == "test_vit" else {}
    trunk = timm.create_model(image, **arguments)
    trunk.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    save_for_hf(trunk, folder / image, model_args=arguments, safe_serialization=True)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] red green blue yellow picture something and more a two boats".split()
    words += [*"0123456789", *(f"##{digit}" for digit in range(10))]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder / text)
    sizes = {"vocab_size": len(words), "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"d_ff": 32, "d_kv": 12} if text.endswith("t5") else {"intermediate_size": 32}
    sizes |= {"pad_token_id": 0} | ({"local_attention": 8} if text == "modernbert" else {})
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(text, **sizes)).save_pretrained(folder / text)
    return f"timm:{folder / image}+transformers:{folder / text}"


def write_siglip(folder):
    """Its tokenizer is SentencePiece's, as the published model's is."""
    import sentencepiece
    import transformers

    torch.manual_seed(0)
    words = "red green blue orange purple wedge diamond honeycomb disc tile".split()
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_prefix=folder / "own", vocab_size=24, bos_id=-1, eos_id=1, unk_id=2,
        pad_id=0, hard_vocab_limit=False, minloglevel=2,
    )  # fmt: skip
    tokenizer = transformers.SiglipTokenizer(str(folder / "own.model"))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": len(tokenizer)}, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    for part in (
        transformers.SiglipModel(config),
        tokenizer,
        transformers.SiglipImageProcessor(size={"height": 32, "width": 32}),
    ):
        part.save_pretrained(folder)
    return f"transformers:{folder}"


def write_siglip2(folder):
    import transformers

    torch.manual_seed(0)
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁abcdefghijklmnopqrstuvwxyz0123456789"]
    tokenizer = transformers.Siglip2Tokenizer(
        vocab={word: at for at, word in enumerate(words)}, merges=[], padding_side="right"
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": len(words)}, sizes | {"num_patches": 25, "patch_size": 8}
    net = transformers.Siglip2Model(transformers.Siglip2Config(text_config=text, vision_config=vision))
    for part in (net, tokenizer, transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=20)):
        part.save_pretrained(folder)
    return f"transformers:{folder}"
