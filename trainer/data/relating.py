"""What training makes of a set's grades, titles and negatives."""

import logging
import math
from collections.abc import Iterator

from dali_pipe.base.errors import InputError
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.layout import Layout
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.relations import Relations
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.setting import flag

log = logging.getLogger("daliclip")

_MOST_BY_DEFAULT = 8
_NEED_OUR_LOSS = ("title_column", "query_media_column", "negative_caption_column", "negative_media_column", "negatives")
NO_POSITIVE = "no document is relevant to this query"


def open_relations(dataset: Dataset, ranks: Ranks) -> Relations:
    return ranks.first_then_all(lambda _: Relations(dataset))


def queries_without_positive(relations: Relations) -> Iterator[BadSample]:
    for row in relations["without_positive"].tolist():
        part, entry = relations.rows.entry(row)
        yield BadSample(part.file.path, entry.roles().query_media or entry.texts().captions[0], NO_POSITIVE)


def _has_several_captions(dataset: Dataset) -> bool:
    return dataset.total("captions") > dataset.total("captioned")


def relate(
    config: TrainConfig, dataset: Dataset | None, ranks: Ranks, takes_further_inputs: bool
) -> tuple[Dataset | None, Relations | None, Layout]:
    """The samples to draw, and what comes with them."""
    roles = dataset.roles if dataset else set()
    if config.title_weight is not None and "titles" not in roles:
        raise InputError("--title-weight has no effect: the training data has no titles (see --title-column)")
    given = [name for name in _NEED_OUR_LOSS if getattr(config, name) not in (None, "none", 0)]
    given += ["captions_per_image"] * (config.captions_per_image > 1)
    if given and not takes_further_inputs:
        raise InputError(f"{flag(given[0])} has no effect: only the built-in contrastive losses can use it")
    if "query media" in roles and not takes_further_inputs:
        raise InputError("the training data has images as queries, which only the built-in contrastive losses can use")
    if config.captions_per_image > 1 and dataset and not _has_several_captions(dataset):
        raise InputError(
            "--captions-per-image has no effect: each sample has one caption. Name several columns, as in "
            "--caption-column alt,long, or list an image's captions in one row."
        )
    relations, layout = open_relations(dataset, ranks) if dataset and roles else None, Layout(config.captions_per_image)
    if relations and takes_further_inputs:
        layout = _layout(config, relations)
        log.info(
            f"search: {len(relations.samples):,} rows to train on, each with {layout.negative_media} negative "
            f"image(s) and {layout.negative_captions} negative caption(s) in a step"
        )
        if example := next(queries_without_positive(relations), None):
            log.warning(
                f"{example.file}: {len(relations['without_positive']):,} queries have no relevant document and are "
                f"left out, such as {example.key[:60]!r}"
            )
    elif relations:
        log.info(f"this task or loss takes plain pairs, so it gets the {len(relations.samples):,} relevant rows")
    if config.negatives and not (layout.negative_captions or layout.negative_media):
        raise InputError("--negatives has no effect: the training data has none. See `daliclip mine`.")
    return relations.samples if relations else dataset, relations if takes_further_inputs else None, layout


def _layout(config: TrainConfig, relations: Relations) -> Layout:
    """A query may have any number of documents of grade 0, so those ask for only one place."""
    about, roles = relations.about, relations.rows.roles
    usual = about["negative_captions"], about["negative_media"] or bool(about["judged_negatives"])
    captions, media = (
        min(math.ceil(mean), _MOST_BY_DEFAULT) if config.negatives is None or not mean else config.negatives
        for mean in usual
    )
    return Layout(config.captions_per_image, captions, media, "titles" in roles, "query media" in roles)
