"""How one tensor's values are divided between the ranks of a `ShardGroup`."""

from typing import NamedTuple

from torch import Tensor

# Values. Under data parallelism tensors are cut only between blocks, so 8-bit moments and vector units see no cut.
BLOCK = 256


class Sharding(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    bounds: tuple[int, ...]  # the group's i-th rank holds the values from bounds[i] to bounds[i + 1], in memory order

    @classmethod
    def undivided(cls, tensor: Tensor) -> "Sharding":
        return cls(tuple(tensor.shape), tensor.stride(), (0, tensor.numel()))

    @property
    def numel(self) -> int:
        return self.bounds[-1]

    def held_by(self, index: int) -> int:
        return self.bounds[index + 1] - self.bounds[index]

    def shaped(self, values: Tensor) -> Tensor:
        return values.as_strided(self.shape, self.stride)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view, also of a tensor that is transposed or has its channels last."""
    return tensor if tensor.ndim == 1 else tensor.as_strided((tensor.numel(),), (1,))
