"""Counting and listing the samples that were replaced or rescued, and stopping when too many are bad."""

import logging
import math

from dali_pipe.feed.feed import BadSample
from dali_pipe.storage.credentials import redacted
from trainer.data.relating import queries_without_positive
from trainer.engine.run import Callback, Run
from trainer.evaluation.report import is_too_many
from trainer.runtime.outcome import WRONG_INPUT
from trainer.store.lines import json_line, read_lines

log = logging.getLogger("daliclip")
_WINDOW = 100_000  # draws that the share looks back on, so that weeks of good data cannot hide a bad patch
_REMEMBERED = 1_000_000


def _count_rescues(run: Run, rescued: list[BadSample]) -> None:
    before = int(run.counts["rescued_samples"])
    run.counts["rescued_samples"] = total = before + len(rescued)
    if rescued and (not before or len(str(total)) > len(str(before))):  # the first, the tenth, the hundredth...
        log.warning(
            f"DALI failed on {total:,} sample(s) so far that are usable, such as {rescued[0].file}: {rescued[0].key}. "
            "They are decoded without it, which is slow; metrics.jsonl counts them as rescued_samples"
        )


class BadSamples(Callback):
    def on_start(self, run: Run) -> None:
        self._found: list[tuple[int, BadSample]] = []
        self._rescued: list[BadSample] = []
        self._counted_until = run.step
        self._bad = self._drawn = 0.0
        listed = read_lines(run.store.bad_samples) if run.ranks.is_first else ()
        self._listed = {hash((line["file"], line["key"])) for line in listed}
        run.counts.setdefault("bad_samples", 0)
        run.counts.setdefault("rescued_samples", 0)
        self._negatives: list[tuple[int, BadSample]] = []
        if relations := run.data.relations:
            run.counts.setdefault("bad_negatives", 0)
            run.counts["queries_without_positive"] = len(relations["without_positive"])
            if run.ranks.is_first and run.counts["queries_without_positive"]:
                self._list(run, [(0, query) for query in queries_without_positive(relations)])

    def on_step(self, run: Run) -> None:
        self._found += [(run.step, bad) for batch in run.batches for bad in batch.bad]
        self._rescued += [sample for batch in run.batches for sample in batch.rescued]
        self._negatives += [(run.step, bad) for batch in run.batches for bad in batch.bad_negatives]
        if run.is_logging:
            self.on_checkpoint(run)

    def on_checkpoint(self, run: Run) -> None:
        if run.data.layout.negative_media:
            self._count_negatives(run)
        gathered = run.ranks.gather((self._found, self._rescued))
        new_bad = sorted(item for items, _ in gathered for item in items)
        _count_rescues(run, [sample for _, samples in gathered for sample in samples])
        drawn = (run.step - self._counted_until) * run.plan.global_batch
        self._found, self._rescued, self._counted_until = [], [], run.step
        kept = math.exp(-drawn / _WINDOW)
        self._bad, self._drawn = self._bad * kept + len(new_bad), self._drawn * kept + drawn
        if not new_bad:
            return
        path, example = run.store.bad_samples, new_bad[0][1]
        if not run.counts["bad_samples"]:
            log.warning(f"{example.file}: {example.key}: {example.reason}. Bad samples are replaced; see {path}")
        run.counts["bad_samples"] += len(new_bad)
        if run.ranks.is_first:
            self._list(run, new_bad)
        if is_too_many(self._bad, self._drawn, run.config.max_bad_share):
            run.request_stop(
                WRONG_INPUT,
                f"{self._bad / self._drawn:.1%} of recent samples are unusable, more than --max-bad-share "
                f"{run.config.max_bad_share:g}; for example {example.file}: {example.key}: {example.reason}. "
                "The run is "
                f"saved, and {path} lists them. Repair the data or raise the limit, then run the same command.",
            )

    def _count_negatives(self, run: Run) -> None:
        found, self._negatives = sorted(item for items in run.ranks.gather(self._negatives) for item in items), []
        if not found:
            return
        if not run.counts["bad_negatives"]:
            log.warning(f"{': '.join(found[0][1])}. Such negatives are left out; see {run.store.bad_samples}")
        run.counts["bad_negatives"] += len(found)
        if run.ranks.is_first:
            self._list(run, found)
        drawn = run.plan.samples_seen(run.step) * run.data.layout.negative_media
        if is_too_many(run.counts["bad_negatives"], drawn, run.config.max_bad_share):
            run.request_stop(
                WRONG_INPUT,
                f"{run.counts['bad_negatives'] / drawn:.1%} of the negative images are unusable, more than "
                f"--max-bad-share {run.config.max_bad_share:g}; for example {': '.join(found[0][1])}. "
                "The run is saved. Repair the data or raise the limit, then run the same command.",
            )

    def _list(self, run: Run, new_bad: list[tuple[int, BadSample]]) -> None:
        if len(self._listed) > _REMEMBERED:
            self._listed.clear()
        with open(run.store.bad_samples, "a", encoding="utf-8") as file:
            for step, bad in new_bad:
                if (identity := hash((bad.file, bad.key))) not in self._listed:
                    self._listed.add(identity)
                    shown = {name: redacted(text) for name, text in bad._asdict().items()}  # a table may hold URLs
                    file.write(json_line({"step": step, **shown}))
