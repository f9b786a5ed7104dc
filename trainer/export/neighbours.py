"""The files with which Sentence Transformers, and Transformers 4, read a Transformers export rightly."""

import json
from pathlib import Path
from typing import Any

_MODULES = "sentence_transformers.models"  # the name that all its versions know
_OF_THIS_MACHINE = ("is_local", "local_files_only", "name_or_path", "tokenizer_file", "vocab_file", "merges_file")


def _write(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")


def write_sentence_transformers(folder: Path, context: int, attends_to_padding: bool, images: dict[str, int]) -> None:
    """That library pads to a batch's longest text, which gives SigLIP other vectors than it was trained for."""
    modules = {"Transformer": "", "Normalize": "1_Normalize"}
    _write(
        folder / "modules.json",
        [
            {"idx": at, "name": str(at), "path": modules[kind], "type": f"{_MODULES}.{kind}"}
            for at, kind in enumerate(modules)
        ],
    )
    methods = {
        kind: {"method": f"get_{kind}_features", "method_output_name": "pooler_output"} for kind in ("text", "image")
    }
    text: dict[str, Any] = {"truncation": True, "max_length": context}
    text |= {"padding": "max_length", "return_attention_mask": False} if attends_to_padding else {}
    settings = {"transformer_task": "feature-extraction", "modality_config": methods}
    settings |= {"module_output_name": "sentence_embedding", "processing_kwargs": {"text": text, "image": images}}
    _write(folder / "sentence_bert_config.json", settings)
    _write(
        folder / "config_sentence_transformers.json",
        {"model_type": "SentenceTransformer", "similarity_fn_name": "cosine"},
    )


def complete_tokenizer(folder: Path) -> None:
    """Transformers 4 wants the vocabulary in files of its own, and knows some settings by other names."""
    if not (path := folder / "tokenizer_config.json").exists():
        return
    settings = {name: of for name, of in json.loads(path.read_bytes()).items() if name not in _OF_THIS_MACHINE}
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        del settings["extra_special_tokens"]
        settings["additional_special_tokens"] = extra
    if settings.get("tokenizer_class") in ("TokenizersBackend", "Siglip2Tokenizer"):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    _write(path, settings)
    if str(settings.get("tokenizer_class")).startswith("CLIPTokenizer") and (folder / "tokenizer.json").exists():
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        _write(folder / "vocab.json", model["vocab"])
        merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"])
        (folder / "merges.txt").write_text("".join(f"{line}\n" for line in ("#version: 0.2", *merges)), "utf-8")
