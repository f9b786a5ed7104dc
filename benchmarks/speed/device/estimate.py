"""From counts to time, all by assumption. Caches, partly filled waves of tiles and power limits are left out."""

import collections
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_PEAK, _BANDWIDTH = 798e12, 3.0e12  # an H100's, for a large bf16 product and for a copy
# How much better or worse than its kind one shape may suit its library.
_SPREAD = {"product": 0.10, "attention": 0.30, "other": 0.20, "update": 0.20}
_DRAWS = 200


class Kernel(NamedTuple):
    kind: str  # a key of `_SPREAD`
    name: str
    flops: int
    nbytes: int
    form: Any = None  # a product's number format, or attention's queries and keys


Counts = Mapping[Kernel, int]


@dataclass
class Rates:
    product: float = 0.80  # of the peak, in bf16, with sides of 512 to 4,096
    float8: float = 1.7  # times bf16's rate
    memory: float = 0.85  # of the bandwidth, for generated kernels
    attention: float = 0.45  # of the peak, on whole tiles
    attention_memory: float = 0.65  # of the bandwidth
    tile: int = 64  # sequences are rounded up to this
    product_us: float = 5.0  # each product's ramp and tail
    kernel_us: float = 2.5  # each other kernel's
    luck: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))  # by a kernel's name

    @classmethod
    def drawn(cls, chance: random.Random) -> "Rates":
        between = chance.uniform
        shares = between(0.68, 0.9), between(1.5, 1.9), between(0.7, 0.95), between(0.33, 0.55), between(0.45, 0.8)
        luck: dict[str, float] = collections.defaultdict(lambda: chance.gauss(0, 1))
        return cls(*shares, chance.choice([64, 64, 128]), between(3, 9), between(1.5, 4), luck)

    def seconds(self, kernel: Kernel) -> float:
        return self._usual_seconds(kernel) * math.exp(_SPREAD[kernel.kind] * self.luck[kernel.name])

    def _usual_seconds(self, kernel: Kernel) -> float:
        copying = kernel.nbytes / _BANDWIDTH
        if kernel.kind == "product":
            speed = {"bf16": 1, "fp8": self.float8, "tf32": 0.45, "unaligned": 0.35}[kernel.form]
            return max(kernel.flops / (_PEAK * self.product * speed), copying / 0.9) + self.product_us * 1e-6
        if kernel.kind == "attention":
            padding = math.prod(math.ceil(length / self.tile) * self.tile / length for length in kernel.form)
            arithmetic = kernel.flops * padding / (_PEAK * self.attention)
            return max(arithmetic, copying / self.attention_memory) + 2 * self.product_us * 1e-6
        return copying / self.memory + self.kernel_us * 1e-6

    def milliseconds(self, counts: Counts) -> float:
        return 1e3 * sum(times * self.seconds(kernel) for kernel, times in counts.items())


def summary(counts: Counts) -> dict[str, dict[str, float]]:
    kinds = {kind: {kernel: times for kernel, times in counts.items() if kernel.kind == kind} for kind in _SPREAD}
    return {
        kind: {
            "kernels": sum(alike.values()),
            "tflop": round(sum(times * kernel.flops for kernel, times in alike.items()) / 1e12, 2),
            "gb": round(sum(times * kernel.nbytes for kernel, times in alike.items()) / 1e9, 1),
            "estimated_ms": round(Rates().milliseconds(alike), 1),
        }
        for kind, alike in kinds.items()
    }


def likely_ratios(peer: Counts, ours: Counts) -> tuple[float, float]:
    """The 5th and the 95th percentile of the peer's time over ours, under other plausible rates."""
    chance = random.Random(0)
    draws = (Rates.drawn(chance) for _ in range(_DRAWS))
    ratios = sorted(rates.milliseconds(peer) / rates.milliseconds(ours) for rates in draws)
    return round(ratios[_DRAWS // 20], 2), round(ratios[-1 - _DRAWS // 20], 2)
