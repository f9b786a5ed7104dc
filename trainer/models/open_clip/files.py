"""open_clip's configurations and BPE tokenizer, without the seconds that importing the whole package takes."""

import functools
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any


def _package_folder() -> Path:
    spec = importlib.util.find_spec("open_clip")
    assert spec and spec.origin, "open_clip_torch is a dependency"
    return Path(spec.origin).parent


def builtin_names() -> list[str]:
    return sorted(path.stem for path in (_package_folder() / "model_configs").glob("*.json"))


def builtin_config(name: str) -> dict[str, Any]:
    return json.loads((_package_folder() / "model_configs" / f"{name}.json").read_text())


@functools.cache
def clip_tokenizer(context_length: int = 77) -> Any:
    module = sys.modules.get("open_clip.tokenizer")
    if module is None:
        spec = importlib.util.spec_from_file_location("open_clip_tokenizer", _package_folder() / "tokenizer.py")
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except ImportError:  # a later open_clip may tie this file to the rest of its package
            module = importlib.import_module("open_clip.tokenizer")
    return module.SimpleTokenizer(context_length=context_length)
