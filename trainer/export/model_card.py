"""README.md for an export: how to load it, how it was trained, and what it scored. It names no file or folder."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import yaml

from dali_pipe.base.errors import InputError, StorageError
from trainer.models.documents import USUAL_TITLE_WEIGHT
from trainer.models.spec import ModelSpec
from trainer.store.bucket import looked_at
from trainer.store.checkpoint import Checkpoint
from trainer.store.lines import read_lines

# Numbers and fixed choices only: any setting that holds the user's text may be private.
_SETTINGS = (
    "loss optimizer lr weight_decay schedule warmup global_batch_size steps seed lora_rank freeze matryoshka negatives "
    "ema_decay"
).split()
_USAGE = {
    "transformers": """```python
from sentence_transformers import SentenceTransformer  # 5.4 or later

model = SentenceTransformer("{name}")
scores = model.similarity(model.encode(["a query"]), model.encode([image]))
```

```python
from transformers import AutoModel, AutoProcessor

model, processor = AutoModel.from_pretrained("{name}"), AutoProcessor.from_pretrained("{name}")
inputs = processor(text=["a query"], images=[image], padding="max_length", truncation=True, return_tensors="pt")
outputs = model(**inputs)  # text_embeds and image_embeds
```
""",
    "open_clip": """```python
import open_clip

model, _, transform = open_clip.create_model_and_transforms("hf-hub:{name}")  # or local-dir:FOLDER
query = model.eval().encode_text(open_clip.get_tokenizer("hf-hub:{name}")(["a query"]), normalize=True)
```
""",
}
_NATIVE_SHAPES = {
    "transformers": "\nIt keeps aspect ratios. Give the processor `max_num_patches={most}, patch_size={patch}`.\n",
    "open_clip": "\nIt keeps aspect ratios. Create it with `aug_cfg={{'naflex': True, 'use_timm': True}}`, "
    "and prepare images with `transform({most}, {patch})`.\n",
}


def is_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not os.path.exists(name)


def published_base(spec: ModelSpec) -> str:
    """The hub's name of the model that it began from, or nothing."""
    scheme, _, name = (spec.base or {}).get("model", "").partition(":")
    return name if scheme in ("transformers", "hf-hub") and is_on_hub(name) else ""


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = (
        [re.sub(r"[^\w .,+-]", " ", f"{of:.4g}" if isinstance(of, float) else str(of)) for of in line] for line in lines
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _scores(checkpoint: Checkpoint) -> list[list[Any]]:
    """Sets go by their number, since their names may come from their paths."""
    lines: list[dict[str, Any]] = []
    if "merged" not in checkpoint.state and checkpoint.place.rsplit("/", 2)[-2] == "checkpoints":
        with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError, StorageError):
            lines = list(read_lines(looked_at(checkpoint.place.rsplit("/", 2)[0], Path(scratch)).validation))
    first, now = ({line["set"]: line for line in lines if line["step"] == step} for step in (0, checkpoint.step))
    return [
        [number, name, first.get(of_set, {}).get(name, ""), value]
        for number, (of_set, line) in enumerate(now.items(), 1)
        for name, value in line.items()
        if isinstance(value, int | float) and re.search(r"_r\d+$|_10$|^top\d|^map$|^loss$|^queries$|^samples$", name)
    ]


def _training(checkpoint: Checkpoint) -> str:
    given = {name: value for name in _SETTINGS if (value := checkpoint.settings[name]) or name == "seed"}
    rows = [
        [name, "custom" if str(of).startswith("py:") else ", ".join(map(str, of)) if isinstance(of, list) else of]
        for name, of in given.items()
    ]
    text = f"\n## Training\n\nThese are the weights of step {checkpoint.step:,}"
    if merged := checkpoint.state.get("merged"):
        shares = ", ".join(f"{part['share']:.3g}" for part in merged)
        text = f"\n## Training\n\nThis is a mean of {len(merged)} models' weights, with the shares {shares}"
    if size := checkpoint.metadata.get("epoch_size"):
        text += f". The run had {size:,} samples, and these settings.\n\n{_table(['setting', 'value'], rows)}"
    else:
        text += ".\n"
    if checkpoint.metadata.get("has_titles"):
        share = USUAL_TITLE_WEIGHT if (weight := checkpoint.settings["title_weight"]) is None else weight
        text += (
            f"\nA document is {1 - share:g} x its image's plus {share:g} x its title's unit vector, at unit length.\n"
        )
    if scores := _scores(checkpoint):
        text += f"\n## Validation\n\n{_table(['set', 'score', 'before training', 'this model'], scores)}"
    return text


def write_model_card(
    folder: Path, format: str, spec: ModelSpec, checkpoint: Checkpoint | None, repository: str | None
) -> None:
    base, is_transformers = published_base(spec), format == "transformers"
    about: dict[str, Any] = {
        "library_name": "sentence-transformers" if is_transformers else "open_clip",
        "pipeline_tag": f"zero-shot-{spec.modality}-classification",
        "tags": ["daliclip", "clip", *["transformers", "sentence-transformers"] * is_transformers],
    }
    about |= {"base_model": base} if base else {}
    text = f"---\n{yaml.safe_dump(about)}---\n\n# {repository or f'A model of {spec.modality} and text'}\n\n"
    text += f"It embeds {spec.modality.replace('image', 'images')} and texts in one space"
    text += f", and began from `{base}`, whose licence applies.\n\n" if base else ".\n\n"
    text += _USAGE[format].format(name=repository or "OWNER/NAME")
    if most := spec.preprocess.get("max_patches"):
        text += _NATIVE_SHAPES[format].format(most=most, patch=spec.preprocess["patch_size"])
    text += _training(checkpoint) if checkpoint else ""
    (folder / "README.md").write_text(text, "utf-8")
