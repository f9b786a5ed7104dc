"""An indexed set: the parts of one or more sources, with their samples numbered straight through."""

import bisect
import copy
import functools
import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.base.team import ALONE, Team
from dali_pipe.index import index_file
from dali_pipe.index.catalogue import Catalogue, Part, labellings
from dali_pipe.index.index_file import ID_BITS, Entries, Entry, Findings, Labelling
from dali_pipe.index.indexing import beside, entry_name, index_path, make_indexer, reading_key
from dali_pipe.index.labels import classes_of_parts
from dali_pipe.index.option_checks import chosen_options, report_option
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.sources.caption_json import usual_folders
from dali_pipe.sources.classes import Classes
from dali_pipe.sources.paths import ROWS_SEEN, find_base
from dali_pipe.sources.record import SourceOptions, suffix
from dali_pipe.sources.sets import DescribedSet, Sources, single_sources
from dali_pipe.storage import checksums, credentials, fs, hub

_WORTH_SKIPPING = 64  # entries of an index
_MAX_SOURCES = 1 << (62 - ID_BITS)


def file_of(part: Part, entry: Entry) -> str | None:
    """The path of a sample's media, if that is a file of its own."""
    path = entry.texts().path if entry.place == index_file.OWN_FILE else None
    return path and fs.join(part.summary.base, path)


def checksum_of(path: Any) -> bytes:
    if not (stat := fs.stat(path)) or stat.is_folder:
        raise InputError(f"{path}: no such file")
    return checksums.of_file(path)


