"""Which ranks share a folder, and bringing files to those that do not."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from dali_pipe.base.team import Team
from dali_pipe.storage import fs

_PIECE = 4 << 20


class Disks:
    """Each disk goes by the first rank that sees it."""

    def __init__(self, team: Team, folder: Path) -> None:
        self.team, self._folder = team, folder
        self.of_rank = self._find() if team.size > 1 else [0]
        self.own = self.of_rank[team.rank]
        self.ranks = {disk: [rank for rank, of in enumerate(self.of_rank) if of == disk] for disk in {*self.of_rank}}

    def _find(self) -> list[int]:
        """Paths and host names would not tell: a network disk may be mounted anywhere."""
        team, name = self.team, self.team.broadcast(uuid.uuid4().hex, 0)
        markers = [self._folder / f".{name}-{rank}.tmp" for rank in range(team.size)]
        with contextlib.suppress(OSError):
            markers[team.rank].touch()
        are_written = team.gather(markers[team.rank].exists())
        seen = (rank for rank, marker in enumerate(markers) if marker.exists())
        firsts = team.gather(next(seen) if are_written[team.rank] else are_written.index(False))
        with contextlib.suppress(OSError):
            markers[team.rank].unlink()
        return firsts

    @property
    def leads(self) -> bool:
        return self.own == self.team.rank

    def share(self, count: int) -> range:
        """This rank's part of work that is done once on each disk."""
        return range(self.ranks[self.own].index(self.team.rank), count, len(self.ranks[self.own]))

    def hand_over(self, groups: Iterable[tuple[Sequence[Path], Iterable[int]]]) -> None:
        """Sends each group of this rank's files to some other disks, where they appear whole and in their order."""
        arriving: dict[str, tuple[contextlib.ExitStack, BinaryIO]] = {}

        def pieces() -> Iterator[tuple[int, tuple[str, bytes]]]:
            for files, disks in groups:
                # Ranks take their counterparts, so that all of a node's connections work.
                ranks = [self.ranks[disk][self.team.rank % len(self.ranks[disk])] for disk in disks]
                for path in filter(Path.exists, files if ranks else ()):
                    with open(path, "rb") as file:
                        name, piece = str(path.relative_to(self._folder)), None
                        while piece != b"":
                            piece = file.read(_PIECE)
                            yield from ((rank, (name, piece)) for rank in ranks)

        def receive(parcel: tuple[str, bytes]) -> None:
            name, piece = parcel
            if name not in arriving:
                stack = contextlib.ExitStack()
                arriving[name] = stack, stack.enter_context(fs.cache_write(self._folder / name))
            arriving[name][1].write(piece)
            if not piece:
                arriving.pop(name)[0].close()

        try:
            self.team.deliver(pieces(), receive)
        except BaseException as error:
            for stack, _ in arriving.values():  # which removes what has arrived of them
                stack.__exit__(type(error), error, None)
            raise

    def spread(self, files: Sequence[Path], is_whole: bool) -> None:
        """From the first disk that has them to all that lack them."""
        have = self.team.gather(is_whole)
        lacking = {disk for disk in self.ranks if not have[disk]}
        if lacking:
            self.hand_over([(files, lacking - {self.own})] if self.team.rank == have.index(True) else [])
