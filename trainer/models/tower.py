"""One side of a model, as names within it. Freezing, LoRA, learning rates, compiling and FSDP all read this."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Tower:
    parts: frozenset[str]  # its modules and weights
    layers: tuple[str, ...]  # its repeated blocks, from input to output

    @classmethod
    def of(cls, net: nn.Module, parts: Iterable[str], stacks: Iterable[str]) -> "Tower":
        """`stacks` name the modules whose children are its layers."""
        layers = (f"{stack}.{child}" for stack in stacks for child, _ in net.get_submodule(stack).named_children())
        return cls(frozenset(parts), tuple(layers))

    def owns(self, name: str) -> bool:
        return not self.parts.isdisjoint(lineage(name))


def lineage(name: str) -> list[str]:
    """A weight's name, and then those of the modules around it."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
