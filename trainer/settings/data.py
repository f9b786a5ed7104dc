"""The settings of reading and augmenting data."""

import math
from dataclasses import dataclass
from typing import Literal

from trainer.settings import conditions as when
from trainer.settings.conditions import (
    AUGMENT,
    REAL_DATA,
)
from trainer.settings.setting import (
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Needs,
    changeable,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """Reading data"""

    media_column: str | None = changeable(None, "the column with images or audio", needs=REAL_DATA)
    caption_column: str | None = changeable(
        None, "the column or JSON field with captions; commas join several", needs=REAL_DATA
    )
    label_column: str | None = changeable(None, "the column or JSON field with class labels", needs=REAL_DATA)
    separator: str | None = changeable(None, "a table's separator: one character, or 'tab'", needs=REAL_DATA)
    encoding: str | None = changeable(
        None, "the encoding of tables, captions and lists that are not Unicode", needs=REAL_DATA
    )
    media_root: str | None = changeable(None, "the folder that a table's paths start from", needs=REAL_DATA)
    caption_template: str | None = changeable(
        None, "makes missing captions from labels, as in 'a photo of a {}.'", needs=REAL_DATA, is_prose=True
    )
    classes: str | None = changeable(
        None, "a file that names the classes, or 'imagenet' (default: the data's own)", needs=REAL_DATA, is_path=True
    )
    id_column: str | None = changeable(None, "the column or JSON field that outputs carry as key", needs=REAL_DATA)
    group_column: str | None = changeable(
        None,
        "samples that agree in it are each other's positives, and stay on one side of --val-split",
        needs=REAL_DATA,
    )
    relevance_column: str | None = changeable(
        None, "the grade of a row's document for its query; 0 is a known negative", needs=REAL_DATA
    )
    title_column: str | None = changeable(
        None, "a text that belongs to the document, beside its image", needs=REAL_DATA
    )
    query_media_column: str | None = changeable(None, "an image that is the query, or a part of it", needs=REAL_DATA)
    negative_caption_column: str | None = changeable(
        None, "a caption, or a list, that does not fit the image (default: negative_captions)", needs=REAL_DATA
    )
    negative_media_column: str | None = changeable(
        None, "an image or a key, or a list, that does not fit the caption (default: negative_images)", needs=REAL_DATA
    )
    max_pixels: int = setting(
        64_000_000, "larger images are refused from their header", POSITIVE, needs=REAL_DATA, idle=when.ON_AUDIO
    )
    pixel_range: tuple[float, ...] = setting(
        (),
        "the values for black and white in 16-bit and float images (default: the model's, or the type's whole range)",
        count=2,
        needs=Needs("a finite black below white", lambda c: -math.inf < c.pixel_range[0] < c.pixel_range[1] < math.inf),
        idle=when.ON_AUDIO,
    )
    index_dir: str | None = changeable(
        None,
        "the index cache (default: $DALICLIP_INDEX_DIR or ~/.cache/daliclip)",
        idle=when.NOTHING_INDEXED,
        is_path=True,
        per_node=True,
    )


@dataclass(frozen=True, kw_only=True)
class DocumentSettings:
    """Documents"""

    title_weight: float | None = setting(
        None, "the title's share of a document's embedding (default: the run's, or 0.5)", SHARE, needs=REAL_DATA
    )


@dataclass(frozen=True, kw_only=True)
class SelectionSettings:
    """Choosing samples"""

    where: str | None = changeable(
        None, "a SQL condition on the samples' columns or JSON fields", needs=REAL_DATA, is_prose=True
    )
    keys: str | None = changeable(
        None, "a file of the keys to keep: Parquet, CSV, or a key a line", needs=REAL_DATA, is_path=True
    )
    max_samples: int | None = changeable(None, "at most so many, from all over the data", POSITIVE, needs=REAL_DATA)


@dataclass(frozen=True, kw_only=True)
class AugmentationSettings:
    """Augmentation"""

    augment: bool = setting(True, "without it, training sees what evaluation sees", needs=REAL_DATA)
    crop_scale: tuple[float, ...] = setting(
        (0.9, 1.0),
        "the random crop's least and greatest share of the area",
        SHARE,
        count=2,
        needs=AUGMENT,
        idle=when.ON_AUDIO,
    )
    crop_ratio: tuple[float, ...] = setting(
        (3 / 4, 4 / 3), "its least and greatest width over height", POSITIVE, count=2, needs=AUGMENT, idle=when.ON_AUDIO
    )
    flip: float = setting(0.0, "the chance of a horizontal flip", SHARE, needs=AUGMENT, idle=when.ON_AUDIO)
    color_jitter: tuple[float, ...] = setting(
        (),
        "brightness, contrast, saturation and hue, as 0.4 0.4 0.4 0.1",
        SHARE,
        count=4,
        needs=AUGMENT,
        idle=(when.ON_AUDIO, when.NO_JITTER),
    )
    color_jitter_prob: float = setting(
        0.8,
        "the chance of colour jitter",
        SHARE,
        needs=Needs("--color-jitter", lambda c: c.color_jitter),
        idle=(when.ON_AUDIO, when.NO_JITTER),
    )
    grayscale: float = setting(0.0, "the chance of turning an image grey", SHARE, needs=AUGMENT, idle=when.ON_AUDIO)
    rotate: float = setting(0.0, "the greatest rotation, in degrees", NOT_NEGATIVE, needs=AUGMENT, idle=when.ON_AUDIO)
    interpolation: Literal["bicubic", "bilinear"] | None = setting(
        None, "the training resize filter (default: the model's)", needs=REAL_DATA, idle=when.ON_AUDIO
    )
