"""What `embed` writes: an NPZ, or a folder of them with a list. Each archive's comment holds notes on it."""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.sources.npz import read_header, stored_at
from dali_pipe.storage import fs
from dali_pipe.tools.outputs import EMBEDDINGS_LIST

VERSION = 1
_COPIED_AT_ONCE = 16 << 20


class StoredArray(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


def read_archive(file: BinaryIO) -> tuple[dict[str, StoredArray], dict[str, Any]]:
    """Its arrays and its notes. Raises `ValueError` or `BadZipFile`."""
    with zipfile.ZipFile(file) as archive:
        arrays = {}
        for member in archive.infolist():
            if member.filename in ("key.npy", "image.npy", "audio.npy", "text.npy"):
                file.seek(stored_at(file, member))
                if member.compress_type != zipfile.ZIP_STORED or (header := read_header(file, member))[1]:
                    raise ValueError("it has been compressed or transposed")
                arrays[member.filename.removesuffix(".npy")] = StoredArray(file.tell(), header[0], header[2])
        return arrays, json.loads(archive.comment or b"{}")


def notes_of(path: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, zipfile.BadZipFile), fs.open_file(path, read_ahead=1 << 16) as file:
        return json.loads(zipfile.ZipFile(file).comment)
    return None


def write_part(file: BinaryIO, arrays: dict[str, np.ndarray], notes: dict[str, Any]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in arrays.items():
            _add_array(archive, name, values.dtype, values.shape, [values.tobytes()])
        archive.comment = json.dumps(notes).encode()  # so that programs which go through the arrays meet no new one


def join_parts(file: BinaryIO, parts: Sequence[Path], notes: dict[str, Any]) -> None:
    def contents(name: str, dtype: np.dtype) -> Iterator[bytes]:
        for path, arrays in zip(parts, stored, strict=True):
            offset, shape, own = arrays[name]
            size, step = int(np.prod(shape)) * own.itemsize, (_COPIED_AT_ONCE // dtype.itemsize + 1) * own.itemsize
            for start in range(0, size, step):
                content = fs.read_range(str(path), offset + start, min(step, size - start))
                yield content if own == dtype else np.frombuffer(content, own).astype(dtype).tobytes()

    stored = []
    for path in parts:
        with open(path, "rb") as part:
            stored.append(read_archive(part)[0])
    with zipfile.ZipFile(file, "w") as archive:
        for name, first in stored[0].items():
            dtype = max((arrays[name].dtype for arrays in stored), key=lambda dtype: dtype.itemsize)
            shape = sum(arrays[name].shape[0] for arrays in stored), *first.shape[1:]
            _add_array(archive, name, dtype, shape, contents(name, dtype))
        archive.comment = json.dumps(notes).encode()


def _add_array(
    archive: zipfile.ZipFile, name: str, dtype: np.dtype, shape: tuple[int, ...], contents: Iterable[bytes]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        member.writelines(contents)


def files_in(path: str, given: str) -> list[str]:
    """The archives of a local output, in their order. `given` is what the user called it."""
    if not Path(path).is_dir():
        return [path]
    try:
        names = json.loads(Path(path, EMBEDDINGS_LIST).read_bytes())["parts"]
        if not names or not all(re.fullmatch(r"[\w-]+\.npz", name) for name in names):
            raise ValueError("it names no parts")
        return [f"{path}/{name}" for name in names]
    except FileNotFoundError:
        raise InputError(f"{given}: has no {EMBEDDINGS_LIST}, so `daliclip embed` has not finished it") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{given}/{EMBEDDINGS_LIST}: cannot be read: {error}") from error
