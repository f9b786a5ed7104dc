"""From bytes on disk to batches on the device. Usable alone: see docs/data.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_pipe.audio_transform import AudioTransform
    from dali_pipe.batch import Batch
    from dali_pipe.dataset import Dataset
    from dali_pipe.errors import InputError, StorageError
    from dali_pipe.image_transform import ImageTransform
    from dali_pipe.loader import Loader
    from dali_pipe.selection import Selection, select
    from dali_pipe.side_arrays import SideArray
    from dali_pipe.sources.record import SourceOptions

__all__ = [
    "AudioTransform",
    "Batch",
    "Dataset",
    "ImageTransform",
    "InputError",
    "Loader",
    "Selection",
    "SideArray",
    "SourceOptions",
    "StorageError",
    "select",
]

_HOMES = {
    "AudioTransform": "audio_transform",
    "Batch": "batch",
    "Dataset": "dataset",
    "ImageTransform": "image_transform",
    "InputError": "errors",
    "Loader": "loader",
    "SourceOptions": "sources.record",
    "StorageError": "errors",
    "Selection": "selection",
    "SideArray": "side_arrays",
    "select": "selection",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and the feed process load neither torch nor DALI.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
