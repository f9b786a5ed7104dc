"""Which checkpoints are kept, and where `best` points. What an earlier start's settings kept stays."""

import contextlib
import logging
import math
from collections.abc import Collection, Sequence
from pathlib import Path

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from trainer.data.validation import ValidationSet
from trainer.engine.run import Run
from trainer.evaluation.report import Report
from trainer.evaluation.standard_errors import without_errors
from trainer.evaluation.suite_mean import main_score, suite_mean
from trainer.runtime.outcome import NEEDS_ATTENTION, WRONG_INPUT
from trainer.settings.config import TrainConfig
from trainer.settings.validation_names import MEAN
from trainer.store.checkpoint import remove_checkpoint, unverified_settings
from trainer.store.lines import read_lines
from trainer.store.retention_record import Ranking, Record, Score, conditions_of, read_record
from trainer.store.run_folder import step_of

log = logging.getLogger("daliclip")


class Retention:
    """Rank 0 holds the record. All ranks call `unscored` and `add_score`, and only rank 0 the rest."""

    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, vars(run.config)
        self._record = Record()
        self._unlinked: Path | None = None
        self._sets, self.mean_of_sets = list(run.validation_sets), None
        if run.config.best_metric == MEAN:  # it is recorded like one more set
            key = digest([(held_out.key, held_out.weight) for held_out in self._sets])
            self.mean_of_sets = self._sets[0]._replace(name=MEAN, key=key, source_key=key, chooses_best=True)
            self._sets.append(self.mean_of_sets)
        if run.ranks.is_first:
            self._take_over()

    def _take_over(self) -> None:
        run, config, folders = self._run, self._run.config, self._run.store.checkpoints()
        sets = self._sets
        record = self._record = read_record(run.store, {held_out.source_key: held_out.key for held_out in sets})
        # Steps after a damaged checkpoint are run again, and their scores are forgotten with them.
        record.scores = [score for score in record.scores if score.step in folders]
        record.rankings = [ranking._replace(until=min(ranking.until, run.step)) for ranking in record.rankings]
        for_good = {*record.for_good, *_multiples(record.keep_every, folders)}
        if record.keep_last > config.keep_last == TrainConfig.keep_last:  # the flag was probably just left out
            for_good.update(sorted({*folders} - {0})[-record.keep_last :])
        for_good.update(step for step, folder in folders.items() if step < run.steps and _ended_a_schedule(folder))
        record.for_good = sorted(for_good & set(folders))
        record.keep_every, record.keep_last = config.keep_every, config.keep_last

        for held_out in sets:
            if record.names.pop(held_out.name, held_out.key) != held_out.key:
                log.warning(f"from step {run.step} on, {held_out.name} is other data than earlier in this run")
            record.names[held_out.name] = held_out.key
            scores = [score for score in record.scores if score.data == held_out.key]
            if held_out.chooses_best and scores and (problem := self._rank_by(held_out, scores[-1])):
                log.warning(problem)
        if inherited := sorted(self._kept(folders) - self._asked_for(folders)):
            log.info(
                f"the checkpoints of step(s) {', '.join(map(str, inherited))} stay, because earlier settings kept "
                "them. Delete their folders to be rid of them."
            )
        self._write()
        self._link_best(folders)

    def unscored(self, sets: Sequence[ValidationSet]) -> list[ValidationSet]:
        """Those that an earlier start has not scored at this step."""
        run = self._run

        def find() -> list[str]:
            written = {line["set"] for line in read_lines(run.store.validation) if line["step"] == run.step}
            scored = {
                score.data
                for score in self._record.scores
                if score.step == run.step and score.conditions == conditions_of(self._settings)
            }
            # A name that has other data or prompts now waits for its next turn, if there is one.
            return [
                held_out.name
                for held_out in sets
                if held_out.name not in written or (run.step == run.steps and held_out.key not in scored)
            ]

        names = run.ranks.on_first(find) if sets else []
        return [held_out for held_out in sets if held_out.name in names]

    def mean_score(self) -> Report:
        """Of this step's scores, some of which an earlier start may have taken."""
        run = self._run

        def find() -> dict[str, float]:
            scores = {score.data: score for score in self._record.scores if score.step == run.step}
            latest = [scores.get(held_out.key) for held_out in run.validation_sets]
            mains = [main_score(score.metrics, score.lead) if score else None for score in latest]
            mean = suite_mean(mains, [held_out.weight for held_out in run.validation_sets])
            return without_errors(mean) if all(latest) else {MEAN: math.nan}

        return Report(run.ranks.on_first(find))

    def add_score(self, held_out: ValidationSet, report: Report) -> None:
        run, record = self._run, self._record

        def add() -> None:
            score = Score.of(run.step, held_out.key, report.metrics, report.lead, self._settings)
            folders = run.store.checkpoints()
            newest = max(folders, default=-1)  # a later step may be on its way to the disk
            earlier = [old for old in record.scores if old.step in folders or old.step > newest]
            # The next start may find only these, and must take the same default metric from them.
            earlier = [old._replace(lead=score.lead) if old.data == score.data else old for old in earlier]
            record.scores = [*earlier, score]
            if held_out.chooses_best and (problem := self._rank_by(held_out, score)):
                if not run.step:
                    raise InputError(problem)
                run.request_stop(WRONG_INPUT, problem)  # so that the steps so far are saved
            self._write()

        run.ranks.on_first(add)

    def _rank_by(self, held_out: ValidationSet, score: Score) -> str | None:
        """Put today's ranking in force, or return what is wrong with it."""
        record = self._record
        ranking = Ranking.of(self._run.step, held_out.key, score.lead, self._settings)
        if ranking.metric not in score.metrics and self._run.config.best_metric:
            return f"--best-metric: {held_out.name} has no {ranking.metric}. It has {', '.join(score.metrics)}."
        if record.rankings and record.rankings[-1].criterion != ranking.criterion:
            log.warning(
                f"the best checkpoint now goes by {held_out.name}/{ranking.metric}, among the steps scored with "
                "today's data and settings. The best by the earlier measure stay."
            )
        record.rank_by(ranking)
        return None

    def is_among_best(self, step: int, being_saved: int) -> bool:
        return step in self._record.winners({*self._run.store.checkpoints(), being_saved, step})

    def prune(self) -> set[int]:
        """Returns the steps that are kept for more than being recent."""
        folders = self._run.store.checkpoints()
        kept = self._kept(folders)
        self._link_best({step: folders[step] for step in kept})
        for step in set(folders) - kept:
            try:
                remove_checkpoint(folders[step])
            except OSError as error:
                log.warning(f"{folders[step]} could not be removed: {error}")
        record = self._record
        return kept & {*record.for_good, *record.winners(kept), *_multiples(self._run.config.keep_every, kept)}

    def _asked_for(self, steps: Collection[int]) -> set[int]:
        """What today's settings keep."""
        config, record = self._run.config, self._record
        keys = {held_out.key for held_out in self._sets if held_out.chooses_best}
        best = [record.best_steps(last, steps)[: last.keep] for last in record.rankings[-1:] if last.data in keys]
        return set(sorted({*steps} - {0})[-config.keep_last :]).union(_multiples(config.keep_every, steps), *best)

    def _kept(self, steps: Collection[int]) -> set[int]:
        return self._asked_for(steps) | self._record.winners(steps) | set(self._record.for_good).intersection(steps)

    def _link_best(self, folders: dict[int, Path]) -> None:
        """To the best by the latest ranking that has scored any of these, or to nothing."""
        run, rankings = self._run, self._record.rankings
        ranked = (step for ranking in reversed(rankings) for step in self._record.best_steps(ranking, folders))
        best = folders.get(next(ranked, -1)) if any(ranking.keep for ranking in rankings) else None
        try:
            run.store.link_best(best)
        except OSError as error:  # some file systems have no links, and a copied run may have a folder here
            if best != self._unlinked:
                log.warning(
                    f"{run.store.best} could not be made a link ({error.strerror}). The best checkpoint is {best}"
                )
            self._unlinked = best

    def _write(self) -> None:
        try:
            self._record.write(self._run.store)
        except OSError as error:
            self._run.request_stop(
                NEEDS_ATTENTION, f"{self._run.store.retention}: could not be written: {error.strerror}"
            )


def _ended_a_schedule(folder: Path) -> bool:
    """Such a model was finished once, and may be in use."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        return unverified_settings(folder)["steps"] == step_of(folder)
    return False


def _multiples(every: int | None, steps: Collection[int]) -> set[int]:
    return {step for step in steps if every and step and step % every == 0}
