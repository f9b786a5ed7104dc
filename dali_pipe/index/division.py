"""Dividing the indexing of many parts among ranks and their cores, so that each is read once in the whole job."""

import contextlib
import gc
import heapq
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from dali_pipe.base.deadline import in_time
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import forked_pool, on_inherited, usable_cores
from dali_pipe.base.progress import LONG_SECONDS, check_room, in_bytes, in_time_units, progress
from dali_pipe.index.index_file import Summary
from dali_pipe.index.indexing import Indexer, Lookup, files_of
from dali_pipe.sources.discover import SourceFile
from dali_pipe.sources.record import suffix
from dali_pipe.storage import fs
from dali_pipe.storage.handover import Disks

log = logging.getLogger("daliclip")
Indexed = dict[SourceFile, Summary | str]  # each part's summary, or what is wrong with it
_WORTH_A_POOL = 4 << 20  # bytes to index
_LOOKUPS_AT_ONCE, _PARTS_COMPARED = 16, 8


@dataclass
class Division:
    """All ranks call `index`. Parts that are copies, each on its own node, count as different ones."""

    indexer: Indexer
    disks: Disks
    workers: int | None = None
    _wanted: dict[int, frozenset[SourceFile]] = field(default_factory=dict)  # by disk
    _lookups: dict[SourceFile, Lookup] = field(default_factory=dict)  # on this rank's disk

    def index(self, wanted: Sequence[SourceFile]) -> Indexed:
        """What a disk's first rank wants is on that disk afterwards."""
        team = self.disks.team
        parts = self._pool_wishes(wanted)
        found = team.gather(team.on_all(lambda: self._look_up(parts)))
        whole, related = dict[SourceFile, dict[int, Summary]](), dict[SourceFile, set[int]]()
        for disk, lookups in zip(self.disks.of_rank, found, strict=True):
            self._lookups |= lookups if disk == self.disks.own else {}
            for part, lookup in lookups.items():
                if lookup.summary:
                    whole.setdefault(part, {})[disk] = lookup.summary
                elif lookup.relative:
                    related.setdefault(part, set()).add(disk)
        missing = [part for part in parts if part not in whole]
        builders = self._assign(missing, related) if missing else {}
        results: Indexed = {part: of.get(self.disks.own) or of[min(of)] for part, of in whole.items()}
        results |= self._build_all(builders) if missing else {}

        def lacking(part: SourceFile) -> list[int]:
            have = whole.get(part) or {self.disks.of_rank[builders[part]]}
            return [disk for disk, wishes in self._wanted.items() if part in wishes and disk not in have]

        if len(self.disks.ranks) > 1:
            own = [part for part in found[team.rank] if part in whole and min(whole[part]) == self.disks.own]
            own += [part for part in missing if builders[part] == team.rank]
            usable = ((part, result) for part in own if isinstance(result := results[part], Summary))
            self.disks.hand_over((files_of(self.indexer.path(*pair)), lacking(pair[0])) for pair in usable)
            self._note({result.tokenization for result in results.values() if isinstance(result, Summary)})
        return results

    def _pool_wishes(self, wanted: Sequence[SourceFile]) -> list[SourceFile]:
        """Most disks want the same, so each list travels once."""
        team, names = self.disks.team, self.disks.team.gather(digest(wanted))
        firsts = {names[disk]: disk for disk in sorted(self.disks.ranks, reverse=True)}
        lists = {name: team.broadcast(wanted, disk) for name, disk in sorted(firsts.items())}
        sets = {name: frozenset(listed) for name, listed in lists.items()}
        self._wanted = {disk: sets[names[disk]] for disk in self.disks.ranks}
        return list(dict.fromkeys(part for listed in lists.values() for part in listed))

    def _look_up(self, parts: list[SourceFile]) -> dict[SourceFile, Lookup]:
        """Of the disks that do not want a part, and so most likely have it, one looks."""
        disks, wanted = self.disks, self._wanted[self.disks.own]

        def is_ours(at: int, part: SourceFile) -> bool:
            others = sorted(disk for disk, wishes in self._wanted.items() if part not in wishes)
            return others[at % len(others)] == disks.own

        parts = [part for at, part in enumerate(parts) if part in wanted or is_ours(at, part)]
        parts = [parts[at] for at in disks.share(len(parts))]
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as pool:
            lookups = pool.map(lambda part: self.indexer.look_up(part, may_read=part in wanted), parts)
            return dict(zip(parts, lookups, strict=True))

    def _note(self, tokenizations: set[str]) -> None:
        for name in tokenizations if self.disks.leads else ():
            with contextlib.suppress(OSError):  # building will say so
                self.indexer.note_tokenization(name)

    def _assign(self, parts: list[SourceFile], related: dict[SourceFile, set[int]]) -> dict[SourceFile, int]:
        """The largest first, each to the rank with the least work of those that can do it."""
        disks, own = self.disks, [part for part in parts if part in self._wanted[self.disks.own]]
        some = own[:: len(own) // _PARTS_COMPARED + 1]

        def sees_the_same() -> bool:  # ranks that share a cache may still have copies of their own
            stats = zip(some, fs.stat_all([part.path for part in some]), strict=True)
            return all(stat and (stat.is_folder or stat[2:4] == (part.stamp, part.changed)) for part, stat in stats)

        can_read = disks.team.gather(disks.team.on_all(lambda: disks.leads or sees_the_same()))
        loads = {disk: [(0, rank) for rank in ranks if can_read[rank]] for disk, ranks in disks.ranks.items()}
        builders = {}
        for part in sorted(parts, key=lambda part: -part.size):
            able = related.get(part) or [disk for disk, wishes in self._wanted.items() if part in wishes]
            load, builders[part] = (heap := min((loads[disk] for disk in able), key=lambda heap: heap[0]))[0]
            heapq.heapreplace(heap, (load + part.size, builders[part]))
        return builders

    def _build_all(self, builders: dict[SourceFile, int]) -> Indexed:
        team, total = self.disks.team, sum(part.size for part in builders)
        own = [part for part, rank in builders.items() if rank == team.rank]
        busy = {*builders.values()}
        workers = self.workers or max(team.cores, usable_cores() // len(busy), 1)
        self._note({self._lookups[part].tokenization for part in builders.keys() & self._lookups.keys()})
        sizes = defaultdict[str, list[int]](list)  # of the parts that this disk will have the indexes of, by suffix
        for part in self._wanted[self.disks.own] & builders.keys():
            sizes[suffix(part.path)].append(part.size)
        unmeasured = {kind: (sum(of), sum(of) / len(of)) for kind, of in sizes.items() if len(of) > 1}

        def look_ahead(part: SourceFile, summary: Summary, seconds_a_byte: float) -> None:
            """From one part of a usual size to the others of its kind."""
            written = files_of(self.indexer.path(part, summary))[-1 if self._lookups[part].relative else 0 :]
            size, _ = unmeasured.pop(suffix(part.path))
            room = sum(file.stat().st_size for file in written if file.exists()) * (size / part.size - 1)
            check_room(self.indexer.cache.folder, room, f"the index of {len(builders):,} files")
            if 2 * size > total and (seconds := seconds_a_byte * sum(of.size for of in own)) > LONG_SECONDS:
                log.info(
                    f"indexing {len(builders):,} files ({in_bytes(total)}) on {len(busy)} rank(s) takes about "
                    f"{in_time_units(seconds)}, and {in_bytes(room)} in {self.indexer.cache.folder}"
                )

        def build(advance: Callable[[int], None]) -> Indexed:
            results: Indexed = {}
            began = time.monotonic()
            for part, result in in_time(self._built(own, workers, advance if len(builders) == 1 else int), "indexing"):
                results[part] = result
                advance(part.size * (len(builders) > 1))
                if isinstance(result, Summary) and 2 * part.size > unmeasured.get(suffix(part.path), (0, math.inf))[1]:
                    look_ahead(part, result, (time.monotonic() - began) / part.size / min(workers, len(own)))
            return results

        with progress(team, "indexing", *((total, "B") if len(builders) > 1 else (None, " samples"))) as advance:
            results = team.on_all(lambda: build(advance))
        return {part: result for of_rank in team.gather(results) for part, result in of_rank.items()}

    def _built(
        self, parts: list[SourceFile], workers: int, advance: Callable[[int], object]
    ) -> Iterator[tuple[SourceFile, Summary | str]]:
        indexer = self.indexer
        shares_parts = len(parts) >= (2 if indexer.codec.is_quick else min(workers, 4))
        is_worth_it = sum(part.size for part in parts) > _WORTH_A_POOL and (shares_parts or not indexer.codec.is_quick)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_without_collections())
            pool = stack.enter_context(forked_pool(workers, indexer)) if workers > 1 and is_worth_it else None
            if pool and shares_parts:
                futures = {pool.submit(on_inherited, Indexer.build, part, self._lookups[part]): part for part in parts}
                yield from ((futures[future], future.result()) for future in as_completed(futures))
            else:
                yield from ((part, indexer.build(part, self._lookups[part], pool, advance)) for part in parts)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A shard's samples all live until its end, so frequent collections would only walk over them again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(200_000, thresholds[0]), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
