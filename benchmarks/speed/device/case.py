"""What is counted or timed."""

from typing import NamedTuple


class Case(NamedTuple):
    model: str
    batch: int
    side: str = "bf16"  # or float8, or open_clip
    recomputes: bool = False  # whether the batch is too large for the card otherwise
    through_transformers: bool = False

    @property
    def peer(self) -> "Case":
        return self._replace(side="open_clip", through_transformers=False)
