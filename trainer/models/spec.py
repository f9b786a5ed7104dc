"""Everything about a model except its weights. It travels with them through checkpoints and exports."""

import contextlib
import copy
import importlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from trainer.models.own.code import OwnModel
from trainer.settings.own_code import OwnCode
from trainer.store.checkpoint import Checkpoint, StoredModel

HEADER_KEY = "daliclip"


def family_of(name: str) -> Any:
    """A module with `resolve`, `resize`, `patch_size`, `has_logit_bias`, `add_logit_bias`, `tokenizer` and `build`.

    `read_file`, `owner_of` and `full_config` serve files of weights. The first of `FORMATS` holds any of its models.
    """
    return importlib.import_module(f"trainer.models.{name}.family")


@dataclass
class ModelSpec:
    family: str  # see `family_of`
    config: dict[str, Any]  # in the family's own terms
    preprocess: dict[str, Any]  # fields of the modality's transform
    modality: str = "image"
    base: dict[str, Any] | None = None  # the pretrained weights that it started from
    lora: dict[str, Any] | None = None
    new: list[str] = field(default_factory=list)  # parameters that the base lacks
    # The rest is not part of a checkpoint's description.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # the tokenizer's
    # The size and checksum of each position table as it was loaded, before any resizing.
    stored_positions: list[tuple[int, int]] = field(default_factory=list, repr=False, compare=False)
    own: OwnModel | None = field(default=None, repr=False, compare=False)  # None until the user trusts its code
    run: str | None = field(default=None, repr=False, compare=False)  # which may keep a copy of a LoRA model's base

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "ModelSpec":
        spec = cls(**copy.deepcopy(checkpoint.state["model"]), files=checkpoint.tokenizer_files())
        spec.run = checkpoint.place.rsplit("/", 2)[0]
        if spec.family == "own" and checkpoint.is_trusted:
            spec.own = OwnModel(OwnCode(spec.config["code"]))
        return spec

    @property
    def library(self) -> Any:
        return family_of(self.family)

    @property
    def usual_loss(self) -> str:
        return "siglip" if self.library.has_logit_bias(self) else "clip"

    @property
    def has_decoder(self) -> bool:
        return self.family == "open_clip" and "multimodal_cfg" in self.config

    @property
    def has_random_projections(self) -> bool:
        return any(not name.startswith("logit_") for name in self.new)

    def stored(self) -> StoredModel:
        description = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return StoredModel(description, self.header(), self.files)

    def header(self) -> dict[str, str]:
        """Metadata for a safetensors file, so that it still describes its model when it is copied alone."""
        kept = ("family", "config", "preprocess", "modality", "lora")
        return {HEADER_KEY: json.dumps({name: getattr(self, name) for name in kept})}

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    @contextlib.contextmanager
    def as_folder(self) -> Iterator[Path]:
        """The files on disk, for libraries that load only from there."""
        with tempfile.TemporaryDirectory() as folder:
            self.write_files(Path(folder))
            yield Path(folder)


def saved_files(*owners: Any) -> dict[str, bytes]:
    """What the objects' `save_pretrained` methods write."""
    with tempfile.TemporaryDirectory() as folder:
        for owner in owners:
            owner.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def flattened(config: dict[str, Any], above: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """A nested configuration's values, as JSON would give them back, by the keys that lead to each."""
    flat: dict[tuple[str, ...], Any] = {}
    for key, value in json.loads(json.dumps(config)).items():
        flat |= flattened(value, (*above, key)) if isinstance(value, dict) else {(*above, key): value}
    return flat
