"""What a long pass tells of itself: the room that it needs, and one progress bar for all ranks."""

import contextlib
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tqdm import tqdm

from dali_pipe.base.errors import NoRoom
from dali_pipe.base.processes import HOUSEKEEPING
from dali_pipe.base.team import Team

log = logging.getLogger("daliclip")
LONG_SECONDS = 10.0  # a shorter pass gets no estimate
_TICK_SECONDS, _LINE_SECONDS = 0.5, 120.0


def in_bytes(size: float) -> str:
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    unit, scale = next((pair for pair in units if size >= pair[1]), ("kB", 1e3))
    return f"{size / scale:,.1f} {unit}"


def in_time_units(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60))
    unit, scale = next((pair for pair in units if seconds >= 2 * pair[1]), ("seconds", 1))
    return f"{seconds / scale:,.0f} {unit}"


def check_room(folder: Path, needed: float, doing: str, advice: str | None = None) -> None:
    free = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.absolute().parents)))).free
    if needed > free:
        advice = advice or "Make room (see `daliclip cache`), or choose another --index-dir."
        raise NoRoom(f"{folder}: {doing} needs about {in_bytes(needed)}, and only {in_bytes(free)} are free. {advice}")


@contextlib.contextmanager
def progress(team: Team, title: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts what this rank has done. Where a bar cannot be drawn, lines are logged."""
    name, own, ended = f"progress/{team.broadcast(uuid.uuid4().hex, 0)}", 0, threading.Event()

    def add(amount: int) -> int:
        nonlocal own
        own += amount
        return team.count(name, amount) if team.size > 1 else own

    def show() -> None:
        began = time.monotonic()
        line_at = began + LONG_SECONDS
        with tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=None, delay=1, smoothing=0) as bar:
            while not ended.wait(_TICK_SECONDS):
                done, now = add(0) if team.size > 1 else own, time.monotonic()
                bar.update(done - bar.n)
                if bar.disable and total and 0 < done < total and now >= line_at:
                    left, line_at = in_time_units((now - began) * (total - done) / done), now + _LINE_SECONDS
                    log.info(f"{title}: {done / total:.0%} done, and about {left} to go")
            bar.leave = False

    thread = threading.Thread(target=show, name=f"{HOUSEKEEPING} progress", daemon=True)
    if team.is_first:
        thread.start()
    try:
        yield add  # type: ignore[misc]
    finally:
        ended.set()
        if team.is_first:
            thread.join()
