"""Which parameters the --freeze flags mean."""

from dali_pipe.base.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.tower import lineage
from trainer.models.use_order import order_of_use
from trainer.settings.config import TuningSettings


def frozen_names(encoder: Encoder, settings: TuningSettings) -> list[str]:
    weights = encoder.weights()
    frozen = []
    for tower, depth in (("media", settings.freeze_media_blocks), ("text", settings.freeze_text_blocks)):
        names = [name for name in weights if encoder.tower_of(name) == tower and name not in encoder.projections]
        if tower in settings.freeze:
            frozen += names
        elif (left := getattr(settings, f"unfreeze_{tower}_blocks")) is not None or depth:
            blocks = tuple(f"{name}." for name in encoder.layers(tower))
            if (count := depth or left) > len(blocks):
                raise InputError(
                    f"--{'un' * (not depth)}freeze-{tower}-blocks {count}: that tower has {len(blocks)} blocks"
                )
            frozen += _up_to(blocks, depth or len(blocks) - left, names, order_of_use(encoder, tower))
    return frozen


def _up_to(every_block: tuple[str, ...], depth: int, names: list[str], used: list[str]) -> list[str]:
    """The first blocks, and all that the input meets before it leaves them: a stem, and what sits between stages."""
    blocks, stem = every_block[:depth], next((at for at, name in enumerate(used) if name.startswith(every_block)), 0)
    last = max((at for at, name in enumerate(used) if name.startswith(blocks)), default=stem - 1)
    early, late = ({part for name in side for part in lineage(name)} for side in (used[: last + 1], used[last + 1 :]))

    def is_early(name: str) -> bool:
        # What the trial did not use, such as the branch for long clips, goes with the nearest module that it did.
        nearest = next((part for part in lineage(name) if part in early or part in late), None)
        return nearest in early and nearest not in late

    return [name for name in names if name.startswith(blocks) or is_early(name)]
