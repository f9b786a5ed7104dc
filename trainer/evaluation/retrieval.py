"""The evaluator for captions: recall in both directions, and the loss."""

import functools
import logging
from array import array
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from trainer.evaluation.embedded import Embedded, Scored
from trainer.evaluation.embedding import embed_shared_texts
from trainer.evaluation.picture import matches_picture
from trainer.evaluation.ranking import RECALL_DEPTHS, Items, Links, rank_of_first_match, recalls
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.contrastive import CONTRASTIVE_LOSSES


def _recalls(
    images: Items, texts: Items, groups: list[frozenset[int]], kind: str, evaluation: Evaluation
) -> tuple[dict[str, float], np.ndarray]:
    """Strict and lenient recall, and each caption's strict place. To the lenient, an identical caption is a hit too.

    `groups` are those of each image. Images that have the same ones share a number.
    """
    numbers = {of_image: number for number, of_image in enumerate(dict.fromkeys(groups))}
    owners, text_groups, captions = (
        [numbers[of_image] for of_image in groups],
        texts.pair_ids.tolist(),
        texts.rows.tolist(),
    )
    captions_of = defaultdict(set)
    for group, caption in zip(text_groups, captions, strict=True):
        captions_of[group].add(caption)
    by_group = {(number, group) for of_image, number in numbers.items() for group in of_image}
    by_caption = {(number, caption) for number, group in by_group for caption in captions_of[group]}
    has_several, is_shared = len(by_group) > len(numbers), sum(map(len, captions_of.values())) > len(texts.vectors)

    def links(keys: list[int], pairs: set[tuple[int, int]], from_images: bool) -> Links:
        return Links(owners, keys, pairs) if from_images else Links(keys, owners, (pair[::-1] for pair in pairs))

    strict: dict[str, float] = {}
    lenient: dict[str, float] = {}
    for name, queries, candidates in ((f"{kind}_to_text", images, texts), (f"text_to_{kind}", texts, images)):
        if sure := [depth for depth in RECALL_DEPTHS if depth >= len(candidates.rows)]:
            evaluation.remark(
                f"has {len(candidates.rows)} candidate(s), so {name}_r{sure[0]} is 1 for any model",
                logging.WARNING if sure[0] == 1 else logging.INFO,
            )
        rank = functools.partial(rank_of_first_match, queries, candidates, evaluation.ranks, evaluation.beat)
        places = rank(links(text_groups, by_group, queries is images) if has_several else None)
        loose, clusters = (
            rank(links(captions, by_caption, queries is images)) if is_shared else places,
            queries.pair_ids,
        )
        strict |= recalls(name, places, clusters.cpu().numpy())
        lenient |= recalls(name, loose, clusters.cpu().numpy(), "_lenient")
    return strict | lenient, places


def retrieval(embedded: Embedded) -> Report | None:
    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, device=media.device)

    encoder, media, samples, evaluation = embedded.encoder, embedded.media, embedded.samples, embedded.evaluation
    ranks, kind, first_rows = evaluation.ranks, encoder.spec.modality, embedded.first_rows
    if not (captioned := [sample for sample in samples if sample.captions]):
        return None
    owners = [(sample, number) for sample in captioned for number in range(len(sample.captions))]
    distinct: dict[bytes, int] = {}
    text_rows = [distinct.setdefault(sample.captions[number], len(distinct)) for sample, number in owners]
    vectors = embed_shared_texts(encoder, [array("i", ids) for ids in distinct], evaluation)
    texts = Items(vectors, tensor(text_rows), tensor([sample.pair_id for sample, _ in owners]))
    shown: dict[int, list[Scored]] = defaultdict(list)
    for sample in captioned:
        shown[sample.media_id].append(sample)
    images = Items(
        media,
        tensor([first_rows[media_id] for media_id in shown]),
        tensor([rows[0].pair_id for rows in shown.values()]),
    )
    groups = [frozenset(sample.pair_id for sample in rows) for rows in shown.values()]
    metrics, to_media = _recalls(images, texts, groups, kind, evaluation)

    first_captions = tensor([distinct[rows[0].captions[0]] for rows in shown.values()])
    scale, bias = encoder.logit_terms()
    outputs = {"media": media[images.rows], "text": vectors[first_captions], "logit_scale": scale, "logit_bias": bias}
    outputs |= {"media_ids": tensor(list(shown)), "pair_ids": images.pair_ids, "caption_ids": first_captions}
    outputs["links"] = torch.stack([tensor([sample.media_id for sample, _ in owners]), texts.pair_ids, texts.rows])
    if (loss := embedded.loss.of_set(outputs, ranks) if embedded.loss else None) is None:
        loss = CONTRASTIVE_LOSSES[usual := encoder.spec.usual_loss]().of_set(outputs, ranks)
        if embedded.loss:
            evaluation.remark(
                f"is scored with the {usual} loss, since yours has no of_set(outputs, ranks)", logging.INFO
            )
    metrics["loss"] = loss

    picture = None
    if evaluation.draws and ranks.is_first and kind == "image":
        queries = [(sample.number, number) for sample, number in owners]
        numbers = [samples[row].number for row in images.rows.tolist()]
        picture = matches_picture(evaluation, texts, queries, images, numbers, groups, to_media)
    return Report(metrics, picture)
