"""daliclip eval: the scores of some models, or of a run's checkpoints, on some sets."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.sources.class_lists import read_templates
from dali_pipe.sources.sets import DescribedSet
from dali_pipe.storage import fs
from trainer.evaluation.report import Evaluation, Report
from trainer.evaluation.suite_mean import MainScore, main_score, suite_mean
from trainer.jobs.evaluating import open_model, open_pass, trained_task
from trainer.jobs.fitting import free_bytes
from trainer.jobs.own_data import with_runs_reading
from trainer.jobs.scoring import Pass, score_together
from trainer.models.registry import Blueprint
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.runtime.versions import versions
from trainer.settings.outputs import check_outputs_of
from trainer.settings.passes import ComparisonSettings, EvalSettings
from trainer.settings.validation_names import sets_to_score
from trainer.store.checkpoint import Checkpoint
from trainer.store.kept_scores import KeptScores, checkpoint_stamp, checkpoints_of

Sets = Mapping[str, EvalSettings]  # by name
_SHARE_FOR_WEIGHTS = 0.25  # of the free memory


class Result(NamedTuple):
    model: str
    step: int | None
    reports: dict[str, Report]  # by the set's name, which is empty for a lone set that has none
    mean: dict[str, float]

    def main_scores(self) -> dict[str, MainScore | None]:
        return {name: main_score(report.metrics, report.lead) for name, report in self.reports.items()}

    def as_dict(self, is_one_of_several: bool) -> dict[str, Any]:
        of_sets = {name: report.metrics for name, report in self.reports.items()}
        about = {"model": self.model, "step": self.step} if is_one_of_several else {}
        return about | (of_sets[""] if "" in of_sets else of_sets | self.mean)


def evaluate(model: Any, data: Any = (), **settings: Any) -> Any:
    """What `daliclip eval --json` prints: a dict, or a list of them for a list of models or all checkpoints."""
    chosen = ComparisonSettings(model=model, data=data, **settings)
    if unused := [name for name in ("json", "csv", "plot", "nproc", "nodes") if getattr(chosen, name)]:
        raise InputError(f"{unused[0]} has no effect from Python")
    check_outputs_of(chosen)
    are_several = chosen.all_checkpoints or isinstance(model, list | tuple)
    results = [result.as_dict(are_several) for result in compare(chosen)]
    return results if are_several else results[0]


def compare(settings: ComparisonSettings) -> list[Result]:
    if settings.templates:
        in_file = read_templates(settings.templates, settings.encoding)
        settings = replace(settings, template=(*settings.template, *in_file), templates=None)
    ranks, described = join_ranks(settings.device), sets_to_score(settings.data, settings.suite)
    settings.check_for_sets(len(described))
    sets, weights = _settings_of_sets(settings, described), [entry.weight for entry in described.values()]
    scored: list[tuple[Any, int | None, dict[str, Report]]] = []
    if settings.all_checkpoints:
        scored += [(run, *of_step) for run in settings.model for of_step in _over_run(run, sets, ranks)]
    else:
        steps, reports = {}, [dict[str, Report]() for _ in settings.model]
        for at, step, name, report in _scores(settings.model, [sets] * len(reports), ranks):
            steps[at], reports[at][name] = step, report
        scored += [(model, steps[at], reports[at]) for at, model in enumerate(settings.model)]
    results = [Result(str(model), step, {name: reports[name] for name in sets}, {}) for model, step, reports in scored]
    return [result._replace(mean=suite_mean([*result.main_scores().values()], weights)) for result in results]


def _settings_of_sets(settings: ComparisonSettings, described: Mapping[str, DescribedSet]) -> Sets:
    """The first run says how its own data is read and prompted, for all the models, so that their scores compare."""
    sets = {name: settings.for_one(entry, is_alone=not name) for name, entry in described.items()}
    for model in settings.model:
        may_be_run = fs.is_remote(model) or os.path.exists(model)
        run = open_model(replace(next(iter(sets.values())), model=model)).weights if may_be_run else None
        if isinstance(run, Checkpoint):
            return {name: with_runs_reading(of_set, run) for name, of_set in sets.items()}
    return sets


def _open(model: Any, sets: Sets) -> tuple[Blueprint, dict[str, tuple[EvalSettings, Evaluation]]]:
    """Every set is opened before any is scored, so that a mistake in the last shows at once."""
    sets = {name: replace(of_set, model=model) for name, of_set in sets.items()}
    blueprint = open_model(first := next(iter(sets.values())))
    tokenizer = blueprint.tokenizer()
    opened = {name: (of, open_pass(of, blueprint, tokenizer, in_suite=bool(name))) for name, of in sets.items()}
    if first.template and "" in sets and not (lone := opened[""][1]).classes.names:
        raise InputError(f"--template has no effect: {lone.dataset.sources[0]} has no labels (see --label-column)")
    return blueprint, opened


def _scores(
    models: Sequence[Any],
    wanted: Sequence[Sets],
    ranks: Ranks,
    has_gone: Callable[[Any], bool] = lambda _: False,
) -> Iterator[tuple[int, int | None, str, Report]]:
    """The model's place and step, and a set's name and report. As many models as fit are in memory together."""
    room = _SHARE_FOR_WEIGHTS * min(ranks.gather(free_bytes(ranks.device)))
    held: dict[int, tuple[int | None, dict[str, Pass]]] = {}
    sizes: list[int] = []
    for at, (model, sets) in enumerate(zip(models, wanted, strict=True)):
        try:
            held[at] = _load(model, sets, ranks)
            sizes.append(sum(tensor.nbytes for tensor in next(iter(held[at][1].values())).task.parameters()))
        except (InputError, OSError):
            if not has_gone(model):
                raise
        if at + 1 == len(models) or sum(sizes) + max(sizes, default=0) > room:
            for name in dict.fromkeys(name for _, passes in held.values() for name in passes):
                places = [place for place, (_, passes) in held.items() if name in passes]
                reports = score_together([held[place][1].pop(name) for place in places])
                yield from (
                    (place, held[place][0], name, report) for place, report in zip(places, reports, strict=True)
                )
            held, sizes = {}, []


def _load(model: Any, sets: Sets, ranks: Ranks) -> tuple[int | None, dict[str, Pass]]:
    blueprint, opened = _open(model, sets)
    task = trained_task(blueprint, next(iter(opened.values()))[0], ranks).requires_grad_(False)
    step = blueprint.weights.step if isinstance(blueprint.weights, Checkpoint) else None
    return step, {name: Pass(task, *of_set) for name, of_set in opened.items()}


def _key(settings: EvalSettings, evaluation: Evaluation) -> str:
    """Of all that a checkpoint's scores depend on, besides itself."""
    dataset = evaluation.dataset
    scoring = evaluation.precision.name, settings.ema, settings.classifies, settings.generator, settings.context_length
    reading = dataset.fingerprint, dataset.media_stamp(), repr(evaluation.transform), evaluation.classes
    return digest(
        versions().get("daliclip"),
        scoring,
        reading,
        settings.quick_gelu,
        *filter(None, [settings.dim, evaluation.title_weight is not None and [evaluation.title_weight]]),
    )


