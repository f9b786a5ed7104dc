"""What a Sentence Transformers folder adds to its encoder. Raises `ValueError` for what would be lost."""

import json
import os
from pathlib import Path
from typing import Any

_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
_UNKNOWN = object()


def _read(source: str, name: str) -> Any:
    """None if the model has no such file, and `_UNKNOWN` if the hub cannot be asked."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        path = Path(source, name) if os.path.isdir(source) else Path(hf_hub_download(source, name))
    except errors.LocalEntryNotFoundError:
        return _UNKNOWN if try_to_load_from_cache(source, name) is None else None
    except errors.EntryNotFoundError:
        return None
    return json.loads(path.read_bytes()) if path.is_file() else None


def pooling_of(source: str) -> str:
    """The mean, for a plain encoder."""
    modules = _read(source, "modules.json")
    folders = (
        {module["type"].rpartition(".")[2]: module["path"] for module in modules} if isinstance(modules, list) else {}
    )
    if others := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(f"its {min(others)} layer would be lost. To keep it, wrap the model as a py: model.")
    pooling = _read(source, f"{folders.get('Pooling', '1_Pooling')}/config.json")
    if pooling is _UNKNOWN and modules is not None:
        raise ValueError("the hub cannot be reached, and the cache does not say how it pools. Give its folder.")
    if not isinstance(pooling, dict):
        return "mean"
    settings = _read(source, "config_sentence_transformers.json")
    if isinstance(settings, dict) and (prompt := settings.get("prompts", {}).get(settings.get("default_prompt_name"))):
        raise ValueError(
            f"it puts {prompt!r} before each text, which would be lost. Put that into the captions, and remove "
            "default_prompt_name from a copy of its config_sentence_transformers.json."
        )
    modes = pooling.get("pooling_mode") or [
        name.removeprefix("pooling_mode_")
        for name, is_on in pooling.items()
        if name.startswith("pooling_mode_") and is_on
    ]
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in _POOLINGS:
        raise ValueError(f"it pools by {mode}, and only the mean and the first token are supported")
    return _POOLINGS[mode]
