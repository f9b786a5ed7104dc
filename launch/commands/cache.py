"""daliclip cache."""

import os
import time

from dali_pipe.base.errors import InputError
from dali_pipe.base.progress import in_bytes, in_time_units
from dali_pipe.storage import fs
from dali_pipe.storage.cache import Cache
from dali_pipe.tools.cache_contents import Holding, survey
from launch.commands.table import print_table
from launch.parsing.settings import CacheSettings


def _row(holding: Holding) -> list[str]:
    first, *others = holding.sources or ["(unknown: an earlier release's, or temporary)"]
    age = f"{in_time_units(max(0, time.time() - holding.used_at))} ago" if holding.used_at else ""
    return [
        first + f" and {len(others)} more" * bool(others),
        in_bytes(holding.sizes.total()),
        f"in use on {', '.join(sorted(holding.hosts)[:3])}" if holding.hosts else age,
        ", ".join(f"{kind} {in_bytes(size)}" for kind, size in holding.sizes.most_common()),
    ]


def run_cache(settings: CacheSettings) -> None:
    if (given := settings.index_dir) and not fs.is_remote(given) and not os.path.isdir(fs.absolute(given)):
        raise InputError(f"--index-dir {given}: no such folder")
    for place, holdings in survey(Cache.at(settings.index_dir), settings.prune).items():
        unused = sum(size for holding in holdings for size in holding.unused.values())
        holdings = sorted((of for of in holdings if of.sizes), key=lambda holding: -(holding.used_at or 0))
        total = sum(holding.sizes.total() for holding in holdings)
        if holdings:
            print_table([["source", "size", "last used", "what"], *map(_row, holdings)])
        if settings.prune:
            print(f"{place}: removed {in_bytes(unused)}, and kept {in_bytes(total - unused)} that live jobs may use")
        else:
            print(f"{place}: holds {in_bytes(total)}, of which --prune would remove {in_bytes(unused)}")
