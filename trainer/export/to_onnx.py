"""image.onnx and text.onnx, with the tokenizer and preprocessing.json. Both give unit-length embeddings."""

import json
import logging
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.media.image_transform import ImageTransform
from trainer.export import tokenizer_json
from trainer.export.check import Reloaded, probe_image
from trainer.models.encoder import Encoder
from trainer.models.registry import Blueprint
from trainer.models.spec import ModelSpec
from trainer.models.tower import Captions
from trainer.models.transformers.family import PaddingTokenizer, library
from trainer.runtime.extras import import_extra

_SETTINGS = "preprocessing.json"
_PIXELS = ("mean", "std", "interpolation", "resize_mode", "fill_color")
_ONE_FILE_BYTES = 1_900_000_000  # protobuf ends at 2 GB


class _Image(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        return F.normalize(self.encoder.encode_media(pixels), dim=-1)


class _Text(_Image):
    def forward(self, tokens: Tensor) -> Tensor:
        # A caption a row, since packing is work for the host.
        return F.normalize(self.encoder.text(Captions(tokens)), dim=-1)


def write(encoder: Encoder, folder: Path) -> None:
    spec = encoder.spec
    if spec.modality == "audio" or "multimodal_cfg" in spec.config:
        kind = "an audio model" if spec.modality == "audio" else "CoCa or MaMMUT"
        raise InputError(f"--format onnx does not cover {kind}. Export it with --format open_clip.")
    for package in ("onnxscript", "onnxruntime"):
        import_extra(package, "onnx")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    transform, codec = ImageTransform(**spec.preprocess), TokenCodec(Blueprint(spec).tokenizer())
    tokens = torch.as_tensor(codec.tokenizer(["a", "two boats", "in the water"]))
    is_large = sum(tensor.nbytes for tensor in encoder.weights().values()) > _ONE_FILE_BYTES
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name, tower, given, example in (
        ("image", _Image, "pixels", torch.zeros(3, 3, *transform.shape)),
        ("text", _Text, "tokens", tokens),
    ):
        options: dict[str, Any] = {"input_names": [given], "output_names": ["features"], "verbose": False}
        try:
            with warnings.catch_warnings(action="ignore"):
                program: Any = torch.onnx.export(
                    tower(encoder).eval(), (example,), dynamic_shapes=({0: "batch"},), **options
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(f"--format onnx: torch cannot export this {name} tower: {cause}") from error
        ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
        program.save(folder / f"{name}.onnx", external_data=is_large)
    spec.write_files(folder)
    tokenizer_json.write_tokenizer(codec, folder)
    settings = {"size": transform.shape} | {name: getattr(transform, name) for name in _PIXELS}
    settings |= {
        "context_length": codec.context_length,
        "pad_id": codec.pad_id,
        "logit_scale": encoder.logit_scale.item(),
    }
    settings |= {} if encoder.logit_bias is None else {"logit_bias": encoder.logit_bias.item()}
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2))


class _JsonTokenizer:
    def __init__(self, path: Path) -> None:
        self.tokenizer = import_extra("tokenizers", "transformers").Tokenizer.from_file(str(path))

    def __call__(self, texts: list[str]) -> np.ndarray:
        return np.array([encoding.ids for encoding in self.tokenizer.encode_batch(texts)])


def reload(folder: Path, spec: ModelSpec, media: Any, captions: list[str]) -> Reloaded:
    import onnxruntime
    from open_clip.transform import image_transform

    def embed(tower: str, **inputs: np.ndarray) -> Tensor:
        session = onnxruntime.InferenceSession(folder / f"{tower}.onnx", providers=["CPUExecutionProvider"])
        ((name, rows),) = inputs.items()  # one alone, and the rest together
        return torch.from_numpy(np.concatenate([session.run(None, {name: part})[0] for part in (rows[:1], rows[1:])]))

    settings = json.loads((folder / _SETTINGS).read_text())
    tokenizer: Any
    if (folder / tokenizer_json.FILE).exists():
        tokenizer = _JsonTokenizer(folder / tokenizer_json.FILE)
    else:
        tokenizer = PaddingTokenizer(library().AutoTokenizer.from_pretrained(folder), settings["context_length"])
    pixels = image_transform(tuple(settings["size"]), False, **{name: settings[name] for name in _PIXELS})(
        probe_image()
    )
    terms = SimpleNamespace(
        **{name: np.float64(value) for name, value in settings.items() if name.startswith("logit_")}
    )
    return Reloaded(
        pixels,
        embed("image", pixels=media.contiguous().numpy()),
        embed("text", tokens=tokenizer(captions)),
        tokenizer,
        terms,
    )
