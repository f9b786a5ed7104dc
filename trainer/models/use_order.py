"""The order in which a tower uses its weights, found by running it. Libraries name and declare them in any order."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from dali_pipe.index.tokens import TokenCodec
from trainer.models.encoder import Encoder
from trainer.models.tower import lineage
from trainer.models.trial_input import synthetic_media


class _Recorder(TorchDispatchMode):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._unused = {id(tensor): name for name, tensor in weights.items()}
        self.used: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used += [name for leaf in tree_leaves((args, kwargs)) if (name := self._unused.pop(id(leaf), None))]
        return func(*args, **kwargs or {})


def order_of_use(encoder: Encoder, tower: str) -> list[str]:
    """The names of the weights that one input meets, by first use."""
    recorder = _Recorder(encoder.weights())
    run_tower(encoder, tower, 2, recorder)
    return recorder.used


@torch.no_grad()
def run_tower(encoder: Encoder, tower: str, samples: int, watcher: Any = None) -> Any:
    """On made-up input. Leaves modes and random state as they were."""
    device, watcher = encoder.logit_scale.device, watcher or contextlib.nullcontext()
    modes = {module: module.training for module in encoder.modules()}
    encoder.eval()
    with torch.random.fork_rng([]):
        if tower == "media":
            media = tree_map(lambda part: part.to(device), synthetic_media(encoder.spec, samples, torch.device("cpu")))
            with watcher:
                features = encoder.encode_media(media)
        else:
            codec, captions = TokenCodec(encoder.spec.library.tokenizer(encoder.spec)), ["a caption"] * samples
            tokens = torch.as_tensor(codec.tokenizer(captions), device=device)
            with watcher:
                features = encoder.encode_text(tokens, np.array([len(ids) for ids in codec.encode(captions)]))
    for module, mode in modes.items():
        module.training = mode
    return features


def depths(encoder: Encoder) -> dict[str, int]:
    """For each weight, the blocks from it to its tower's output. The input counts as one more, as in BEiT."""
    found = {}
    for tower in encoder.towers:
        blocks = {name: depth for depth, name in enumerate(reversed(encoder.layers(tower)), 1)}
        in_block = {name: blocks[part] for name in encoder.weights() for part in lineage(name) if part in blocks}
        depth, used = 0, order_of_use(encoder, tower)
        first = next((at for at, name in enumerate(used) if name in in_block), 0)
        for name in reversed(used[first:]):  # what sits between two stages goes with the later
            found[name] = depth = in_block.get(name, depth)
        found |= dict.fromkeys(used[:first], len(blocks) + 1) | in_block
    return found
