"""Reading files of weights without running their code, and fitting them to a model."""

import math
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.storage.transfer import local_copy

_WRAPPERS = re.compile(r"(^|(?<=\.))_orig_mod\.|^(_orig_mod\.)?module\.")
_IMAGE_POSITIONS = re.compile(
    r"(visual|vision_model|image_model)\..*(positional_embedding|position_embedding\.weight|pos_embed)"
)
_TEXT_POSITIONS = re.compile(r"(text\.)?positional_embedding|text_model\.embeddings\.position_embedding\.weight")
_ANY_POSITIONS = re.compile(r"positional_embedding|position_embedding|pos_embed")
_NOT_WEIGHTS = ("input_resolution", "context_length", "vocab_size", "position_ids", "attn_mask")


def read_weights(path: str) -> dict[str, Tensor]:
    """A safetensors or torch file: a bare state dict, or a training checkpoint around one."""
    local = local_copy(os.fspath(path))
    try:
        with open(local, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        stored = load_file(local) if is_safetensors else torch.load(local, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: is not a file of weights, or holds other Python objects too, and loading those could run code. "
            "Save the bare state dict, or use safetensors."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: cannot be read as weights: {str(error).splitlines()[0] if str(error) else 'cut short'}"
        ) from error
    if isinstance(stored, dict):
        stored = next(
            (stored[key] for key in ("state_dict", "model", "decoder_state_dict") if isinstance(stored.get(key), dict)),
            stored,
        )
    if not isinstance(stored, dict) or not any(isinstance(value, Tensor) for value in stored.values()):
        raise InputError(f"{path}: holds no state dict")
    return {_WRAPPERS.sub("", name): value for name, value in stored.items() if isinstance(value, Tensor)}


def checksum_of(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, checksum)
    return checksum


def is_position_table(name: str) -> bool:
    return bool(_ANY_POSITIONS.search(name))


def describe_positions(weights: Mapping[str, Tensor]) -> list[tuple[int, int]]:
    """Each position table's size and checksum."""
    return sorted(
        (tensor.numel(), checksum_of([tensor])) for name, tensor in weights.items() if is_position_table(name)
    )


def fit_weights(stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    fitted = {name: _fit(name, stored[name], wanted[name].shape) for name in wanted if name in stored}
    problems = {
        "missing": [name for name in wanted if name not in stored],
        "not in the model": [name for name in stored if name not in wanted and not name.endswith(_NOT_WEIGHTS)],
        "of another shape": [
            f"{name} is {list(tensor.shape)} but the model has {list(wanted[name].shape)}"
            for name, tensor in fitted.items()
            if tensor.shape != wanted[name].shape
        ],
    }
    if any(problems.values()):
        lines = [f"{len(names)} {kind}, such as {names[0]}" for kind, names in problems.items() if names]
        raise InputError(f"{origin}: these weights do not fit the model. Tensors: {'; '.join(lines)}.")
    return fitted


def _fit(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.numel() == shape.numel() == 1:
        return tensor.reshape(shape)
    if tensor.shape == shape or tensor.ndim != len(shape) or tensor.shape[-1] != shape[-1]:
        return tensor
    table = tensor.float().reshape(-1, shape[-1])
    if _TEXT_POSITIONS.fullmatch(name):
        return F.interpolate(table.T[None], shape[-2], mode="linear")[0].T
    if not _IMAGE_POSITIONS.fullmatch(name):
        return tensor
    old, new = math.isqrt(len(table)), math.isqrt(shape[-2])
    extra = len(table) - old * old  # the class token
    if extra != shape[-2] - new * new:
        return tensor
    grid = table[extra:].T.reshape(1, -1, old, old)
    # open_clip antialiases, and RWKV-CLIP does not.
    grid = F.interpolate(grid, new, mode="bicubic", antialias=not name.startswith("image_model"))
    return torch.cat([table[:extra], grid[0].flatten(1).T]).reshape(shape)
