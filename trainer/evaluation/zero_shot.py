"""Classifying by the nearest class prompt."""

import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.errors import InputError
from dali_pipe.sources.folder import caption_from_label
from dali_pipe.tokens import TokenCodec
from trainer.evaluation.embedding import embed_shared_texts
from trainer.evaluation.report import Evaluation
from trainer.evaluation.retrieval import Items, rank_of_first_match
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


def class_vectors(encoder: Encoder, classes: Sequence[str], evaluation: Evaluation) -> Tensor:
    prompts = class_prompts(classes, evaluation.templates, encoder.spec.modality)
    tokens = TokenCodec(evaluation.tokenizer).encode([prompt for ensemble in prompts for prompt in ensemble])
    return F.normalize(embed_shared_texts(encoder, tokens, evaluation).unflatten(0, (len(classes), -1)).mean(1), dim=-1)


def zero_shot(
    encoder: Encoder, media: Tensor, rows: list[int], labels: list[str], evaluation: Evaluation
) -> dict[str, float]:
    """`labels[i]` is the class of `media[rows[i]]`."""
    classes, truth = np.unique(labels, return_inverse=True)
    numbers = torch.arange(len(classes), device=media.device)
    queries = Items(media, torch.tensor(rows, device=media.device), torch.from_numpy(truth).to(media.device))
    candidates = Items(class_vectors(encoder, classes.tolist(), evaluation), numbers, numbers)
    places = rank_of_first_match(queries, candidates, evaluation.ranks, evaluation.beat)
    per_class = np.bincount(truth, places == 0) / np.bincount(truth)
    return {
        "top1": float((places < 1).mean()),
        "top5": float((places < 5).mean()),
        "mean_per_class": float(per_class.mean()),
    }
