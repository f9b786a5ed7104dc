"""What the feed and the decoder need from a modality."""

from typing import Any, Protocol

import numpy as np

from dali_pipe.screening import Bytes


class Transform(Protocol):
    """Instances travel to the feed process, so only `define_graph` and `finish` may import DALI or torch."""

    def screen(self, data: Bytes, distrust: bool = False) -> tuple[Bytes, int, int]:
        """Bytes that DALI should decode, and two numbers that give their extent. Raises `Unusable`.

        With `distrust`, DALI has failed on these bytes: decode them some other way, or refuse them.
        """

    def parameters(self, extents: np.ndarray, keys: np.ndarray | None) -> dict[str, np.ndarray]:
        """The graph's inputs, one row a sample. All randomness comes from `keys`, and evaluation has none."""

    def define_graph(self, encoded: Any, on_gpu: bool, train: bool, hardware_share: float) -> Any:
        """The DALI operators from encoded bytes to one dense batch."""

    def finish(self, decoded: Any, parameters: dict[str, np.ndarray]) -> Any:
        """From the graph's output, as a torch tensor, to what the model takes."""
