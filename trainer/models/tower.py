"""One side of a model: which weights are its own, and how it runs. Each side is chosen alone."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.feed.packing import Packing, RowPacker
from dali_pipe.loading.batch import Batch
from trainer.losses.classification import mix_with_mirror

# timm's and Transformers' models say nothing of their blocks, but agree on these names.
_STACK = re.compile(r"(.*\.)?(resblocks|blocks|layers|layer\d*|block)")


class Flops(NamedTuple):
    """The arithmetic of a forward and a backward pass."""

    per_sample: float = 0.0
    per_token: float = 0.0  # of the captions, where no work is done on their padding

    def of(self, batch: Batch) -> float:
        return self.per_sample * len(batch) + self.per_token * int(batch.lengths.sum())


class Captions(NamedTuple):
    """What a text tower takes, with nothing left to do on the host."""

    tokens: Tensor
    packing: Packing | None = None


class Tower:
    """Its weights stay in `net`, under their home library's names."""

    savings = ""  # what it leaves out of its library's work, if it is one of our fast towers
    projection: str | None = None  # a last layer that goes on training when the rest is frozen
    is_compiled = False
    width: int | None = None  # the first so many dimensions are all that it gives

    def __init__(self, net: nn.Module, parts: Iterable[str], stacks: Iterable[str] | None = None) -> None:
        """`parts` name its modules and weights, and `stacks` the modules whose children are its repeated blocks."""
        self.net: Any = net
        self.parts = frozenset(parts)
        self.layers = tuple(  # from input to output
            f"{stack}.{child}"
            for stack in (self._usual_stacks() if stacks is None else stacks)
            for child, _ in net.get_submodule(stack).named_children()
        )

    def _usual_stacks(self) -> list[str]:
        stacks = [
            name
            for name, module in self.net.named_modules()
            if self.owns(name) and _STACK.fullmatch(name) and isinstance(module, nn.ModuleList | nn.Sequential)
        ]
        # T5 calls the parts of a block its layers.
        stacks = [name for name in stacks if not re.search(r"\.block\.\d+\.layer$", name)]
        return [name for name in stacks if not any(other.startswith(f"{name}.") for other in stacks)]

    def owns(self, name: str) -> bool:
        return not self.parts.isdisjoint(lineage(name))

    def trunk(self, inputs: Any) -> Tensor:
        """The output of what --freeze holds."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        features = self.net.get_submodule(self.projection)(features) if self.projection else features
        return features[..., : self.width] if self.width else features

    def __call__(self, inputs: Any) -> Tensor:
        """Features, not yet of unit length."""
        return self.project(self.trunk(inputs))

    def expect_compilation(self) -> None:
        """Settle what the compiler cannot trace, and keep the shapes that reach it few."""
        self.is_compiled = True


class MediaTower(Tower):
    compiles_whole = True  # else both towers compile block by block

    def of_batch(self, batch: Batch) -> Tensor:
        """From the cached features, if the batch has them."""
        return self.project(batch.arrays["media"]) if "media" in batch.arrays else self(batch.media)

    def mixed(self, media: Any, shares: Tensor) -> Tensor:
        """Features under mixup."""
        return self(mix_with_mirror(media, shares))

    def native_input(self, media: Any) -> Any:
        """A batch's media as the model's home library takes it."""
        return media

    def drop_patches(self, share: float) -> None:
        raise InputError("--patch-dropout: this model's image tower is no vision transformer that daliclip runs itself")

    def allow_other_sizes(self) -> None:
        """For a tower that checks its input's size unless it is told not to."""

    def flops(self, shape: tuple[int, int]) -> Flops | None:
        """On images of this shape, with every weight training. None where only a trial can tell."""
        return None


class TextTower(Tower):
    def row_packer(self, device: torch.device, training: bool = False) -> RowPacker | None:
        """For a tower that takes its captions packed into rows."""
        return None

    def prepare(self, tokens: Tensor, lengths: np.ndarray, packing: Packing | None = None) -> Captions:
        """The host's part, which runs outside the compiled tower. `packing` is the loader's, if it made one."""
        return Captions(tokens)

    def flops(self) -> Flops | None:
        """With every weight training. None where only a trial can tell."""
        return None


def lineage(name: str) -> list[str]:
    """A weight's name, and then those of the modules around it."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
