"""The settings of a pass over a set outside training. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from dali_pipe.base.errors import InputError
from trainer.settings.config import DeviceSettings, ModelSettings, SourceSettings
from trainer.settings.data import SelectionSettings
from trainer.settings.own_code import OwnCode
from trainer.settings.setting import POSITIVE, PROPER_SHARE, REQUIRED, SHARE, Needs, Range, setting


@dataclass(frozen=True, kw_only=True)
class PassSettings(ModelSettings, SourceSettings, SelectionSettings, DeviceSettings):
    """The pass"""

    data: tuple[str, ...] = setting(REQUIRED, "files, folders, globs, brace patterns or URLs")
    batch_size: int = setting(64, "samples on one device at a time", POSITIVE)
    ema: bool = setting(True, "use a run's averaged weights, if it has them")
    hang_timeout: float = setting(900.0, "seconds without progress after which the job ends", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(PassSettings):
    """What counts"""

    val_split: float | None = setting(None, "score only what training holds out with this share", PROPER_SHARE)
    keep_overlap: bool = setting(False, "also score the samples that the run was trained on")
    max_bad_share: float = setting(0.1, "refuse a set with a greater share of unusable samples", SHARE)


@dataclass(frozen=True, kw_only=True)
class CurateSettings(PassSettings):
    """Find badly matched, duplicate and small samples, and write a file for --keys."""

    output: str = setting(
        REQUIRED, "a .parquet or .csv file with every sample's verdict, or a .txt of the kept keys", writes="verdicts"
    )
    model: OwnCode | str = setting(
        "", "scores how well each caption fits its image; anything that train's --model takes"
    )
    keep_share: float | None = setting(
        None,
        "keep this share, the best scoring, of what the other checks leave",
        Range("above 0 and at most 1", lambda value: 0 < value <= 1),
        needs=Needs("--model", lambda c: c.model),
    )
    deduplicate: bool = setting(
        False, "of images that are the same but for size or encoding, keep the largest that has a caption"
    )
    min_side: int | None = setting(None, "drop images whose shorter side has fewer pixels", POSITIVE)
    sheet: str | None = setting(None, "the picture of examples (default: the output, as .png)", writes="picture")


@dataclass(frozen=True, kw_only=True)
class SearchSettings(ModelSettings):
    """Find the rows of what `embed` wrote that best match a text or an image."""

    file: str = setting(REQUIRED, "the .npz file")
    text: str | None = setting(None, "the query", is_prose=True)
    image: str | None = setting(None, "an image, or a clip for an audio model, as the query")
    top: int = setting(10, "how many to show", POSITIVE)
    json: bool = setting(False, "print a JSON list of key and score")
    sheet: str | None = setting(None, "write a picture of the hits to this PNG file", writes="picture")
    ema: bool = setting(True, "use a run's averaged weights, as `embed` did")
    device: Literal["cpu", "cuda"] = setting("cpu", "where the query is embedded")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text is None) == (self.image is None):
            raise InputError("give the query as a text, or as --image FILE")
