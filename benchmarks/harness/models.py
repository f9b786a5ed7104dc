"""open_clip's architectures with random weights, saved so that both sides load them without a network."""

import json
from pathlib import Path
from typing import Any

_CLIP_VOCABULARY = 49408
TINY_VIT = {
    "embed_dim": 128,
    "vision_cfg": {"image_size": 64, "patch_size": 8, "width": 128, "head_width": 32, "layers": 4},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 4, "layers": 3},
}


def model_config(name: str, reads_ids: bool = True) -> dict[str, Any]:
    """With CLIP's tokenizer. Where no kernel `reads_ids`, the table may keep a size that is too small for them."""
    import open_clip

    config = open_clip.get_model_config(name)
    text = config["text_cfg"]
    for key in ("hf_tokenizer_name", "tokenizer_kwargs"):
        text.pop(key, None)
    text["vocab_size"] = _CLIP_VOCABULARY if reads_ids else text["vocab_size"]
    return config


def save_model(config: dict[str, Any], folder: Path, through_transformers: bool = False) -> str:
    """Returns its name for --model."""
    folder.mkdir(exist_ok=True)
    if not through_transformers:
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        return f"local-dir:{folder}"
    from trainer.export.clip_layouts import config_to_transformers
    from trainer.export.to_transformers import converted_clip_tokenizer
    from trainer.models.transformers.family import library

    net = library().CLIPModel(library().CLIPConfig(**config_to_transformers(config)))
    for part in (net, library().CLIPImageProcessor(), converted_clip_tokenizer(77)):
        part.save_pretrained(folder)
    return f"transformers:{folder}"
