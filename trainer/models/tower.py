"""One side of a model, as names within it. Freezing, LoRA, learning rates, compiling and FSDP all read this."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

# timm's and Transformers' models say nothing of their blocks, but agree on these names.
_STACK = re.compile(r"(.*\.)?(resblocks|blocks|layers|layer\d*|block)")


@dataclass(frozen=True)
class Tower:
    parts: frozenset[str]  # its modules and weights
    layers: tuple[str, ...]  # its repeated blocks, from input to output

    @classmethod
    def of(cls, net: nn.Module, parts: Iterable[str], stacks: Iterable[str]) -> "Tower":
        """`stacks` name the modules whose children are its layers."""
        layers = (f"{stack}.{child}" for stack in stacks for child, _ in net.get_submodule(stack).named_children())
        return cls(frozenset(parts), tuple(layers))

    @classmethod
    def by_convention(cls, net: nn.Module, parts: set[str]) -> "Tower":
        stacks = [
            name
            for name, module in net.named_modules()
            if name.partition(".")[0] in parts
            and _STACK.fullmatch(name)
            and isinstance(module, nn.ModuleList | nn.Sequential)
        ]
        # T5 calls the parts of a block its layers.
        stacks = [name for name in stacks if not re.search(r"\.block\.\d+\.layer$", name)]
        return cls.of(net, parts, [name for name in stacks if not any(own.startswith(f"{name}.") for own in stacks)])

    def owns(self, name: str) -> bool:
        return not self.parts.isdisjoint(lineage(name))


def lineage(name: str) -> list[str]:
    """A weight's name, and then those of the modules around it."""
    return [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
