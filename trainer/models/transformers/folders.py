"""Where a Transformers model and its processor are, in the folders that other libraries leave."""

import contextlib
import json
import os
import re
from pathlib import Path

from dali_pipe.base.errors import InputError

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model")


def model_folder(source: str) -> str:
    """Sentence Transformers keeps CLIP in 0_CLIPModel/, and says so in modules.json."""
    from huggingface_hub import snapshot_download

    if source.startswith("sentence-transformers/clip") and not os.path.isdir(source):
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    if not (listing := Path(source, "modules.json")).is_file():
        return source
    try:
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(listing.read_bytes())}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{listing}: is not a list of modules, each with a type and a path") from error
    if others := modules.keys() - {"CLIPModel", "Transformer", "Normalize"}:
        raise InputError(f"{source}: its {min(others)} layer would be lost. To keep it, wrap the model as a py: model.")
    return os.path.normpath(os.path.join(source, modules.get("CLIPModel") or modules.get("Transformer") or ""))


def has_processor(folder: Path) -> bool:
    """Without its files, Transformers makes up a tokenizer that knows no word."""
    return all(any((folder / name).is_file() for name in names) for names in (_PROCESSORS, _VOCABULARIES))


def processor_folder(source: str) -> str:
    """The Trainer's checkpoint-500/ may have only weights, and the processor is then in the run's folder above."""
    if not os.path.isdir(source):
        return source
    folder = Path(source)
    for place in (folder, *[folder.parent] * bool(re.fullmatch(r"checkpoint-\d+", folder.name))):
        if has_processor(place):
            return str(place)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        base = json.loads((folder / "config.json").read_bytes()).get("_name_or_path")
        if base and os.path.abspath(base) != str(folder) and re.fullmatch(r"[\w-]+/[\w.-]+", base):
            return base
    weights = next((file for file in (folder / "pytorch_model.bin",) if file.exists()), folder / "model.safetensors")
    raise InputError(
        f"{source}: lacks its image processor or its tokenizer. Give the model that it was trained from as "
        f"--model, and add --pretrained {weights}."
    )
