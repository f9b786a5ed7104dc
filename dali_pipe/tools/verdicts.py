"""What `curate` decided, and a picture of its closest calls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dali_pipe.index.dataset import Dataset
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.tools.sheet import Tile, draw_sheet, picture_of_figure
from dali_pipe.tools.verify import picture_of

_COLUMNS, _BARS = 8, 60
_KEPT, _DROPPED = "#1a9641", "#d7191c"


@dataclass
class Verdicts:
    kept: np.ndarray
    scores: np.ndarray  # NaN where there is none
    reasons: np.ndarray  # None for those that are kept
    originals: np.ndarray  # for a duplicate, the sample that is kept in its place; else -1

    @classmethod
    def keeping_all(cls, count: int) -> "Verdicts":
        return cls(np.ones(count, bool), np.full(count, np.nan, np.float32), np.full(count, None), np.full(count, -1))

    def drop(self, samples: Sequence[int] | np.ndarray, reason: str) -> None:
        self.kept[samples], self.reasons[samples] = False, reason


def curation_sheet(dataset: Dataset, verdicts: Verdicts, transform: ImageTransform) -> Image.Image:
    def tile(sample: int) -> Tile:
        image, texts = picture_of(dataset, sample, transform)
        score = f"{verdicts.scores[sample]:.3f} " if np.isfinite(verdicts.scores[sample]) else ""
        return Tile(image, score + (texts.captions or [texts.key])[0], _KEPT if verdicts.kept[sample] else _DROPPED)

    order, copies = np.argsort(verdicts.scores, kind="stable"), np.flatnonzero(verdicts.originals >= 0)
    copies = copies[:: len(copies) // (_COLUMNS // 2) + 1]
    rows = {
        "The worst that were kept": order[verdicts.kept[order]],
        "The best that were dropped for their score": order[verdicts.reasons[order] == "low score"][::-1],
        "Duplicates, each after its original": np.stack([verdicts.originals[copies], copies], 1).ravel(),
        "Too small": np.flatnonzero(verdicts.reasons == "too small"),
    }
    strips = [
        draw_sheet(list(map(tile, samples[:_COLUMNS].tolist())), _COLUMNS, title)
        for title, samples in rows.items()
        if len(samples)
    ]
    strips = strips or [draw_sheet([], _COLUMNS, "No sample is usable")]
    strips += [_histogram(verdicts, strips[0].width)] if np.isfinite(verdicts.scores).any() else []
    return Image.fromarray(np.concatenate(list(map(np.asarray, strips))))


def _histogram(verdicts: Verdicts, width: int) -> Image.Image:
    from matplotlib.figure import Figure

    axes = (figure := Figure((width / 100, 2.2), layout="constrained")).subplots()
    scored = np.isfinite(verdicts.scores)
    sides = [verdicts.scores[scored & side].astype(float) for side in (verdicts.kept, ~verdicts.kept)]
    axes.hist(sides, _BARS, stacked=True, color=[_KEPT, _DROPPED], label=["kept", "dropped"])
    axes.legend(title="scores")
    return picture_of_figure(figure).resize((width, 220))
