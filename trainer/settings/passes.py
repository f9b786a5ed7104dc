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
class EvalSettings(ScoringSettings):
    """Score a model: retrieval where the data has captions, and classification where it has labels."""

    template: tuple[str, ...] = setting(
        (), "zero-shot prompts, with {} for the class; several make an ensemble", is_prose=True
    )
    json: bool = setting(False, "print one JSON object")
    generator: str | None = setting(
        None, "also score under the noise of this perturbation run or AnyAttack checkpoint", is_path=True
    )
    picture: str | None = setting(None, "write a picture of examples to this PNG file", writes="picture")
    templates: str | None = setting(None, "a file of zero-shot prompts: a line each, or a JSON list")
    classes: str | None = setting(
        None, "classify into these: a name a line, a JSON list, or an object from labels to names", is_path=True
    )
    predictions: str | None = setting(
        None, "classify, and write each sample's class to this CSV file", writes="predictions"
    )
    confusion: str | None = setting(None, "classify, and write the confusion matrix to this PNG file", writes="picture")
    per_class: bool = setting(False, "classify, and print each class's scores, as the three flags above do too")

    @property
    def classifies(self) -> bool:
        return bool(self.classes or self.predictions or self.confusion or self.per_class)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifies and (self.picture or self.generator):
            raise InputError("--picture and --generator do not go with the flags that classify. Run them apart.")


@dataclass(frozen=True, kw_only=True)
class CurateSettings(PassSettings):
    """Find badly matched, duplicate and small samples, and write a file for --keys."""

    output: str = setting(
        REQUIRED,
        "a .parquet or .csv file with every sample's verdict, or a .txt of the kept keys",
        writes="verdicts",
        is_path=True,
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
