"""A LoRA run's adapters alone, as PEFT saves them."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file

from dali_pipe.tokens import TokenCodec
from trainer.export.check import CAPTIONS, Reloaded
from trainer.export.to_transformers import embed_with
from trainer.extras import import_extra
from trainer.models.encoder import Encoder
from trainer.models.registry import base_of
from trainer.models.spec import ModelSpec


def write(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    assert spec.lora and spec.base
    base = (spec.base["pretrained"] or spec.base["model"]).removeprefix("transformers:")
    import_extra("peft", "lora").LoraConfig(**spec.lora, base_model_name_or_path=base).save_pretrained(str(folder))
    adapters = {
        f"base_model.model.{name}": tensor.detach() for name, tensor in encoder.weights().items() if ".lora_" in name
    }
    save_file(adapters, folder / "adapter_model.safetensors", {"format": "pt"})
    spec.write_files(folder)


def reload(folder: Path, spec: ModelSpec, media: Any) -> Reloaded:
    blueprint = base_of(copy.deepcopy(spec))
    base = blueprint.build()
    base.prepare_for_lora()
    adapted = import_extra("peft", "lora").PeftModel.from_pretrained(base.net, str(folder))
    if spec.family == "transformers":
        from trainer.models.transformers_family import library

        return embed_with(adapted, library().AutoProcessor.from_pretrained(folder), media)
    codec = TokenCodec(blueprint.tokenizer())
    lengths = np.array([len(ids) for ids in codec.encode(CAPTIONS)])
    return Reloaded(None, base.eval().encode_media(media), base.encode_text(codec.tokenizer(CAPTIONS), lengths))
