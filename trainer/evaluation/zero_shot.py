"""Classifying by the nearest class prompt."""

import logging
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.index.dataset import Dataset
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import encode_known
from dali_pipe.sources.class_folders import AUDIO_CLASS_TEMPLATE, CLASS_TEMPLATE
from dali_pipe.sources.classes import Classes, ask_for_names
from trainer.evaluation.classification import accuracies, ranking_metrics
from trainer.evaluation.embedded import Embedded
from trainer.evaluation.embedding import embed_shared_texts
from trainer.evaluation.ranking import Items, Links, rank_of_first_match
from trainer.evaluation.report import Evaluation, Report
from trainer.models.encoder import Encoder

_USUAL_TEMPLATES = {"image": CLASS_TEMPLATE, "audio": AUDIO_CLASS_TEMPLATE}
# ImageNet's 80,000 prompts take seconds to tokenize, and a run scores them again and again.
_TOKENS: weakref.WeakKeyDictionary[Dataset, tuple[list[str], list[list[int]]]] = weakref.WeakKeyDictionary()


def class_prompts(words: Sequence[str], templates: Sequence[str], modality: str) -> list[str]:
    """Class by class."""
    return [template.replace("{}", word) for word in words for template in templates or [_USUAL_TEMPLATES[modality]]]


def class_vectors(encoder: Encoder, evaluation: Evaluation) -> Tensor:
    classes, dataset = evaluation.classes, evaluation.dataset
    if classes.are_unnamed:
        raise ask_for_names(dataset.sources[0], classes)
    prompts = class_prompts(classes.words, classes.templates, encoder.spec.modality)
    if dataset not in _TOKENS or _TOKENS[dataset][0] != prompts:
        _TOKENS[dataset] = prompts, encode_known(prompts, TokenCodec(evaluation.tokenizer), classes.words)
    tokens = _TOKENS[dataset][1]
    # A tower that does no work on padding takes as many tokens at once as a batch of full captions has.
    is_packed = encoder.text.row_packer(evaluation.ranks.device)
    size = evaluation.batch_size * (dataset.context_length // max(map(len, tokens)) if is_packed else 1)
    vectors = embed_shared_texts(encoder, tokens, evaluation, size).unflatten(0, (len(classes.words), -1))
    return F.normalize(vectors.mean(1), dim=-1)


def namesakes(classes: Classes, device: torch.device) -> Tensor:
    """For each class, the first with its words. Equal vectors alone would not tie: a product rounds by the column."""
    first = {word: at for at, word in reversed(list(enumerate(classes.words)))}
    return torch.tensor([first[word] for word in classes.words], device=device)


def remark_on_classes(classes: Classes, evaluation: Evaluation) -> None:
    if unknown := sorted({*evaluation.dataset.labels()} - {*classes.column_of}):
        evaluation.remark(
            f"{len(unknown):,} label(s) are not among the classes and are not scored, such as {unknown[0]!r}"
        )
    if len(classes.names) == 1:
        evaluation.remark(f"has only one class, {classes.names[0]!r}, so top1 is 1 for any model")
    elif len(classes.names) <= 5:
        evaluation.remark(f"has {len(classes.names)} classes, so top5 is 1 for any model", logging.INFO)


def mean_precision(
    scores_for: Callable[[int], np.ndarray], truths: Sequence[set[int]], classes: Classes
) -> dict[str, float]:
    """`scores_for` takes a class. Only a set with several labels for a sample has this score."""
    if not (classes.is_multilabel or any(len(truth) > 1 for truth in truths)):
        return {}
    positives: list[list[int]] = [[] for _ in classes.names]
    for sample, truth in enumerate(truths):
        for column in truth:
            positives[column].append(sample)
    columns = ((scores_for(at), np.bincount(rows, minlength=len(truths)) > 0) for at, rows in enumerate(positives))
    return {name: value for name, value in ranking_metrics(columns, len(truths)).items() if name.startswith("map")}


def zero_shot(embedded: Embedded) -> Report | None:
    """The evaluator for labels."""
    encoder, media, evaluation, first_rows = embedded.encoder, embedded.media, embedded.evaluation, embedded.first_rows
    classes = evaluation.classes
    truths: dict[int, set[int]] = {row: set() for row in sorted(first_rows.values())}
    for sample in embedded.samples:
        truths[first_rows[sample.media_id]] |= {
            classes.column_of[of] for of in sample.labels if of in classes.column_of
        }
    if not (labelled := {row: truth for row, truth in truths.items() if truth}):
        return None
    if classes.are_unnamed and any(sample.captions for sample in embedded.samples):
        evaluation.remark("gets no zero-shot scores, since its classes have no names. See --classes.", logging.INFO)
        return None
    if (unlabelled := len(truths) - len(labelled)) and not classes.is_multilabel:
        evaluation.remark(f"zero-shot scores leave out {unlabelled:,} of {len(truths):,} samples, which have no label")
    remark_on_classes(classes, evaluation)
    pairs = [(query, column) for query, truth in enumerate(labelled.values()) for column in truth]
    vectors = class_vectors(encoder, evaluation)
    rows, numbers = torch.tensor(list(labelled), device=media.device), torch.arange(len(vectors), device=media.device)
    links = Links(range(len(labelled)), range(len(vectors)), pairs)
    places = rank_of_first_match(
        Items(media, rows, rows),
        Items(vectors, namesakes(classes, media.device), numbers),
        evaluation.ranks,
        evaluation.beat,
        links,
    )
    judged = truths if classes.is_multilabel else labelled
    chosen = list(judged)
    precision = mean_precision(lambda at: (media @ vectors[at])[chosen].cpu().numpy(), [*judged.values()], classes)
    possible = {sample.templates for sample in embedded.samples if sample.captions}
    templates = frozenset.intersection(*possible) if possible else frozenset()
    if templates and not classes.templates and _USUAL_TEMPLATES[encoder.spec.modality] not in templates:
        evaluation.remark(
            f"its captions are its labels in {min(templates)!r}, but zero-shot scores use the default prompts. "
            "Give --template to choose."
        )
    # Captions made from labels tell a class's samples no further apart, so retrieval and the loss say little.
    lead = "map" if classes.is_multilabel else "top1" if templates and len(vectors) > 1 else None
    return Report(accuracies(places, pairs) | precision, lead=lead)
