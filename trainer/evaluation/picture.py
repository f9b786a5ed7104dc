"""A picture of the captions that found their image most and least easily."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from dali_pipe.tools.sheet import Tile, draw_sheet
from dali_pipe.tools.verify import picture_of
from trainer.data.opening import image_transform
from trainer.evaluation.ranking import Items
from trainer.evaluation.report import Evaluation

_QUERIES, _MATCHES = 4, 5
_RIGHT, _WRONG = "#1a9641", "#bbbbbb"


def matches_picture(
    evaluation: Evaluation,
    texts: Items,
    queries: list[tuple[int, int]],
    images: Items,
    numbers: list[int],
    groups: Sequence[frozenset[int]],
    places: np.ndarray,
) -> Image.Image:
    """A row for each query: its caption, its own image, and its top matches. `queries` are (sample, caption)."""

    def load(number: int) -> tuple[Image.Image | None, list[str]]:
        image, texts = picture_of(evaluation.dataset, number, image_transform(evaluation.spec, evaluation.settings))
        return image, texts.captions

    # One caption per image, and ties spread over the set, or the best rows would all show the same thing.
    by_place = sorted(range(len(places)), key=lambda query: (places[query], query * 2654435761 % 2**32))
    varied = list({queries[query][0]: query for query in by_place}.values())
    best = list({queries[query][0]: query for query in reversed(by_place[: 10 * _QUERIES])}.values())[::-1][:_QUERIES]
    worst = [query for query in sorted(varied, key=places.__getitem__)[-_QUERIES:] if query not in best]
    tiles = []
    for query in best + worst:
        own, captions = load(queries[query][0])
        tiles += [Tile(None, captions[queries[query][1]]), Tile(own, f"its image: place {places[query] + 1}")]
        scores = (images.vectors @ texts.vectors[texts.rows[query]])[images.rows]
        for place, match in enumerate(scores.topk(min(_MATCHES, len(scores))).indices.tolist(), 1):
            right = int(texts.pair_ids[query]) in groups[match]
            tiles.append(
                Tile(load(numbers[match])[0], f"match {place}" + ", right" * right, _RIGHT if right else _WRONG)
            )
    return draw_sheet(
        tiles, 2 + min(_MATCHES, len(numbers)), "Text to image: the best queries, then the worst", text_lines=1
    )