def _over_run(given: Any, sets: Sets, ranks: Ranks) -> Iterator[tuple[int, dict[str, Report]]]:
    run = fs.absolute(os.fspath(given))
    if not (places := ranks.on_first(lambda: checkpoints_of(run))):
        raise InputError(f"--all-checkpoints: {given} is not a run folder, or has no checkpoint yet")
    stamps = ranks.on_first(lambda: {step: checkpoint_stamp(place) for step, place in places.items()})
    keys = ranks.broadcast({name: _key(*of) for name, of in _open(run, sets)[1].items()}, 0)
    kept = {name: KeptScores(run, key) for name, key in keys.items()}
    records = ranks.on_first(lambda: {name: of_set.read() for name, of_set in kept.items()})
    for step, of_set in ((step, of_set) for step in places for of_set in records.values() if step in of_set):
        if stamps[step] not in (None, of_set[step]["checkpoint"]):  # the run went through that step again
            del of_set[step]
    missing = {step: {name: sets[name] for name in sets if step not in records[name]} for step in places}
    steps = [step for step in places if missing[step]]
    models, wanted = [places[step] for step in steps], [missing[step] for step in steps]
    for at, _, name, report in _scores(models, wanted, ranks, lambda place: not checkpoint_stamp(place)):
        record = {"checkpoint": stamps[steps[at]], "metrics": report.metrics, "lead": report.lead}
        records[name][steps[at]] = record
        if ranks.is_first:
            kept[name].add(steps[at], record)
    for step in sorted(step for step in set.intersection(*map(set, records.values())) if step <= max(places)):
        yield step, {name: Report(of[step]["metrics"], lead=of[step]["lead"]) for name, of in records.items()}
