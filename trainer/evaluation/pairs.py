"""Scoring a two-tower model on a set: retrieval and loss where it has captions, zero-shot where it has labels."""

import functools
import logging
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.loading.batch import Batch
from trainer.evaluation.embedding import embed_shared_texts, gather_rows
from trainer.evaluation.label_captions import possible_templates
from trainer.evaluation.picture import matches_picture
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.retrieval import RECALL_DEPTHS, Items, Links, rank_of_first_match, recalls
from trainer.evaluation.zero_shot import compare_prompts, zero_shot
from trainer.losses.loss import SetLoss
from trainer.models.encoder import Encoder


class Scored(NamedTuple):
    """What scoring needs of a sample. Token ids are kept as bytes, a tenth of their size as lists."""

    number: int
    captions: list[bytes]
    labels: list[str]
    templates: frozenset[str]  # those that would make its captions from its labels
    media_id: int
    pair_id: int


def scored_samples(batch: Batch) -> list[Scored]:
    return [
        Scored(
            info.number,
            [array("i", ids).tobytes() for ids in info.tokens],
            info.labels,
            possible_templates(info.captions, info.labels),
            info.media_id,
            info.pair_id,
        )
        for info in batch.info
    ]


@torch.no_grad()
def evaluate_pairs(encoder: Encoder, evaluation: Evaluation, loss: SetLoss) -> Report:
    parts, own = [], []
    for batch in evaluation.batches():
        with evaluation.precision.autocast():
            parts.append(F.normalize(encoder.media.of_batch(batch).float(), dim=-1))
        own += scored_samples(batch)
    samples = [sample for part in evaluation.ranks.gather(own) for sample in part]
    report = score_embeddings(encoder, gather_rows(parts, evaluation), samples, evaluation, loss)
    if not report.metrics:
        raise InputError(f"{evaluation.dataset.sources[0]}: has neither captions nor labels to score against")
    report.metrics |= evaluation.counts(len(samples), sum(not (own.captions or any(own.labels)) for own in samples))
    return report


@torch.no_grad()
def score_embeddings(
    encoder: Encoder, media: Tensor, samples: Sequence[Scored], evaluation: Evaluation, loss: SetLoss
) -> Report:
    # Rows that show the same image are one image.
    first_rows: dict[int, int] = {}
    for row, sample in enumerate(samples):
        first_rows.setdefault(sample.media_id, row)
    report = Report({})
    if any(sample.captions for sample in samples):
        report = _retrieval(encoder, media, samples, first_rows, evaluation, loss)
    labels: dict[int, set[str]] = {}
    for sample in samples:
        for label in filter(None, sample.labels):
            labels.setdefault(first_rows[sample.media_id], set()).add(label)
    if not labels:
        return report
    if unlabelled := len(first_rows) - len(labels):
        evaluation.remark(
            f"zero-shot scores leave out {unlabelled:,} of {len(first_rows):,} samples, which have no label"
        )
    classes = sorted(set().union(*labels.values()))
    scores = zero_shot(encoder, media, labels, classes, evaluation)
    possible = {sample.templates for sample in samples if sample.captions}
    if not possible or not (templates := frozenset.intersection(*possible)):
        return Report(report.metrics | scores, report.picture)
    # Such captions tell a class's samples no further apart, so retrieval and the loss say little.
    compare_prompts(templates, evaluation, encoder.spec.modality)
    return Report(scores | report.metrics, report.picture, "top1" if len(classes) > 1 else None)


def _recalls(
    images: Items, texts: Items, groups: list[frozenset[int]], kind: str, evaluation: Evaluation
) -> tuple[dict[str, float], np.ndarray]:
    """Strict and lenient recall, and each caption's strict place. To the lenient, an identical caption is a hit too.

    `groups` are those of each image. Images that have the same ones share a number.
    """
    numbers = {own: number for number, own in enumerate(dict.fromkeys(groups))}
    owners, text_groups, captions = [numbers[own] for own in groups], texts.pair_ids.tolist(), texts.rows.tolist()
    captions_of = defaultdict(set)
    for group, caption in zip(text_groups, captions, strict=True):
        captions_of[group].add(caption)
    by_group = {(number, group) for own, number in numbers.items() for group in own}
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
        strict |= recalls(name, places)
        lenient |= recalls(
            name, rank(links(captions, by_caption, queries is images)) if is_shared else places, "_lenient"
        )
    return strict | lenient, places


def _retrieval(
    encoder: Encoder,
    media: Tensor,
    samples: Sequence[Scored],
    first_rows: dict[int, int],
    evaluation: Evaluation,
    loss: SetLoss,
) -> Report:
    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, device=media.device)

    ranks, kind = evaluation.ranks, encoder.spec.modality
    captioned = [sample for sample in samples if sample.captions]
    owners = [(sample, number) for sample in captioned for number in range(len(sample.captions))]
    distinct: dict[bytes, int] = {}
    text_rows = [distinct.setdefault(sample.captions[number], len(distinct)) for sample, number in owners]
    vectors = embed_shared_texts(encoder, [array("i", ids) for ids in distinct], evaluation)
    texts = Items(vectors, tensor(text_rows), tensor([sample.pair_id for sample, _ in owners]))
    shown: dict[int, list[Scored]] = defaultdict(list)
    for sample in captioned:
        shown[sample.media_id].append(sample)
    images = Items(
        media, tensor([first_rows[own] for own in shown]), tensor([own[0].pair_id for own in shown.values()])
    )
    groups = [frozenset(sample.pair_id for sample in own) for own in shown.values()]
    metrics, to_media = _recalls(images, texts, groups, kind, evaluation)

    first_captions = tensor([distinct[own[0].captions[0]] for own in shown.values()])
    scale, bias = encoder.logit_terms()
    outputs = {"media": media[images.rows], "text": vectors[first_captions], "logit_scale": scale, "logit_bias": bias}
    outputs |= {"media_ids": tensor(list(shown)), "pair_ids": images.pair_ids, "caption_ids": first_captions}
    outputs["links"] = torch.stack([tensor([sample.media_id for sample, _ in owners]), texts.pair_ids, texts.rows])
    metrics["loss"] = loss.of_set(outputs, ranks)

    picture = None
    if ranks.is_first and kind == "image":
        queries = [(sample.number, number) for sample, number in owners]
        numbers = [samples[row].number for row in images.rows.tolist()]
        picture = matches_picture(evaluation, texts, queries, images, numbers, groups, to_media)
    return Report(metrics, picture)
