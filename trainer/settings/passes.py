"""The settings of a pass over a set outside training. Imports no torch."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from dali_pipe.base.errors import InputError
from dali_pipe.sources.sets import DescribedSet
from trainer.settings.config import DeviceSettings, ModelSettings, SourceSettings
from trainer.settings.conversion import Source
from trainer.settings.data import DocumentSettings, SelectionSettings
from trainer.settings.own_code import OwnCode
from trainer.settings.setting import NOT_NEGATIVE, POSITIVE, PROPER_SHARE, REQUIRED, SHARE, Needs, Range, flag, setting


@dataclass(frozen=True, kw_only=True)
class PassSettings(ModelSettings, SourceSettings, SelectionSettings, DeviceSettings):
    """The pass"""

    data: tuple[Source, ...] = setting(REQUIRED, "files, folders, globs, brace patterns or URLs")
    batch_size: int = setting(64, "samples on one device at a time", POSITIVE)
    ema: bool = setting(True, "use a run's averaged weights, if it has them")
    hang_timeout: float = setting(900.0, "seconds without progress after which the job ends", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class WidthSettings:
    """Small vectors"""

    dim: int | None = setting(None, "use the first so many dimensions, at unit length again", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(PassSettings, DocumentSettings, WidthSettings):
    """What counts"""

    val_split: float | None = setting(None, "score only what training holds out with this share", PROPER_SHARE)
    keep_overlap: bool = setting(False, "also score the samples that the run was trained on")
    max_bad_share: float = setting(0.1, "refuse a set with a greater share of unusable samples", SHARE)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(ScoringSettings):
    """Prompts, classes and pictures"""

    template: tuple[str, ...] = setting(
        (), "zero-shot prompts, with {} for the class; several make an ensemble", is_prose=True
    )
    generator: str | None = setting(
        None, "also score under the noise of this perturbation run or AnyAttack checkpoint", is_path=True
    )
    picture: str | None = setting(None, "write a picture of examples to this PNG file", writes="picture")
    templates: str | None = setting(None, "a file of zero-shot prompts: a line each, or a JSON list")
    predictions: str | None = setting(
        None, "classify, and write each sample's class to this CSV file", writes="predictions"
    )
    confusion: str | None = setting(None, "classify, and write the confusion matrix to this PNG file", writes="picture")
    per_class: bool = setting(False, "classify, and print each class's scores, as --classes does for a lone set")

    @property
    def classifies(self) -> bool:
        return bool(self.predictions or self.confusion or self.per_class)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifies and (self.picture or self.generator):
            raise InputError("--picture and --generator do not go with the flags that classify. Run them apart.")


@dataclass(frozen=True, kw_only=True)
class ComparisonSettings(EvalSettings):
    """Score models on sets: retrieval where a set has captions, and classification where it has labels."""

    model: tuple[OwnCode | str, ...] = setting(REQUIRED, "one or more of what train's --model takes")  # type: ignore[assignment]
    data: tuple[Source, ...] = setting((), "the sources of one set, or several sets as NAME=SRC")
    suite: str | None = setting(None, "a YAML file of sets, or a folder of CLIP_benchmark's", is_path=True)
    queries: str | None = setting(None, "a table of queries with their ids; --data is then the corpus", is_path=True)
    judgements: str | None = setting(
        None, "a table of query id, document key and grade, as BEIR's or TREC's", is_path=True
    )
    all_checkpoints: bool = setting(False, "score each checkpoint of the runs once, and keep the scores in the run")
    json: bool = setting(False, "print a JSON object, on a line for each model or checkpoint")
    csv: bool = setting(False, "print CSV, with a row for each score")
    plot: str | None = setting(None, "draw the scores and their standard errors into this PNG file", writes="picture")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model or not (self.data or self.suite):
            raise InputError("--model must be given, and --data or --suite")
        if bool(self.queries) != bool(self.judgements):
            raise InputError("give both --queries and --judgements, or neither")
        if self.json and self.csv:
            raise InputError("give --json or --csv, not both")

    def check_for_sets(self, count: int) -> None:
        written = [flag(name) for name in ("picture", "predictions", "confusion") if getattr(self, name)]
        if written and (count * len(self.model) > 1 or self.all_checkpoints):
            raise InputError(f"{written[0]} is for one model and one set")

    def for_one(self, data: DescribedSet, is_alone: bool) -> EvalSettings:
        shared = {field.name: getattr(self, field.name) for field in fields(EvalSettings)}
        data = data if data.queries else replace(data, queries=self.queries, judgements=self.judgements)
        shared |= {"model": self.model[0], "data": (str(data),)}
        is_alone = is_alone and len(self.model) == 1 and not (self.all_checkpoints or self.picture or self.generator)
        shared["per_class"] |= bool(self.classes and is_alone)
        return EvalSettings(**shared)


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
class MineSettings(PassSettings, DocumentSettings):
    """Find hard negatives with a model, and write a table that `train` reads as it is."""

    output: str = setting(REQUIRED, "a .jsonl or .parquet file", writes="negatives")
    negatives: int = setting(
        4,
        "negative images, and as many captions, for each sample",
        Range("from 1 to 1000", lambda value: 1 <= value <= 1000),
    )
    margin: float = setting(
        0.05, "a negative must score below the true match by this share of that score, or it may be true too", SHARE
    )
    max_bad_share: float = setting(0.5, "refuse a set with a greater share of unusable samples", SHARE)


@dataclass(frozen=True, kw_only=True)
class MergeSettings:
    """Average the weights of checkpoints, or of a fine-tune and its base. A lone run is merged with its base."""

    models: tuple[str, ...] = setting(REQUIRED, "runs, checkpoints, or anything else that --model takes")
    output: str = setting(REQUIRED, "a new folder, which --model and `export` take", is_path=True)
    weights: tuple[float, ...] = setting((), "each model's share (default: equal ones)", NOT_NEGATIVE)
    ema: bool = setting(True, "use runs' averaged weights, if they have them")
    trust_code: bool = setting(False, "import the py: code that the runs name")


@dataclass(frozen=True, kw_only=True)
class SearchSettings(ModelSettings, WidthSettings):
    """Find the rows of what `embed` wrote that best match a text or an image."""

    file: str = setting(REQUIRED, "the .npz file, or the folder of parts")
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
