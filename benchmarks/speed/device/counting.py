"""Noting each kernel of a step, in a process on the counting runtime.

Dynamo, AOTAutograd and Inductor run for real. A stub in each Triton kernel's place notes the bytes of its arguments,
and a dispatch mode notes each call into ATen, which gives the products' shapes and the attention kernel.
"""

import collections
import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import async_compile, config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.null_cuda import inside
from benchmarks.speed.device.estimate import Kernel

_FREE = re.compile(
    r"empty|^_?(unsafe_view|reshape_alias|local_scalar_dense|record_stream|is_pinned|resize_|set_|lift_fresh)"
)
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_scaled_mm", "_scaled_mm_v2", "_addmm_activation"}
_WRITES_ONLY = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_recordings: list["_Recording"] = []


def _nbytes(*tensors: Tensor) -> int:
    """What is only broadcast is read once."""
    return sum(
        x.element_size() * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step or not size)
        for x in tensors
    )


def _on_device(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_cuda]


class _TritonStub:
    """A buffer counts once, or twice if it is updated in place, and for no more elements than the kernel reaches."""

    def __init__(self, name: str, source: str) -> None:
        self._name = re.sub(r"_\d+$", "", name).replace("triton_", "triton ").replace("_fused", "")
        definition = re.search(rf"def {name}\((.*?)\):\n(.*)", source, re.S)
        assert definition
        self._arguments, self._body = [part.split(":")[0].strip() for part in definition[1].split(",")], definition[2]

    def run(self, *values: Any, **options: Any) -> None:
        if not _recordings:
            return
        given, nbytes = dict(zip(self._arguments, values, strict=False)), 0
        extents = [value for name, value in given.items() if name.endswith("numel")]
        for name, tensor in given.items():
            for verb, passes in (("load", 1), ("store", 1), ("atomic_add", 2)) if isinstance(tensor, Tensor) else ():
                places = set(re.findall(rf"tl\.{verb}\({name} \+ (.*?), ", self._body))
                reach = len(places) * tensor.element_size() * (math.prod(extents) if extents else tensor.numel())
                nbytes += passes * min(_nbytes(tensor), reach)
        _recordings[-1].note(Kernel("other", self._name, 0, int(nbytes)))


def _kernel_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Kernel | None:
    name, outputs = op.__name__.split(".")[0], _on_device(result)
    inputs = _on_device((args, {key: value for key, value in kwargs.items() if key != "out"}))
    if op.is_view or _FREE.search(name) or not inputs + outputs or op.namespace in ("inductor", "profiler", "c10d"):
        return None
    nbytes = _nbytes(*inputs, *outputs)
    if name in _PRODUCTS:
        a, b = args[1:3] if "add" in name else args[:2]
        form = {1: "fp8", 2: "bf16", 4: "tf32"}[a.element_size()]
        if form == "bf16" and any(max(x.stride()[-2:]) % 8 for x in (a, b, outputs[0])):
            form = "unaligned"  # cuBLAS takes an older kernel, unless Inductor's timing chooses to pad
        label = f"{name} {form} {list(a.shape)} x {list(b.shape)}"
        return Kernel("product", label, 2 * a.numel() * b.shape[-1], nbytes, form)
    if name in ("convolution", "convolution_backward"):  # at the rate of a product, which flatters cuDNN
        output, weight = (outputs[0], args[1]) if name == "convolution" else (args[0], args[2])
        flops = (1 if name == "convolution" else sum(args[-1][:2])) * 2 * output.numel() * weight[0].numel()
        return Kernel("product", f"{name} {list(weight.shape)}", flops, nbytes, "bf16")
    if name.startswith("_scaled_dot_product"):  # whole squares: at these lengths a causal mask skips few tiles
        is_backward = name.endswith("backward")
        q, k = args[is_backward : is_backward + 2]
        flops = (10 if is_backward else 4) * q.numel() * k.shape[2]
        return Kernel("attention", f"{name} {list(q.shape)}", flops, nbytes, (q.shape[2], k.shape[2]))
    if name in ("_fused_adamw_", "_fused_adam_"):  # reads four and writes three, and the gradients if it scales them
        nbytes = (7 + (kwargs.get("grad_scale") is not None)) * _nbytes(*args[0])
    elif name in _GATHERS:
        nbytes = 2 * _nbytes(*outputs)
    elif name in _WRITES_ONLY:
        nbytes = _nbytes(*inputs)
    elif name.startswith("_foreach") and name.endswith("_"):
        nbytes += _nbytes(*_on_device(args[0]))
    return Kernel("other", f"aten.{name}", 0, nbytes)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[Kernel] = collections.Counter()
        self.is_updating = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def note(self, kernel: Kernel) -> None:
        self.counts[kernel._replace(kind="update") if self.is_updating and kernel.kind == "other" else kernel] += 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if kernel := _kernel_of(op, args, kwargs or {}, result):
            self.note(kernel)
        return result


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """Around the optimizer's part of a step."""
    for recording in _recordings:
        recording.is_updating = True
    yield
    for recording in _recordings:
        recording.is_updating = False


def take_over() -> None:
    inside.take_over()
    compiler: Any = async_compile.AsyncCompile
    compiler.triton = lambda self, name, source, device_str="cuda": _TritonStub(name, source)
    config.force_disable_caches, config.compile_threads = True, 1
    config.shape_padding = False  # it decides by timing
    torch._dynamo.config.automatic_dynamic_local_pgo = False


def count_step(step: Callable[[], None]) -> tuple[collections.Counter[Kernel], int]:
    """Its kernels and its peak of memory, once it has compiled and allocated."""
    step()
    step()
    torch.cuda.reset_peak_memory_stats()
    _recordings.append(recording := _Recording())
    with recording, torch.compiler.set_stance("fail_on_recompile"):
        step()
    return _recordings.pop().counts, torch.cuda.max_memory_allocated()
