"""The parts of some sources with their summaries, kept in one file, which spares opening every index."""

import contextlib
import dataclasses
import json
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.base.team import ALONE, Team
from dali_pipe.index import index_file
from dali_pipe.index.division import Division, Indexed
from dali_pipe.index.index_file import Labelling, Summary
from dali_pipe.index.indexing import Indexer, entry_name, index_path, make_indexer, reading_key
from dali_pipe.index.labels import words_to_caption_with
from dali_pipe.index.option_checks import check_options
from dali_pipe.index.scan_report import ScanReport, report_on
from dali_pipe.index.tokens import Tokenizer
from dali_pipe.sources.discover import Listing, SourceFile, cut_split, discover
from dali_pipe.sources.record import SourceOptions
from dali_pipe.sources.sets import DescribedSet, Sources, single_sources
from dali_pipe.sources.splits import wanted_splits
from dali_pipe.storage import fs
from dali_pipe.storage.cache import locked
from dali_pipe.storage.handover import Disks

_PROBLEMS_SHOWN = 30
_MOST_OPENED = 1000  # indexes; of more, only the names are looked for
# It asks for the indexes of some parts, to be read with some options, and is sent their summaries.
_Refreshing = Generator[tuple[SourceOptions, list[SourceFile]], Indexed, None]


class Part(NamedTuple):
    source: int
    file: SourceFile
    summary: Summary


def report_problems(problems: list[str]) -> None:
    problems = list(dict.fromkeys(problems))
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more"] if len(problems) > _PROBLEMS_SHOWN else []
        raise InputError("\n  ".join([f"{len(problems)} files cannot be used:", *problems[:_PROBLEMS_SHOWN], *more]))


def labellings(indexes: Sequence[Path]) -> list[Labelling]:
    return [footer[1] for index in indexes if (footer := index_file.read_summary(index))]


def is_indexed(sources: Sources, tokenizer: Tokenizer, options: SourceOptions, index_dir: str | None) -> bool:
    return Catalogue(single_sources(sources), make_indexer(tokenizer, options, index_dir), False).path.exists()


