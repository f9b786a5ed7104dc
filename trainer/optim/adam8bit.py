"""AdamW with its moments in 8 bits.

Many tensors' moments at a time are unpacked into one buffer, moved by the fused kernel, and packed again.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trainer.optim.optimizers import Adam, Group, Update
from trainer.optim.sharding import BLOCK

_SMALLEST_PACKED = 4096
# Values unpacked at once. A GPU wants few launches, and a CPU wants them in its cache.
_AT_ONCE = {"cuda": 1 << 24, "cpu": 1 << 18}
# A code is a root of the value over its block's greatest, which spends the levels on small values.
_FORMATS = {torch.int8: (127, 2), torch.uint8: (255, 4)}

Packed = tuple[Tensor, Tensor]  # codes [blocks, BLOCK], and scales [blocks, 1]


def _unpack(*moments: Packed) -> list[Tensor]:
    unpacked = []
    for codes, scales in moments:
        levels, power = _FORMATS[codes.dtype]
        roots = codes.float() / levels
        unpacked.append(roots.abs().pow(power).copysign(roots) * scales)
    return unpacked


def _pack(unpacked: list[Tensor], *moments: Packed) -> None:
    for values, (codes, scales) in zip(unpacked, moments, strict=True):
        levels, power = _FORMATS[codes.dtype]
        scales.copy_(values.abs().amax(1, keepdim=True))
        rounded = ((values.abs() / scales.clamp_min(1e-38)).pow(1 / power) * levels).round()
        if codes.dtype == torch.uint8:  # a second moment that fell to zero would blow the next update up
            rounded = torch.where(values > 0, rounded.clamp_min(1), rounded)
        codes.copy_(rounded.copysign(values))


class _Slice:
    """Parameters of one group, with their packed moments end to end."""

    def __init__(self, group: Group) -> None:
        self.group, some = group, next(iter(group.parameters.values()))
        self.blocks = [-(-tensor.numel() // BLOCK) for tensor in group.parameters.values()]
        self.moments = [
            (some.new_zeros(sum(self.blocks), BLOCK, dtype=dtype), some.new_zeros(sum(self.blocks), 1))
            for dtype in _FORMATS
        ]
        self._places, offset = {}, 0
        for (name, tensor), blocks in zip(group.parameters.items(), self.blocks, strict=True):
            self._places[name] = tensor.shape, tensor.stride(), offset
            offset += blocks * BLOCK

    def by_parameter(self, packed: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.group.parameters, packed.split(self.blocks), strict=True))

    def shaped(self, unpacked: Tensor) -> dict[str, Tensor]:
        return {name: unpacked.as_strided(*place) for name, place in self._places.items()}


def _slices(group: Group, small: Container[str]) -> Iterator[_Slice]:
    waiting: dict[str, Tensor] = {}
    size = 0
    for name, tensor in group.parameters.items():
        if name in small:
            continue
        if waiting and size + tensor.numel() > _AT_ONCE[tensor.device.type]:
            yield _Slice(replace(group, parameters=waiting))
            waiting, size = {}, 0
        waiting[name], size = tensor, size + tensor.numel()
    if waiting:
        yield _Slice(replace(group, parameters=waiting))


class AdamW8bit(Adam):
    def __init__(self, groups: list[Group], sizes: Mapping[str, int]) -> None:
        """`sizes` are those of the whole tensors."""
        self._sizes = sizes
        super().__init__(groups)

    def _allocate(self) -> None:
        self._unpack: Callable = _unpack
        self._pack: Callable = _pack
        small = {name: tensor for name, tensor in self.parameters.items() if self._sizes[name] < _SMALLEST_PACKED}
        slices = [part for group in self.groups for part in _slices(group, small)]
        self._slices = [part for part in slices if any(part.blocks)]
        self._small = [
            replace(group, parameters={name: small[name] for name in group.parameters if name in small})
            for group in self.groups
        ]
        for at, kind in enumerate(self.MOMENTS):
            self.state[kind] = {name: torch.zeros_like(tensor) for name, tensor in small.items()}
            self.state[f"{kind}_scale"] = {}
            for part in slices:
                codes, scales = part.moments[at]
                self.state[kind] |= part.by_parameter(codes)
                self.state[f"{kind}_scale"] |= part.by_parameter(scales)

    def compile(self, compile: Callable[[Callable], Callable]) -> None:
        self._unpack, self._pack = compile(_unpack), compile(_pack)
        for tensor in (tensor for part in self._slices for packed in part.moments for tensor in packed):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def _move(self, update: Update) -> None:
        for group in self._small:
            self._move_group(group, update, *(self.state[kind] for kind in self.MOMENTS))
        for part in self._slices:
            unpacked = self._unpack(*part.moments)
            self._move_group(part.group, update, *map(part.shaped, unpacked))
            self._pack(unpacked, *part.moments)
