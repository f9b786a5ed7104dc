"""Opening a teacher, checking that it suits the run, and storing its embeddings."""

import dataclasses
import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dali_pipe.base.errors import InputError
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.media.image_transform import ImageTransform
from trainer.data.opening import plain_transform
from trainer.data.training import TrainData
from trainer.features.cache import FeatureCache, weights_digest
from trainer.jobs.planning import Job
from trainer.jobs.resume import allowed_changes, refuse_changes
from trainer.models.encoder import Encoder
from trainer.models.registry import Blueprint, absolute_model_name, resolve_model
from trainer.models.trial_input import feature_width
from trainer.runtime.precision import Precision
from trainer.settings.config import ModelSettings
from trainer.store.checkpoint import Checkpoint
from trainer.store.dependencies import kept_copy

log = logging.getLogger("daliclip")

Keep = Callable[[str, str | Checkpoint | None], None]  # hears the name and the weights of what the run depends on
_PAIRS_TRIED, _LEAST_PAIRS = 256, 32


def open_teacher(job: Job, keep: Keep) -> tuple[Encoder, dict[str, Any]]:
    """The model, on the CPU, and what checkpoints keep of it."""
    config, student = job.plan.config, job.data.spec
    assert config.teacher and job.data.dataset
    name, pretrained = config.teacher, config.teacher_pretrained
    known_as = absolute_model_name(pretrained) if pretrained and os.sep in pretrained else name
    # A run that is given as the teacher may have trained on since.
    if job.checkpoint and "teacher" not in allowed_changes(config) and (copy := kept_copy(student.run, known_as)):
        name, pretrained = (copy, None) if known_as == name else (name, f"{copy}/{os.path.basename(known_as)}")
    settings = ModelSettings(model=name, pretrained=pretrained, trust_code=config.trust_code)
    blueprints: list[Blueprint] = []

    def build(_: None) -> Encoder:
        torch.manual_seed(0)
        try:
            blueprint = resolve_model(settings)
        except InputError as error:
            raise InputError(
                str(error).replace("--model", "--teacher").replace("--pretrained", "--teacher-pretrained")
            ) from error
        spec = blueprint.spec
        if not spec.own and (blueprint.weights is None or spec.new):
            advice = "Train its projections first, and give that run." if spec.new else "Give --teacher-pretrained."
            raise InputError(f"--teacher {config.teacher}: has random weights, and so nothing to teach. {advice}")
        if spec.modality != student.modality:
            raise InputError(
                f"--teacher {config.teacher}: is a model of {spec.modality}, and the data is {student.modality}"
            )
        blueprints.append(blueprint)
        return blueprint.build().eval()

    teacher = job.data.ranks.first_then_all(build)
    if (
        any(part.summary.pixel_shape for part in job.data.dataset.parts)
        and teacher.spec.preprocess != student.preprocess
    ):
        raise InputError(
            f"--teacher {config.teacher}: needs other preprocessing than the data's ready-made pixels have"
        )
    scale, checksum = teacher.logit_terms()[0].item(), weights_digest(teacher.weights())
    described = job.data.ranks.broadcast({"width": feature_width(teacher), "scale": scale, "checksum": checksum}, 0)
    if job.checkpoint and "teacher" not in allowed_changes(config):
        is_same = job.checkpoint.metadata["teacher"]["checksum"] == described["checksum"]
        refuse_changes(job.checkpoint, {} if is_same else {"teacher": f"{config.teacher} has other weights now"})
    keep(known_as, blueprints[0].weights)
    return teacher, described


def store_teacher(teacher: Encoder, data: TrainData, precision: Precision) -> dict[str, SideArray]:
    config, dataset = data.plan.config, data.dataset
    assert dataset
    outputs = FeatureCache(
        teacher.to(data.ranks.device), data.ranks, precision, True, "the teacher", config.decode_threads
    )
    transform = plain_transform(teacher.spec, config, config if config.teacher_views else None)
    if isinstance(transform, ImageTransform):
        transform = dataclasses.replace(transform, pixel_range=data.spec.preprocess.get("pixel_range", ()))
    media, text = outputs.of_media(dataset, transform, config.teacher_views), outputs.of_captions(dataset)
    if (share := _share_outranked(media, text)) < 0.6:
        log.warning(
            f"--teacher {config.teacher} does not seem to fit this data: a sample's own caption scores above "
            f"{share:.0%} of the others, and guessing gives 50%"
        )
    return {"teacher_media": media, "teacher_text": text}


def _share_outranked(media: SideArray, text: SideArray) -> float:
    samples = sorted({media.samples * at // _PAIRS_TRIED for at in range(_PAIRS_TRIED)})
    pairs: list[Any] = list(zip(media.read(samples), text.read(samples), strict=True))
    pairs = [pair for pair in pairs if not any(isinstance(rows, str) for rows in pair)]
    if len(pairs) < _LEAST_PAIRS:
        return 1.0
    rows, columns = (
        array.stack(contents).astype(np.float32)
        for array, contents in zip((media, text), zip(*pairs, strict=True), strict=True)
    )
    scores = rows @ columns.T
    return float((1 + np.sign(scores.diagonal()[:, None] - scores).mean()) / 2)
