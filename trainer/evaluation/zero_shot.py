"""Classifying by the nearest class prompt."""

import logging
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import encode_known
from dali_pipe.sources.class_folders import caption_from_label
from trainer.evaluation.classification import accuracies
from trainer.evaluation.embedded import Embedded
from trainer.evaluation.embedding import embed_shared_texts
from trainer.evaluation.ranking import Items, Links, rank_of_first_match
from trainer.evaluation.report import Evaluation, Report
from trainer.models.encoder import Encoder

_DEFAULT_TEMPLATES = {"image": "a photo of a {}.", "audio": "This is a sound of {}."}


def class_prompts(labels: Sequence[str], templates: Sequence[str], modality: str) -> list[list[str]]:
    if lacking := [template for template in templates if "{}" not in template]:
        raise InputError(f"--template {lacking[0]!r} has no {{}} for the class name")
    if all(re.fullmatch(r"n\d{8}", label) for label in labels):
        import open_clip
        from timm.data import ImageNetInfo

        names = dict(zip(ImageNetInfo().label_names(), open_clip.IMAGENET_CLASSNAMES, strict=True))
        if set(labels) <= set(names):
            labels = [names[label] for label in labels]
            templates = templates or [template("{}") for template in open_clip.OPENAI_IMAGENET_TEMPLATES]
    return [
        [caption_from_label(template, label) for template in templates or [_DEFAULT_TEMPLATES[modality]]]
        for label in labels
    ]


def compare_prompts(caption_templates: frozenset[str], evaluation: Evaluation, modality: str) -> None:
    """Warn if the default prompt is not the one that the set's captions were made with."""
    if not evaluation.templates and _DEFAULT_TEMPLATES[modality] not in caption_templates:
        evaluation.remark(
            f"its captions are its labels in {min(caption_templates)!r}, but zero-shot scores use the default prompts. "
            "Give --template to choose."
        )


def class_vectors(encoder: Encoder, classes: Sequence[str], evaluation: Evaluation) -> Tensor:
    prompts = class_prompts(classes, evaluation.templates, encoder.spec.modality)
    tokens = encode_known(
        [prompt for ensemble in prompts for prompt in ensemble], TokenCodec(evaluation.tokenizer), classes
    )
    return F.normalize(embed_shared_texts(encoder, tokens, evaluation).unflatten(0, (len(classes), -1)).mean(1), dim=-1)


def zero_shot(embedded: Embedded) -> Report | None:
    """The evaluator for labels."""
    encoder, media, evaluation, first_rows = embedded.encoder, embedded.media, embedded.evaluation, embedded.first_rows
    labels: dict[int, set[str]] = {}
    for sample in embedded.samples:
        for label in filter(None, sample.labels):
            labels.setdefault(first_rows[sample.media_id], set()).add(label)
    if not labels:
        return None
    if unlabelled := len(first_rows) - len(labels):
        evaluation.remark(
            f"zero-shot scores leave out {unlabelled:,} of {len(first_rows):,} samples, which have no label"
        )
    classes = sorted(set().union(*labels.values()))
    if len(classes) == 1:
        evaluation.remark(f"has only one class, {classes[0]!r}, so top1 is 1 for any model")
    elif len(classes) <= 5:
        evaluation.remark(f"has {len(classes)} classes, so top5 is 1 for any model", logging.INFO)
    columns = {name: column for column, name in enumerate(classes)}
    pairs = [(query, columns[name]) for query, names in enumerate(labels.values()) for name in names]
    rows, numbers = torch.tensor(list(labels), device=media.device), torch.arange(len(classes), device=media.device)
    places = rank_of_first_match(
        Items(media, rows, rows),
        Items(class_vectors(encoder, classes, evaluation), numbers, numbers),
        evaluation.ranks,
        evaluation.beat,
        Links(range(len(labels)), range(len(classes)), pairs),
    )
    possible = {sample.templates for sample in embedded.samples if sample.captions}
    if templates := possible and frozenset.intersection(*possible):
        compare_prompts(templates, evaluation, encoder.spec.modality)
    # Captions made from labels tell a class's samples no further apart, so retrieval and the loss say little.
    return Report(accuracies(places, pairs), lead="top1" if templates and len(classes) > 1 else None)
