"""What the feed and the decoder need from a modality."""

from typing import Any, ClassVar, Protocol

import numpy as np

from dali_pipe.media.header_check import Bytes

# Samples are decoded whole, so a batch goes through DALI in parts of at most so many pixels (or samples of sound).
PART_PIXELS = 64_000_000


class Transform(Protocol):
    """Instances travel to the feed process, so only `define_graph` and `finish` may import DALI or torch."""

    has_image_headers: ClassVar[bool]  # the extent is a height and a width, which DALI can confirm

    def check(self, data: Bytes, distrust: bool = False) -> tuple[Bytes, int, int]:
        """Bytes that DALI should decode, and two numbers that give their extent. Raises `Unusable`.

        With `distrust`, DALI has failed on these bytes: decode them some other way, or refuse them.
        """

    def parameters(self, extents: np.ndarray, keys: np.ndarray | None) -> dict[str, np.ndarray]:
        """The graph's inputs, one row a sample. All randomness comes from `keys`, and evaluation has none."""

    def define_graph(self, encoded: Any, on_gpu: bool, train: bool, hardware_share: float, normalize: bool) -> Any:
        """The DALI operators from encoded bytes to one dense batch."""

    def finish(self, decoded: Any, parameters: dict[str, np.ndarray]) -> Any:
        """From the graph's output, as a torch tensor, to what the model takes."""

    def good_file(self) -> bytes:
        """Of the most usual kind. If DALI fails on it, DALI is at fault."""

    def decoded_sizes(self, extents: np.ndarray) -> np.ndarray:
        """How much of `PART_PIXELS` each sample takes."""

    def sample_bytes(self, normalize: bool) -> int:
        """The size of one finished sample."""

    def working_bytes(self, batch_size: int) -> int:
        """At most what one decoder needs on the device on the way to a finished batch."""
