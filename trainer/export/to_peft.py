"""A LoRA run's adapters alone, as PEFT saves them."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from trainer.export.check import Reloaded
from trainer.export.to_transformers import embed_with
from trainer.models.encoder import Encoder
from trainer.models.registry import base_of
from trainer.models.spec import ModelSpec
from trainer.models.transformers.family import PROCESSOR_FILE, library, library_model
from trainer.models.weights import describe_positions
from trainer.runtime.extras import import_extra

log = logging.getLogger("daliclip")


def write(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    assert spec.lora and spec.base
    if [size for size, _ in describe_positions(encoder.weights())] != [size for size, _ in spec.stored_positions]:
        raise InputError(
            "this run resized its base's position tables, for --image-size or --context-length, so its adapters do not "
            f"fit that base as PEFT loads it. Export the merged model, with --format {spec.library.FORMATS[0]}."
        )
    if spec.new:
        log.warning(
            f"this run trained a {spec.new[0]} that its base lacks. It is saved with the adapters, and PEFT loads it "
            "only into a base that was built with one."
        )
    base = (spec.base["pretrained"] or spec.base["model"]).removeprefix("transformers:")
    import_extra("peft", "lora").LoraConfig(**spec.lora, base_model_name_or_path=base).save_pretrained(str(folder))
    adapters = {
        f"base_model.model.{name}": tensor.detach()
        for name, tensor in encoder.weights().items()
        if encoder.is_new(name)
    }
    save_file(adapters, folder / "adapter_model.safetensors", {"format": "pt"})
    spec.write_files(folder)
    if spec.family == "transformers":  # there is no model's configuration here for AutoProcessor to go by
        kind = {"clip": "CLIPProcessor", "siglip": "SiglipProcessor", "siglip2": "Siglip2Processor"}[
            spec.config["model_type"]
        ]
        processor = json.loads(spec.files[PROCESSOR_FILE]) | {"processor_class": kind}
        (folder / PROCESSOR_FILE).write_text(json.dumps(processor, indent=2))


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    blueprint = base_of(copy.deepcopy(spec))
    base = blueprint.build()
    load_adapters = import_extra("peft", "lora").PeftModel.from_pretrained
    if spec.family == "transformers":
        net = library_model(base.spec)
        net.load_state_dict(base.net.state_dict())
        return embed_with(
            load_adapters(net, str(folder)), library().AutoProcessor.from_pretrained(folder), media, captions
        )
    load_adapters(base.net, str(folder))
    codec = TokenCodec(blueprint.tokenizer())
    lengths = np.array([len(ids) for ids in codec.encode(captions)])
    text = base.eval().encode_text(torch.as_tensor(codec.tokenizer(captions)), lengths)
    return Reloaded(None, base.encode_media(media), text, codec.tokenizer, base.net)
