"""Reading files of weights without running their code, and fitting them to a model."""

import math
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.storage.cache import local_copy

_WRAPPERS = re.compile(r"(^|(?<=\.))_orig_mod\.|^(_orig_mod\.)?module\.")
_IMAGE_POSITIONS = re.compile(
    r"(visual|vision_model|image_model)\..*(positional_embedding|position_embedding\.weight|pos_embed)"
)
_TEXT_POSITIONS = re.compile(r"(text\.)?positional_embedding|text_model\.embeddings\.position_embedding\.weight")
_ANY_POSITIONS = re.compile(r"positional_embedding|position_embedding|pos_embed")
_NOT_WEIGHTS = ("input_resolution", "context_length", "vocab_size", "position_ids", "attn_mask")
_STATE_DICT_KEYS = ("state_dict", "model", "decoder_state_dict", "model_state_dict", "model_state", "module", "net")
_BESIDE_WEIGHTS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{module}{system}Path" for module in ("", "_local.") for system in ("Posix", "Windows")),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace", "datetime.datetime"),
    *("builtins.dict", "builtins.list", "builtins.int", "builtins.float"),  # a defaultdict's factory
)


class _Ignored:
    """Stands in for what training leaves beside the weights, so that none of its code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_weights(path: str) -> dict[str, Tensor]:
    """A safetensors or torch file: a bare state dict, or a training checkpoint around one."""
    local = local_copy(os.fspath(path))
    try:
        with open(local, "rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if not is_safetensors and _is_torchscript(local):
            raise InputError(
                f"{path}: is a TorchScript program, as OpenAI's files are, and loading it would run its code. Give "
                "`--pretrained openai`, or, if you trust it, save `torch.jit.load(FILE).state_dict()`."
            )
        stand_ins: list[Any] = [(type(name, (_Ignored,), {}), name) for name in _BESIDE_WEIGHTS]
        stand_ins.append((lambda *_: {}, "collections.defaultdict"))
        with torch.serialization.safe_globals(stand_ins):
            stored = load_file(local) if is_safetensors else torch.load(local, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        problem = (
            f"holds a Python object, {named[1]}" if named else "is not a file of weights, or holds other objects too"
        )
        raise InputError(
            f"{path}: {problem}, and loading that could run code. Where you trust the file, load it with torch and "
            "save the bare state dict."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: cannot be read as weights: {str(error).splitlines()[0] if str(error) else 'cut short'}"
        ) from error
    stored = _state_dict(path, stored)
    return {_WRAPPERS.sub("", name): value for name, value in stored.items() if isinstance(value, Tensor)}


def _is_torchscript(path: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _tensor_count(value: object) -> int:
    items = value.items() if isinstance(value, dict) else ()
    return sum(isinstance(name, str) and isinstance(item, Tensor) for name, item in items)


def _state_dict(path: str, stored: Any) -> dict[str, Any]:
    inner = {name: value for name, value in stored.items() if _tensor_count(value)} if isinstance(stored, dict) else {}
    if usual := next((name for name in _STATE_DICT_KEYS if name in inner), None):
        return inner[usual]
    most = max(map(_tensor_count, inner.values()), default=0)
    largest = [name for name in inner if _tensor_count(inner[name]) == most]
    if not most and not _tensor_count(stored):
        if isinstance(stored, dict) and (outer := [of for of in _STATE_DICT_KEYS if isinstance(stored.get(of), dict)]):
            return _state_dict(path, {name: value for name, value in stored[outer[0]].items() if value is not stored})
        raise InputError(f"{path}: holds no state dict")
    if most > _tensor_count(stored) and len(largest) > 1:
        raise InputError(f"{path}: holds weights under {' and '.join(map(repr, largest))}. Save the one that you mean.")
    return inner[largest[0]] if most > _tensor_count(stored) else stored


def without_prefix(stored: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
    """Lightning's modules and other wrappers put the name of their attribute before each of the model's."""
    first = max(wanted, key=len)
    prefixes = [name.removesuffix(first) for name in stored if name.endswith(f".{first}")]
    if first in stored or len(prefixes) != 1:
        return stored
    return {name.removeprefix(prefixes[0]): tensor for name, tensor in stored.items()}


def checksum_of(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in (tensor for tensor in tensors if not tensor.is_meta):  # `plan` builds models without values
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
        advice = (
            "" if problems["missing"] or problems["of another shape"] else " If they are not needed, save it without."
        )
        raise InputError(f"{origin}: these weights do not fit the model. Tensors: {'; '.join(lines)}.{advice}")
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
