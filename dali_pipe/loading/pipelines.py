"""Running a DALI pipeline so that no file can crash it or fill the memory, and finding the files that it fails on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from dali_pipe.base.errors import StorageError, is_out_of_memory
from dali_pipe.loading import memory
from dali_pipe.media.header_check import Bytes
from dali_pipe.media.transform import Transform

_HEADERS_AT_ONCE = 4096
_MOST_GROWTH = 1.1  # of a batch over its pipeline's first. Evaluation's batches vary, since they lose bad samples


class Rejected(Exception):
    """DALI cannot take these rows as they are."""

    def __init__(self, rows: list[int]) -> None:
        super().__init__(rows)
        self.rows = rows


class Inputs(NamedTuple):
    """One row a sample."""

    encoded: Sequence[Bytes]
    extents: np.ndarray
    tokens: np.ndarray
    parameters: dict[str, np.ndarray]

    @classmethod
    def of_checked(cls, transform: Transform, checked: Sequence[tuple[Bytes, int, int]], train: bool) -> "Inputs":
        extents, count = np.array([item[1:] for item in checked]), len(checked)
        parameters = transform.parameters(extents, np.arange(count, dtype=np.uint64) if train else None)
        return cls([item[0] for item in checked], extents, np.zeros((count, 1), np.int64), parameters)


class _Failure(Exception):
    """Of one run of a pipeline."""


class _Renewed:
    """A pipeline that is built anew after a failure, which leaves it unusable."""

    def __init__(self, define: Callable[[], Pipeline]) -> None:
        self._define = define
        self._pipeline: Pipeline | None = None
        self._first_batch = 0

    def drop_if_outgrown(self, samples: int) -> None:
        """nvImageCodec turns the hardware decoder's share into a number of samples at the first batch, and keeps it.

        So a pipeline that was built for a few samples, as bisection does, would leave that decoder idle.
        """
        if samples > _MOST_GROWTH * self._first_batch:
            self._pipeline = None

    def run(self, encoded: TensorListCPU, **inputs: np.ndarray) -> tuple[Any, ...]:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is None:
            pipeline, self._first_batch = self._define(), len(encoded)
            pipeline.build()  # a missing driver or library shows here, where no sample gets the blame
        try:
            outputs = pipeline.run(encoded=encoded, **inputs)
        except (RuntimeError, ValueError, IndexError) as error:  # DALI maps its C++ exceptions to these
            if is_out_of_memory(error):
                raise
            raise _Failure(_cause(error)) from error
        self._pipeline = pipeline
        return outputs


def _cause(error: Exception) -> str:
    """DALI wraps its one telling line in a traceback of the graph's definition."""
    return str(error).rpartition("encountered:")[2].strip().partition("\n")[0]


def _failing(attempt: Callable[[np.ndarray], object], suspects: np.ndarray) -> list[int]:
    """Bisect rows that failed together."""
    culprits: list[int] = []
    for half in np.array_split(suspects, min(2, len(suspects))):
        try:
            attempt(half)
            continue
        except _Failure:
            pass  # leaving the handler frees the failed pipeline
        culprits += half.tolist() if len(half) == 1 else _failing(attempt, half)
    return culprits


def _define_headers() -> Pipeline:
    with (pipeline := Pipeline(_HEADERS_AT_ONCE, 1, None, prefetch_queue_depth=1)):
        encoded = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1, no_copy=True)
        pipeline.set_outputs(fn.peek_image_shape(encoded))
    return pipeline


class _Files:
    """DALI's views of a batch's files. They cost the interpreter lock by the sample, so they are made only once."""

    def __init__(self, encoded: Sequence[Bytes]) -> None:
        self._tensors = list(map(TensorCPU, encoded))
        self._all = TensorListCPU(self._tensors, contiguous=False)

    def of(self, rows: np.ndarray) -> TensorListCPU:
        if len(rows) == len(self._tensors):
            return self._all
        return TensorListCPU([self._tensors[row] for row in rows.tolist()], contiguous=False)


class Pipelines:
    """The pipeline that `define` gives, behind one that only reads headers. For one thread."""

    def __init__(self, transform: Transform, train: bool, define: Callable[[], Pipeline]) -> None:
        self._transform, self._train = transform, train
        self._decoding, self._headers = _Renewed(define), _Renewed(_define_headers)

    def run(self, inputs: Inputs) -> list[tuple[Any, ...]]:
        """DALI's outputs for one part of the batch after another. Raises `Rejected`.

        If no sample is to blame, that is a `StorageError`: nothing is replaced, and a run stops, saved.
        """
        files = _Files(inputs.encoded)
        if self._transform.has_image_headers and (misread := self._misread(files, inputs.extents)):
            raise Rejected(misread)
        outputs, failed = [], []
        for rows in memory.parts(self._transform.decoded_sizes(inputs.extents)):
            self._decoding.drop_if_outgrown(len(rows))
            try:
                outputs.append(self._decode(inputs, files, rows))
            except _Failure as failure:
                failed.append((rows, str(failure)))
        if not failed:
            return outputs
        self._try_a_good_file()
        culprits = [row for rows, _ in failed for row in _failing(lambda at: self._decode(inputs, files, at), rows)]
        if not culprits:
            raise StorageError(f"DALI failed on a batch, but on none of its samples: {failed[0][1]}")
        raise Rejected(culprits)

    def _decode(self, inputs: Inputs, files: _Files, rows: np.ndarray) -> tuple[Any, ...]:
        parameters = {name: values[rows] for name, values in inputs.parameters.items() if not name.startswith("_")}
        return self._decoding.run(files.of(rows), tokens=inputs.tokens[rows], **parameters)

    def _try_a_good_file(self) -> None:
        transform = self._transform
        good = Inputs.of_checked(transform, [transform.check(transform.good_file())], self._train)
        try:
            self._decode(good, _Files(good.encoded), np.arange(1))
        except _Failure as failure:
            raise StorageError(
                f"DALI cannot decode even a file that is known to be good, so the data is not at fault: {failure} "
                "Run `daliclip doctor` on this machine."
            ) from failure

    def _misread(self, files: _Files, extents: np.ndarray) -> list[int]:
        """The rows whose header DALI cannot read, or reads otherwise than the header check did.

        From 32 samples on, DALI's decoder reads headers on several threads. If one is wrong, or a crop does not fit
        it, the decoder frees what the other threads still use, and the process dies.
        """
        header_extents = np.zeros_like(extents)

        def peek(rows: np.ndarray) -> None:
            header_extents[rows] = np.array(self._headers.run(files.of(rows))[0].as_tensor())[:, :2]

        for start in range(0, len(extents), _HEADERS_AT_ONCE):
            rows = np.arange(start, min(start + _HEADERS_AT_ONCE, len(extents)))
            try:
                peek(rows)
            except _Failure:
                if len(_failing(peek, rows)) == len(rows):
                    self._try_a_good_file()
        return np.flatnonzero((header_extents != extents).any(axis=1)).tolist()
