"""Running a frozen tower once over the data, and never in the loop."""

import logging
from collections.abc import Callable

from dali_pipe.base.errors import NoRoom
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.selection.corpus import scored_media
from trainer.data.opening import plain_transform
from trainer.data.training import TrainData
from trainer.data.validation import ValidationSet
from trainer.features.cache import FeatureCache
from trainer.models.use_order import order_of_use
from trainer.runtime.precision import Precision
from trainer.tasks.task import Task

log = logging.getLogger("daliclip")

_ALWAYS_STORED = 100_000  # samples


def _is_constant(task: Task, tower: str) -> bool:
    """A user's towers may share weights, so it is not enough to ask --freeze."""
    if tower not in task.config.freeze or task.is_own or (tower == "text" and not task.needs_captions):
        return False
    weights, used = task.encoder.weights(), set(order_of_use(task.encoder, tower)) - task.encoder.projections
    return not any(weights[name].requires_grad for name in used)


def _if_room(store: Callable[..., SideArray], *arguments: object) -> SideArray | None:
    try:
        return store(*arguments)
    except NoRoom as reason:
        log.warning(f"{reason} Until then the frozen tower runs in every step.")
        return None


def store_frozen_towers(
    task: Task, data: TrainData, sets: list[ValidationSet], precision: Precision
) -> list[ValidationSet]:
    """Fills `task.arrays`, and returns the validation sets with theirs."""
    config, plan, cached = task.config, data.plan, {}
    media, text = (_is_constant(task, tower) for tower in ("media", "text"))
    if not (media or text) or config.caption_loss:  # a decoder reads all their tokens
        return sets
    outputs = FeatureCache(task.eval().encoder, data.ranks, precision, False, "the frozen tower", config.decode_threads)
    if (len(data.relations.images) if data.relations else data.size) > max(
        _ALWAYS_STORED, plan.steps * plan.global_batch
    ):
        log.info("frozen towers' outputs are not stored, since this run ends before it has seen every sample")
    elif data.dataset:
        if media and not (config.augment or config.mixup or config.patch_dropout or config.early_image_size):
            cached["media"] = _if_room(
                outputs.of_media, data.relations.images if data.relations else data.dataset, data.transform()
            )
        if text and data.relations:
            cached["text"] = _if_room(outputs.of_texts, data.relations)
        elif text:
            cached["text"] = _if_room(outputs.of_captions, data.dataset)
    task.arrays |= {tower: array for tower, array in cached.items() if array}
    if media:
        transform = plain_transform(data.spec, config)
        stored = (_if_room(outputs.of_media, scored_media(of.dataset, data.ranks), transform) for of in sets)
        sets = [held_out._replace(stored_media=array) for held_out, array in zip(sets, stored, strict=True)]
    task.train()
    return sets
