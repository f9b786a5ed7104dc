"""What a run remembers of why its checkpoints are kept, so that a start with other settings deletes none of them."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.sources.record import SourceOptions
from dali_pipe.sources.sets import split_sources
from dali_pipe.storage.fs import atomic_write
from trainer.settings.validation_names import MEAN, named_sets, ranking_set
from trainer.store.checkpoint import unverified_settings
from trainer.store.lines import read_lines
from trainer.store.run_folder import RunFolder

log = logging.getLogger("daliclip")
# The setting, besides the data, that a metric's values must share to be compared.
_DEPENDS_ON = {"loss": "loss", **dict.fromkeys(("top1", "top5", "mean_per_class", "map", MEAN), "template")}


class Score(NamedTuple):
    step: int
    data: str  # the set's key
    metrics: dict[str, float]
    lead: str  # the metric that counts without --best-metric
    conditions: dict[str, str]

    @classmethod
    def of(
        cls, step: int, data: str, metrics: Mapping[str, Any], lead: str | None, settings: Mapping[str, Any]
    ) -> "Score":
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        return cls(step, data, numbers, lead or ("loss" if "loss" in metrics else "top1"), conditions_of(settings))


class Ranking(NamedTuple):
    """A way of choosing the best checkpoints, which was in force until some step."""

    data: str
    metric: str
    condition: str | None
    keep: int
    until: int

    @classmethod
    def of(cls, step: int, data: str, lead: str, settings: Mapping[str, Any]) -> "Ranking":
        metric = (settings["best_metric"] or lead).rpartition("/")[2]
        return cls(data, metric, conditions_of(settings).get(_DEPENDS_ON.get(metric, "")), settings["keep_best"], step)

    @property
    def criterion(self) -> tuple[str, str, str | None]:
        return self.data, self.metric, self.condition

    def value_of(self, score: Score) -> float | None:
        condition = score.conditions.get(_DEPENDS_ON.get(self.metric, ""))
        is_comparable = (score.data, condition) == (self.data, self.condition) and score.step <= self.until
        return score.metrics.get(self.metric) if is_comparable else None


@dataclass
class Record:
    """The thread that prunes reads it while the loop adds to it, so its lists are replaced and never changed."""

    names: dict[str, str] = field(default_factory=dict)  # each name of a set, and the key of its latest data
    scores: list[Score] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)  # the latest comes last
    for_good: list[int] = field(default_factory=list)
    keep_every: int | None = None  # of the latest start
    keep_last: int = 0

    def best_steps(self, ranking: Ranking, among: Collection[int]) -> list[int]:
        """The best first. Only a loss is better when lower, and NaN is no score."""
        sign = 1 if ranking.metric.endswith("loss") else -1
        values = {
            score.step: sign * value
            for score in self.scores
            if score.step in among and (value := ranking.value_of(score)) is not None and value == value
        }
        return sorted(values, key=lambda step: (values[step], step))

    def winners(self, among: Collection[int]) -> set[int]:
        return {step for ranking in self.rankings for step in self.best_steps(ranking, among)[: ranking.keep]}

    def rank_by(self, ranking: Ranking) -> None:
        """An earlier ranking keeps its winners, unless this one is the same and keeps at least as many."""
        others = [old for old in self.rankings if old.criterion != ranking.criterion or old.keep > ranking.keep]
        self.rankings = [*others, ranking]

    def write(self, run: RunFolder) -> None:
        named = {name: [row._asdict() for row in getattr(self, name)] for name in ("scores", "rankings")}
        with atomic_write(run.retention) as file:
            file.write(json.dumps(dataclasses.asdict(self) | named).encode())


def conditions_of(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: json.dumps(settings[name]) for name in ("loss", "template")}


def source_key(source: str, settings: Mapping[str, Any]) -> str:
    """Stands in for the key of a set of which only the place is known, and how it was read."""
    return digest(split_sources(source), [settings.get(field.name) for field in dataclasses.fields(SourceOptions)])


def read_record(run: RunFolder, keys: Mapping[str, str]) -> Record:
    """`keys` gives the keys of today's sets by their `source_key`."""
    if not run.checkpoints():
        return Record()
    try:
        record = Record(**json.loads(run.retention.read_bytes()))
        record.scores = [Score(**row) for row in vars(record)["scores"]]
        record.rankings = [Ranking(**row) for row in vars(record)["rankings"]]
    except FileNotFoundError:
        record = _from_checkpoints(run)
    except (OSError, ValueError, TypeError) as error:
        log.warning(f"{run.retention} cannot be read ({error}); going by the settings in the checkpoints")
        record = _from_checkpoints(run)
    record.names = {name: keys.get(key, key) for name, key in record.names.items()}
    record.scores = [score._replace(data=keys.get(score.data, score.data)) for score in record.scores]
    record.rankings = [ranking._replace(data=keys.get(ranking.data, ranking.data)) for ranking in record.rankings]
    return record


def _from_checkpoints(run: RunFolder) -> Record:
    """Where the record is missing or damaged: each checkpoint has the settings that it was scored and kept under."""
    record, folders = Record(), run.checkpoints()
    lines = {(line["step"], line["set"]): line for line in read_lines(run.validation)}
    for step, folder in sorted(folders.items()):
        with contextlib.suppress(OSError, ValueError, KeyError, InputError):  # a damaged checkpoint tells nothing
            settings = unverified_settings(folder)
            record.keep_every, record.keep_last = settings["keep_every"], settings["keep_last"]
            if every := record.keep_every:
                record.for_good = sorted(
                    {*record.for_good, *(old for old in folders if old <= step and not old % every)}
                )
            keys = {name: source_key(of.source, settings) for name, of in named_sets(settings["val_data"]).items()}
            record.names |= keys
            for name, key in keys.items():
                if line := lines.get((step, name)):
                    record.scores.append(Score.of(step, key, line, None, settings))
            if keys and (place := ranking_set(settings["best_metric"], settings["val_data"], list(keys))) is not None:
                key = list(keys.values())[place]
                lead = next((score.lead for score in record.scores if score.data == key), "loss")
                record.rank_by(Ranking.of(step, key, lead, settings))
    linked = {step for step, folder in folders.items() if folder.resolve() == run.best.resolve()}
    record.for_good += linked - record.winners(folders)
    return record
