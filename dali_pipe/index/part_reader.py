"""Reading a shard's bytes only for as long as they are the ones that were indexed."""

from collections.abc import Sequence

from dali_pipe.base.errors import InputError
from dali_pipe.index.catalogue import Part
from dali_pipe.index.dataset import Dataset
from dali_pipe.storage import checksums, fs


class PartReader:
    """Each read also yields the file's size, times or ETag. Where those have moved, the checksums decide."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._doubted: set[str] = set()

    def read(self, part: Part, pieces: Sequence[tuple[int, int]]) -> list[bytes]:
        path = part.file.path
        if path not in self._doubted:
            data, now = fs.read_pieces_and_stat(path, pieces, part.file.size)
            if (now.stamp, now.changed) == (part.file.stamp, part.file.changed):
                return data
            if not part.summary.checksums_at:
                raise _replaced(path)
            self._doubted.add(path)
        return [self._read_verified(part, *piece) for piece in pieces]

    def _read_verified(self, part: Part, start: int, stop: int) -> bytes:
        path, size = part.file.path, part.file.size
        first, end = start - start % checksums.BLOCK, min(size, stop + -stop % checksums.BLOCK)
        if (now := fs.stat(path)) and now.size != size:
            raise _replaced(path)
        step = 1 << 30  # a member at the limit, with its neighbours, is more than one read gives
        data = b"".join([fs.read_range(path, at, min(step, end - at)) for at in range(first, end, step)])
        expected = checksums.stored(self._dataset.index_of(part), part.summary.checksums_at, first, end)
        if checksums.of_bytes(data) != expected:
            raise _replaced(path)
        return data[start - first : stop - first]


def _replaced(path: str) -> InputError:
    return InputError(
        f"{path}: has changed since it was indexed, so its media may no longer match their captions. "
        "Put the old file back, or run again to index it as it is now."
    )
