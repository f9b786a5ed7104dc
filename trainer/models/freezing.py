"""Which parameters the --freeze flags mean."""

import re

from dali_pipe.errors import InputError
from trainer.config import TuningSettings
from trainer.models.encoder import Encoder

_INPUT = re.compile(r"embed|\bemb\b|conv\d|bn\d|ln_pre|norm_pre|pre_layrnorm|stem|cls_token|cls_emb")


def frozen_names(encoder: Encoder, settings: TuningSettings) -> list[str]:
    weights = encoder.weights()
    frozen = []
    for tower, depth in (("media", settings.freeze_media_blocks), ("text", settings.freeze_text_blocks)):
        names = [name for name in weights if encoder.tower_of(name) == tower]
        if tower in settings.freeze:
            frozen += names
        elif depth:
            blocks = [f"{name}." for name in encoder.named_blocks(tower)]
            if depth > len(blocks):
                raise InputError(f"--freeze-{tower}-blocks {depth}: that tower has {len(blocks)} blocks")
            # From the first block to the last frozen one, so that what sits between stages is included.
            inside = [at for at, name in enumerate(names) if name.startswith(tuple(blocks[:depth]))]
            frozen += names[inside[0] : inside[-1] + 1]
            outside = [name for name in names if not name.startswith(tuple(blocks))]
            frozen += [name for name in outside if _INPUT.search(name) and "pool" not in name]
    return frozen
