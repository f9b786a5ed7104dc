"""A picture of `curate`'s closest calls."""

import numpy as np
from PIL import Image

from dali_pipe.index.dataset import Dataset
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.tools.sheet import Tile, draw_sheet, picture_of_figure
from dali_pipe.tools.verdicts import KEPT, LOW_SCORE, TOO_SMALL, Verdicts
from dali_pipe.tools.verify import picture_of

_COLUMNS, _BARS = 8, 60
_GREEN, _RED = "#1a9641", "#d7191c"


def _first_of(verdicts: Verdicts, kind: int, sign: int) -> list[int]:
    """By their scores times the sign."""
    samples, values = np.zeros(0, np.int64), np.zeros(0, np.float32)
    for start, kinds, scores in verdicts.stretches():
        places = np.flatnonzero(kinds == kind)
        if len(samples) == _COLUMNS:
            places = places[sign * scores[places] < values[-1]]
        samples, values = np.append(samples, start + places), np.append(values, sign * scores[places])
        order = np.argsort(values, kind="stable")[:_COLUMNS]
        samples, values = samples[order], values[order]
    return samples.tolist()


def curation_sheet(dataset: Dataset, verdicts: Verdicts, transform: ImageTransform) -> Image.Image:
    def tile(sample: int) -> Tile:
        (image, texts), (score,) = picture_of(dataset, sample, transform), verdicts.scores(sample, sample + 1)
        text = f"{score:.3f} " * bool(np.isfinite(score)) + (texts.captions or [texts.key])[0]
        return Tile(image, text, _GREEN if verdicts.kinds[sample] == KEPT else _RED)

    some_copies = f"SELECT original, sample FROM copies ORDER BY hash(sample) LIMIT {_COLUMNS // 2}"
    rows = {
        "The worst that were kept": _first_of(verdicts, KEPT, 1),
        "The best that were dropped for their score": _first_of(verdicts, LOW_SCORE, -1),
        "Duplicates, each after its original": [sample for pair in verdicts.tables.run(some_copies) for sample in pair],
        "Too small": _first_of(verdicts, TOO_SMALL, 0),
    }
    strips = [draw_sheet(list(map(tile, samples)), _COLUMNS, title) for title, samples in rows.items() if samples]
    strips = strips or [draw_sheet([], _COLUMNS, "No sample is usable")]
    scored = (scores[np.isfinite(scores)] for _, _, scores in verdicts.stretches())
    if ends := [float(end) for scores in scored if len(scores) for end in (scores.min(), scores.max())]:
        strips.append(_histogram(verdicts, np.histogram_bin_edges(ends, _BARS), strips[0].width))
    return Image.fromarray(np.concatenate(list(map(np.asarray, strips))))


def _histogram(verdicts: Verdicts, edges: np.ndarray, width: int) -> Image.Image:
    from matplotlib.figure import Figure

    counts = np.zeros((_BARS, 2))
    for _, kinds, scores in verdicts.stretches():
        for side, is_on_it in enumerate((kinds == KEPT, kinds != KEPT)):
            counts[:, side] += np.histogram(scores[is_on_it & np.isfinite(scores)], edges)[0]
    axes = (figure := Figure((width / 100, 2.2), layout="constrained")).subplots()
    bars = {"weights": list(counts.T), "color": [_GREEN, _RED], "label": ["kept", "dropped"]}
    axes.hist([edges[:-1]] * 2, edges.tolist(), stacked=True, **bars)
    axes.legend(title="scores")
    return picture_of_figure(figure).resize((width, 220))