class Dataset:
    """Finds, indexes and tokenizes `sources`, or opens what the cache already has for them.

    The ranks of a `team` all open it together, and share the work.
    With `borrowed_options`, as for validation data, a column that the samples lack is no error.
    """

    def __init__(
        self,
        sources: Sources,
        tokenizer: Tokenizer,
        options: SourceOptions | None = None,
        index_dir: str | os.PathLike | None = None,
        *,
        workers: int | None = None,
        team: Team = ALONE,
        borrowed_options: bool = False,
    ) -> None:
        self.sets = single_sources(sources)
        self.sources = [single.source for single in self.sets]
        if not 0 < len(self.sources) <= _MAX_SOURCES:
            raise InputError(f"give between 1 and {_MAX_SOURCES} sources; a pattern or folder counts as one")
        indexer = make_indexer(tokenizer, options, index_dir)
        self.context_length, self.pad_id = indexer.codec.context_length, indexer.codec.pad_id
        self.tokenizer_fingerprint = indexer.codec.fingerprint
        self.options, self.cache, self._has_borrowed_options = indexer.options, indexer.cache, borrowed_options
        is_weighted = len(self.sets) > 1 and any(single.weight for single in self.sets)
        self.weights = tuple(single.weight or 0.0 for single in self.sets if is_weighted)
        self.selection: Path | None = None  # holds the numbers that this view's samples have in the whole
        self.left_out_queries = frozenset[int]()  # of the judgements, by `name_to_id` of their `query_name`
        catalogue = Catalogue(self.sets, indexer, borrowed_options)
        judged_by = [path for of in self.sets[:1] if of.queries for path in (of.queries, of.judgements)]
        self._judged_by = team.on_first(lambda: list(map(checksum_of, judged_by)))
        catalogue.open(team, workers)
        self.source_options, self.understood = catalogue.source_options, catalogue.understood
        self._reading_keys = list(map(reading_key, self.source_options))
        self._adopt(team.on_all(lambda: list(map(self._located, catalogue.parts)), names_rank=True))
        self._report_options(borrowed_options)

    def __len__(self) -> int:
        return self._firsts[-1] if self.selection is None else len(self.numbers)

    def __getstate__(self) -> dict[str, object]:
        """A child process must reach the same files."""
        access = credentials.known(), hub.commits
        return {name: value for name, value in vars(self).items() if name != "numbers"} | {"access": access}

    def __setstate__(self, state: dict[str, Any]) -> None:
        secrets, commits = state.pop("access")
        credentials.adopt(secrets)
        hub.commits.update(commits)
        vars(self).update(state)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        assert self.selection
        return np.asarray(np.load(self.selection, mmap_mode="r"))

    def in_whole(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The numbers that these samples have before any selection."""
        return self.numbers[start:stop] if self.selection else np.arange(start, len(self) if stop is None else stop)

    def view(self, selection: Path | None, name: str = "") -> "Dataset":
        """Some of the samples, or with None all of them again. See `dali_pipe.selection.subsets`."""
        view = copy.copy(self)
        view.selection = selection
        view._adopt(self.parts)
        view.fingerprint = digest(view.fingerprint, name) if selection else view.fingerprint
        return view

    def with_further_files(self) -> "Dataset":
        """All the samples, and after them the files that only negatives and queries name."""
        view, having = self.view(None), [part for part in self.parts if part.summary.findings.further_files]
        view._adopt(self.parts + [part._replace(summary=part.summary.of_further_files()) for part in having])
        return view

    @property
    def roles(self) -> set[str]:
        """See `dali_pipe.sources.roles`."""
        return {role for part in self.parts for role in part.summary.findings.roles}

    @property
    def is_ranked(self) -> bool:
        """Whether it is scored by ranking its documents for queries."""
        return bool(self.sets[0].queries or self.roles & {"queries", "titles"})

    def of_source(self, number: int) -> "Dataset":
        """All the samples of one source."""
        view = self.of_parts([at for at, part in enumerate(self.parts) if part.source == number])
        view.options = self.source_options[number]
        return view

    def of_parts(self, places: Sequence[int]) -> "Dataset":
        """All the samples of some parts."""
        view = copy.copy(self)
        view.selection = None
        view._adopt([self.parts[at] for at in places])
        return view

    def metadata_of(self, part: Part, tokenizer: Tokenizer) -> Path:
        if not (path := beside(self.index_of(part), "metadata")).exists():
            indexer = make_indexer(tokenizer, self.source_options[part.source], self.cache.folder)
            indexer.add_metadata(part.file, self.index_of(part))
        return path

    def metadata_files(self, tokenizer: Tokenizer) -> list[Path]:
        return [self.metadata_of(part, tokenizer) for part in self.parts]

    def spans(self) -> list[range]:
        """Each part's samples, by their numbers in this view."""
        firsts = self._firsts if self.selection is None else self.numbers.searchsorted(self._firsts).tolist()
        return list(itertools.starmap(range, itertools.pairwise(firsts)))

    def source_sizes(self) -> list[int]:
        sizes = [0] * len(self.sources)
        for part, span in zip(self.parts, self.spans(), strict=True):
            sizes[part.source] += len(span)
        return sizes

    def total(self, count: str) -> int:
        """The sum of one of `Summary`'s counts, before any selection."""
        return sum(getattr(part.summary, count) for part in self.parts)

    def labels(self) -> list[str]:
        labels = {label for labelling in self._labellings() for label in labelling.labels}
        unseen = set(labels if self.selection else ())
        for start in range(0, len(self), ROWS_SEEN):
            if not unseen:
                break
            stretches = self.entries(start, min(start + ROWS_SEEN, len(self)))
            unseen -= {label for _, entries in stretches for entry in entries for label in entry.texts().labels}
        return sorted(labels - unseen)

    def classes(self) -> Classes:
        """Of the whole set, whatever is selected."""
        labellings = self._labellings()
        lists = {(self.source_options[part.source].classes, self.sets[part.source].templates) for part in self.parts}
        if len(lists) > 1:  # a label may mean another class in each
            classes = classes_of_parts(labellings, SourceOptions(), False)
            return classes._replace(words=("",) * len(classes.names), is_pooled=True)
        first = self.parts[0].source
        return classes_of_parts(
            labellings, self.source_options[first], self._shares_classes(first), self.sets[first].templates
        )

    def _shares_classes(self, source: int) -> bool:
        return self._has_borrowed_options and not self.sets[source].classes

    def is_named_in(self, sets: Sequence[DescribedSet]) -> bool:
        """Whether each of its sources is among them, with the same selection."""
        ours, theirs = ({(of.source, of.where, of.keys, of.max_samples) for of in some} for some in (self.sets, sets))
        return ours <= theirs

    def _labellings(self) -> list[Labelling]:
        return labellings([self.index_of(part) for part in self.parts if part.summary.findings.has_classes])

    def index_of(self, part: Part) -> Path:
        return index_path(self.cache.folder, self._reading_keys[part.source], part.file, *part.summary[-2:])

    def name_of(self, part: Part) -> str:
        """Changes when its file does, and not with the tokenizer."""
        return f"{entry_name(self._reading_keys[part.source], part.file)}-{part.summary.revision}"

    def entries(self, start: int, stop: int) -> Iterator[tuple[Part, Entries]]:
        """The index entries of a range of samples, part by part."""
        if self.selection is None:
            yield from self._entries_of_whole(start, stop)
            return
        numbers, done = self.numbers[start:stop].tolist(), 0
        while done < len(numbers):
            first = numbers[done]
            end = bisect.bisect_left(numbers, self._firsts[bisect.bisect_right(self._firsts, first)], done)
            if numbers[end - 1] - first > _WORTH_SKIPPING * (end - done - 1):
                end = done + 1
            ((part, entries),) = self._entries_of_whole(first, numbers[end - 1] + 1)
            yield part, entries.keep([number - first for number in numbers[done:end]])
            done = end

    def entry(self, number: int) -> tuple[Part, Entry]:
        ((part, (entry,)),) = self.entries(number, number + 1)
        return part, entry

    def _entries_of_whole(self, start: int, stop: int) -> Iterator[tuple[Part, Entries]]:
        while start < stop:
            number = bisect.bisect_right(self._firsts, start) - 1
            part, first, end = self.parts[number], self._firsts[number], min(stop, self._firsts[number + 1])
            path = str(self.index_of(part))
            read = functools.partial(Entries, path, part.summary.records_at, start - first, end - first)
            yield part, fs.with_retries(path, read)
            start = end

    def identities(self, number: int, part: Part, entry: Entry) -> tuple[int, int]:
        """Ids of a sample's image and of its positives. The source's number in the top bits keeps sources apart."""
        scope = part.source << (ID_BITS + 1)
        if not (entry.media_id or entry.pair_id):
            return scope | number, scope | number
        named = scope | 1 << ID_BITS
        folder = self._bases[part.summary.base] if entry.place == index_file.OWN_FILE else 0
        media = named | entry.media_id ^ folder if entry.media_id else scope | number
        return media, named | entry.pair_id if entry.pair_id else media

    def media_stamp(self, part: Part | None = None) -> str:
        """Changes when the media, or one part's, may have, unlike `fingerprint`. Looks at every loose file."""
        if part is None:
            return digest(list(map(self.media_stamp, self.parts)))
        stamps = [digest(paths, fs.stat_all(paths)) for paths in self._loose_files(part)]
        return digest(part.summary.findings.content or self.name_of(part), stamps)

    def count_missing_files(self) -> int:
        return sum(fs.count_missing(paths) for part in self.parts for paths in self._loose_files(part))

    def _loose_files(self, part: Part) -> Iterator[list[str]]:
        for start in range(0, part.summary.samples if part.summary.base else 0, ROWS_SEEN):
            yield [fs.join(part.summary.base, name) for name in dict.fromkeys(self._own_files(part, start))]

    def lacking(self, option: str) -> bool:
        """Whether no sample has the field that this option names."""
        if option == "classes":
            return not self.classes().column_of
        findings = [part.summary.findings for part in self.parts]
        return any(option in finding.lacking for finding in findings) and not any(
            option in finding.used for finding in findings
        )

    def mixed_splits(self) -> str | None:
        """The complaint, if held-out and other samples came together unasked."""
        return next(filter(None, (report.mixed_splits for report in self.understood)), None)

    def spread(self, count: int) -> Iterator[tuple[Part, Entry]]:
        """About so many samples, from all over the set."""
        for start in range(0, len(self), 16)[:: len(self) // count + 1]:
            for part, entries in self.entries(start, min(start + 16, len(self))):
                yield from ((part, entry) for entry in entries)

    def _own_files(self, part: Part, start: int) -> list[str]:
        """The paths in a stretch of a part's rows."""
        stop = min(start + ROWS_SEEN, part.summary.samples)
        entries = Entries(str(self.index_of(part)), part.summary.records_at, start, stop)
        return [entry.texts().path or "" for entry in entries if entry.place == index_file.OWN_FILE]

    def _located(self, part: Part) -> Part:
        """Unless a table's files lie beside it, where they are depends on the working directory, so look again."""
        table = part.file.path
        is_known = self.source_options[part.source].media_root or part.summary.base in (
            "",
            table,
            posixpath.dirname(table),
        )
        if is_known or not part.summary.samples:
            return part
        more_folders = usual_folders(table) if suffix(table.removesuffix(".gz")) == "json" else []
        base, _ = find_base(table, self._own_files(part, 0), None, more_folders)
        return part._replace(summary=part.summary._replace(base=base))

    def _report_options(self, are_borrowed: bool) -> None:
        """A set's own options are for it alone. Those of the command need fit only one of the other sources."""
        findings: list[dict[str, Findings]] = [{} for _ in self.sources]
        for part in self.parts:
            findings[part.source][part.file.path] = part.summary.findings
        for option, value in chosen_options(self.options).items():
            subject = [at for at, single in enumerate(self.sets) if not getattr(single, option)]
            report_option(option, value, {self.sources[at]: findings[at] for at in subject}, are_borrowed)
        for single, of_source in zip(self.sets, findings, strict=True):
            for option, value in chosen_options(single.options(SourceOptions())).items():
                if value == getattr(single, option):
                    report_option(option, value, {single.source: of_source}, borrowed=False)

    def _adopt(self, parts: list[Part]) -> None:
        self.parts = parts
        self._firsts = list(itertools.accumulate((part.summary.samples for part in parts), initial=0))
        self._bases = {base: number for number, base in enumerate(dict.fromkeys(part.summary.base for part in parts))}
        self.fingerprint = digest(self.tokenizer_fingerprint, [(part.source, part.summary.digest) for part in parts])
        for further in filter(None, [self.weights, self._judged_by]):
            self.fingerprint = digest(self.fingerprint, further)
