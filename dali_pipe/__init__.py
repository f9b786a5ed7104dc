"""From bytes on disk to batches on the device. Usable alone: see docs/data.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dali_pipe.base.errors import InputError, StorageError
    from dali_pipe.feed.side_arrays import SideArray
    from dali_pipe.index.dataset import Dataset
    from dali_pipe.loading.batch import Batch
    from dali_pipe.loading.loader import Loader
    from dali_pipe.media.audio_transform import AudioTransform
    from dali_pipe.media.image_transform import ImageTransform
    from dali_pipe.selection.subsets import Selection, select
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
    "AudioTransform": "media.audio_transform",
    "Batch": "loading.batch",
    "Dataset": "index.dataset",
    "ImageTransform": "media.image_transform",
    "InputError": "base.errors",
    "Loader": "loading.loader",
    "SourceOptions": "sources.record",
    "StorageError": "base.errors",
    "Selection": "selection.subsets",
    "SideArray": "feed.side_arrays",
    "select": "selection.subsets",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and the feed process load neither torch nor DALI.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
