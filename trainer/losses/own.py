"""Users' own losses: written plainly for one device, and right on any number of them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.loading.batch import Batch
from trainer.losses.exchange import gather_with_gradient
from trainer.losses.loss import Outputs, Term, Value
from trainer.runtime.ranks import Ranks
from trainer.settings.own_code import OwnCode, accepts

_SCORED_AT_ONCE = 8192  # a plain loss holds its whole matrix of logits


class Loss:
    """From a task's outputs to a scalar. It runs outside FSDP and autocast, so it has no parameters."""

    # Whether a sample's loss depends on the others. `outputs` then covers the global batch, and else one micro-batch.
    whole_batch = False

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Any:
        """The loss, or the loss and a dict of metrics to log. `batches` are this rank's."""
        raise NotImplementedError


class _PairLoss(Loss):
    """A function of the two towers' unit-length features and the logit scale."""

    whole_batch = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.__qualname__ = function, name

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Any:
        return self._function(outputs["media"], outputs["text"], outputs["logit_scale"])

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """A large set is taken in equal parts."""
        count = -(-len(outputs["media"]) // _SCORED_AT_ONCE)
        parts = zip(outputs["media"].tensor_split(count), outputs["text"].tensor_split(count), strict=True)
        values = [_checked(self._function(*part, outputs["logit_scale"]), self.__qualname__)[0] for part in parts]
        return torch.stack(values).mean().item()


class OwnTerm(Term):
    """A `Loss`, or a task's plain method. Every rank takes a whole-batch one on all ranks' outputs."""

    is_own = _must_learn = True

    def __init__(self, loss: Any) -> None:
        self._loss, self._name = loss, getattr(loss, "__qualname__", type(loss).__qualname__)
        self.whole_batch = getattr(loss, "whole_batch", False)

    def begin_step(self, step: int) -> None:
        self._must_learn = step == 1

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        if self.whole_batch:
            outputs = {key: _of_all(key, output, sum(map(len, batches)), ranks) for key, output in outputs.items()}
        outputs = {key: output.float() if output.is_floating_point() else output for key, output in outputs.items()}
        value, metrics = _checked(self._loss(dict(outputs), batches, ranks), self._name)
        if self._must_learn and not value.requires_grad:
            raise InputError(
                f"{self._name}: gave a loss with no gradient. Look for .detach(), .item() or torch.no_grad() in it."
            )
        # A bucket waits to hear from all its parameters, so those behind an ignored output get zeros.
        return sum((output.flatten()[:0].sum() for output in outputs.values() if output.requires_grad), value), metrics

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float | None:
        return self._loss.of_set(outputs, ranks) if hasattr(self._loss, "of_set") else None


def load_loss(code: OwnCode, device: torch.device) -> Loss:
    loss = code.load()
    if inspect.isclass(loss):
        loss = code.make(loss)
    refuse_parameters(loss, code)
    if isinstance(loss, nn.Module):
        loss.to(device)
    if isinstance(loss, Loss):
        return loss
    if not accepts(loss.forward if isinstance(loss, nn.Module) else loss, 1, 2, 3):
        raise InputError(f"--loss {code}: must take (image_features, text_features, logit_scale), or be a trainer.Loss")
    return _PairLoss(loss, code)


def refuse_parameters(loss: object, name: str) -> None:
    held = [loss, *getattr(loss, "__dict__", {}).values()]
    modules = [item for item in held if isinstance(item, nn.Module)]
    parameters = [item for item in held if isinstance(item, nn.Parameter)] + list(nn.ModuleList(modules).parameters())
    if any(parameter.requires_grad for parameter in parameters):
        raise InputError(
            f"{name}: its loss has parameters, which would be neither trained nor saved. Move them into a task's "
            "forward (--task py:...), or freeze them."
        )


def _of_all(key: str, output: Tensor, size: int, ranks: Ranks) -> Tensor:
    if output.ndim and len(output) != size:
        raise InputError(
            f"the task's output {key!r} has the shape {list(output.shape)}. For a whole-batch loss it must be a "
            f"scalar, or have a row for each of the {size} samples."
        )
    return gather_with_gradient(output, ranks) if output.ndim else output


def _checked(result: Any, name: str) -> tuple[Tensor, dict[str, Any]]:
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    value, metrics = result if has_metrics else (result, {})
    if not isinstance(value, Tensor) or value.numel() != 1:
        described = f"a tensor of the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{name}: a loss must give a scalar tensor, such as a .mean(), and this gave {described}")
    return value.reshape(()), metrics