class Catalogue:
    def __init__(self, sets: Sequence[DescribedSet], indexer: Indexer, has_borrowed_options: bool) -> None:
        self._sets, self._indexer, self._has_borrowed_options = sets, indexer, has_borrowed_options
        self.source_options = [single.options(indexer.options) for single in sets]
        for chosen in self.source_options:
            check_options(chosen)
        self.parts: list[Part] = []
        self.understood: list[ScanReport] = []  # of each source, if this process has looked at the files
        self._sources = [single.source for single in sets]
        reading = [(reading_key(options), options.classes) for options in self.source_options]
        self.path = indexer.cache.folder / f"{digest(reading, self._sources, indexer.codec.fingerprint)}.catalogue"

    def open(self, team: Team, workers: int | None) -> None:
        """One rank for each disk checks the files, and all ranks index what is new. The others then read its result."""
        disks = Disks(team, self._indexer.cache.folder)
        # Jobs that share a cache take turns, so that only the first one builds.
        with locked(self.path.with_suffix(".lock")) if team.is_first else contextlib.nullcontext():
            self._follow(self._refresh() if disks.leads else None, disks, workers)
        expected = team.broadcast(self._content(), 0)

        def agree() -> None:
            if not disks.leads:
                self.read()
            if not disks.leads and self._content() != expected:  # the cache is read-only, or its news are late
                self._follow(self._refresh(), Disks(ALONE, self._indexer.cache.folder), workers)
            if self._content() != expected:
                raise InputError(f"{' '.join(self._sources)}: has other content there than on rank 0")

        team.on_all(agree, names_rank=True)

    def _content(self) -> str:
        return digest([(part.source, part.summary.digest) for part in self.parts])

    def _follow(self, refreshing: _Refreshing | None, disks: Disks, workers: int | None) -> None:
        team = disks.team
        answer: Indexed | None = None

        def ask() -> tuple[SourceOptions, list[SourceFile]] | None:
            with contextlib.suppress(StopIteration):
                return refreshing.send(answer) if refreshing else None  # type: ignore[arg-type]
            return None

        while True:
            request = team.on_all(ask, names_rank=True)
            asked = team.gather(request and (request[0], self._indexer.part_count))
            if not any(asked):
                return
            answer = {}
            for options, count in dict.fromkeys(filter(None, asked)):
                indexer = dataclasses.replace(self._indexer, options=options, part_count=count)
                is_own = request and asked[team.rank] == (options, count)
                results = Division(indexer, disks, workers).index(request[1] if request and is_own else [])
                answer = results if is_own else answer

    def read(self) -> None:
        try:
            with open(self.path, encoding="ascii") as file:
                header = json.loads(file.readline())
                rows = map(json.loads, file)
                self.parts = [Part(row[0], SourceFile(*row[1]), Summary.from_json(row[2])) for row in rows]
            for number, words in enumerate(header["class_words"]):
                self._caption_with(number, words and tuple(map(tuple, words)))
        except (OSError, ValueError):
            self.parts = []

    def _caption_with(self, source: int, words: tuple[tuple[str, str], ...] | None) -> None:
        self.source_options[source] = dataclasses.replace(self.source_options[source], class_words=words)

    def _refresh(self) -> _Refreshing:
        self.read()
        listings, catalogued = list(map(discover, self._sources)), (self.parts, self.source_options[:])
        keys = list(map(reading_key, self.source_options))
        known = {(keys[part.source], part.file): part.summary for part in self.parts}
        for number in range(len(self._sources)):  # so that the result does not depend on what the cache held
            self._caption_with(number, None)
        yield from self._index(listings, known)
        for number, listing in enumerate(listings):
            stated = {name for summary in self._summaries(number) for name in summary.findings.stated_splits}
            wanted = wanted_splits(cut_split(self._sources[number])[1]) or set()
            if listing.every_part and stated - wanted and not self._indexer.options.is_format_1:
                listings[number] = listing._replace(parts=listing.every_part)  # a field outranks a path
                yield from self._index(listings, known)
        if self._settle_class_words():
            yield from self._index(listings, known)
        for number, (source, listing) in enumerate(zip(self._sources, listings, strict=True)):
            self.understood.append(report_on(source, listing, self._summaries(number)))
        if (self.parts, self.source_options) != catalogued:
            header = {"class_words": [options.class_words for options in self.source_options]}
            with contextlib.suppress(OSError), fs.cache_write(self.path) as file:
                file.writelines(json.dumps(row).encode() + b"\n" for row in (header, *self.parts))

    def _summaries(self, source: int) -> list[Summary]:
        return [part.summary for part in self.parts if part.source == source]

    def _index_of(self, key: str, file: SourceFile, summary: Summary) -> Path:
        return index_path(self._indexer.cache.folder, key, file, summary.revision, summary.tokenization)

    def _settle_class_words(self) -> bool:
        """Whether some part made captions from its labels in other words than the whole set's classes have."""
        for number in {part.source for part in self.parts if part.summary.findings.has_label_captions}:
            key = reading_key(options := self.source_options[number])
            found = labellings([self._index_of(key, *part[1:]) for part in self.parts if part.source == number])
            is_shared = self._has_borrowed_options and not self._sets[number].classes
            self._caption_with(number, words_to_caption_with(found, options, is_shared))
        return any(options.class_words for options in self.source_options)

    def _intact(self, stored: dict[tuple[str, SourceFile], Summary]) -> dict[tuple[str, SourceFile], Summary]:
        """None, if the tokenizer has changed."""
        paths = {named: self._index_of(*named, summary) for named, summary in stored.items()}
        if len(stored) > _MOST_OPENED:
            present = {name for folder in {path.parent for path in paths.values()} for name in fs.children(str(folder))}
            intact = [named for named, path in paths.items() if path.name in present]
        else:
            footers = {named: index_file.read_summary(path) for named, path in paths.items()}
            intact = [named for named, footer in footers.items() if footer and footer[0].digest == stored[named].digest]
        some = intact[:: len(intact) // _MOST_OPENED + 1]
        indexer = dataclasses.replace(self._indexer, part_count=len(some))
        are_current = all(indexer.has_current_tokens(paths[named], stored[named]) for named in some)
        return {named: stored[named] for named in intact} if are_current else {}

    def _index(self, listings: list[Listing], known: dict[tuple[str, SourceFile], Summary]) -> _Refreshing:
        """`known` has the summaries of the catalogue, by reading key and file."""
        indexer, keys = self._indexer, list(map(reading_key, self.source_options))
        listed = [(number, file) for number, listing in enumerate(listings) for file in listing.parts]
        indexer.part_count = max(1, len(listed))
        if listed:
            indexer.cache.use(self._sources, [self.path.stem, *(entry_name(keys[at], file) for at, file in listed)])
        stored = {
            (keys[number], file): summary for number, file in listed if (summary := known.get((keys[number], file)))
        }
        results: dict[tuple[str, SourceFile], Summary | str] = dict(self._intact(stored))
        for key, options in dict(zip(keys, self.source_options, strict=True)).items():
            if missing := [file for number, file in listed if keys[number] == key and (key, file) not in results]:
                indexed = yield options, missing
                results |= {(key, file): indexed[file] for file in missing}
        problems = [problem for listing in listings for problem in listing.problems]
        report_problems(problems + [result for result in results.values() if isinstance(result, str)])
        self.parts = [Part(number, file, cast(Summary, results[keys[number], file])) for number, file in listed]
