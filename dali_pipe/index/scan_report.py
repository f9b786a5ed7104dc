"""How a source was understood, and what was left unused, in one line."""

import logging
import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dali_pipe.base.errors import InputError
from dali_pipe.index.index_file import Summary
from dali_pipe.sources.discover import Listing, cut_split
from dali_pipe.sources.record import suffix
from dali_pipe.sources.splits import NONE, how_to_choose, is_mixed, wanted_splits

log = logging.getLogger("daliclip")

_NAMED = 3  # files of one kind; more are counted


class ScanReport(NamedTuple):
    line: str
    mixed_splits: str | None  # the complaint, if held-out samples came along unasked


def report_on(source: str, listing: Listing, summaries: Sequence[Summary]) -> ScanReport:
    findings = [summary.findings for summary in summaries]
    splits = {name for finding in findings for name in finding.splits}
    if wanted := next((wanted_splits(part.split) for part in listing.parts), None):
        if not splits - {NONE}:
            raise InputError(f"{source}: has no splits: no file, folder, column or field names any")
        if wanted - splits:
            raise InputError(how_to_choose(cut_split(source)[0], splits))
    splits = listing.splits if is_mixed(listing.splits) else splits
    is_unasked = is_mixed(splits) and not cut_split(source)[1]
    ways = list(dict.fromkeys(finding.understood for finding in findings if finding.understood))
    parts = listing.parts
    table = f"{posixpath.basename(parts[0].path)}, " if len(parts) == 1 and not source.startswith(parts[0].path) else ""
    unused = _files(listing.unused) + [
        what if what.startswith("column") else f"{count:,} {what}"
        for what, count in sum((Counter(finding.unused) for finding in findings), Counter()).items()
    ]
    line = f"{source}: read as {table}{'; '.join(ways[:_NAMED])}"
    line += f". Not used: {', '.join(unused[:12])}{', ...' * (len(unused) > 12)}" if unused else ""
    return ScanReport(line, how_to_choose(source, splits) if is_unasked else None)


def _files(names: Sequence[str]) -> list[str]:
    counts = Counter(map(suffix, names))
    examples = {suffix(name): name for name in reversed(names)}
    few = [name for name in names if counts[suffix(name)] <= _NAMED]
    return few + [f"{count:,} files like {examples[kind]}" for kind, count in counts.items() if count > _NAMED]
