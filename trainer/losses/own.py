"""Users' own losses: written plainly for one device, and right on any number of them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.loading.batch import Batch
from trainer.losses.exchange import gather_with_gradient
from trainer.losses.loss import Loss, Outputs
from trainer.runtime.ranks import Ranks
from trainer.settings.own_code import OwnCode, accepts

_SCORED_AT_ONCE = 8192  # a plain loss holds its whole matrix of logits


class PairLoss(Loss):
    """A function of the two towers' unit-length features and the logit scale."""

    whole_batch = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.name = function, name

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Any:
        return self._function(outputs["media"], outputs["text"], outputs["logit_scale"])

    def of_set(self, outputs: Outputs, ranks: Ranks) -> float:
        """The loss of a validation set, which every rank holds whole. A large one is taken in equal parts."""
        count = -(-len(outputs["media"]) // _SCORED_AT_ONCE)
        parts = zip(outputs["media"].tensor_split(count), outputs["text"].tensor_split(count), strict=True)
        values = [_checked(self._function(*part, outputs["logit_scale"]), self.name)[0] for part in parts]
        return torch.stack(values).mean().item()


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
    return PairLoss(loss, code)


def refuse_parameters(loss: object, name: str) -> None:
    held = [loss, *getattr(loss, "__dict__", {}).values()]
    modules = [item for item in held if isinstance(item, nn.Module)]
    parameters = [item for item in held if isinstance(item, nn.Parameter)] + list(nn.ModuleList(modules).parameters())
    if any(parameter.requires_grad for parameter in parameters):
        raise InputError(
            f"{name}: its loss has parameters, which would be neither trained nor saved. Move them into a task's "
            "forward (--task py:...), or freeze them."
        )


def take_own_loss(
    loss: Loss, parts: list[Outputs], batches: Sequence[Batch], ranks: Ranks, must_learn: bool
) -> tuple[Tensor, dict[str, Any]]:
    """The loss of one or several micro-batches' outputs, and its figures."""
    name = loss.name if isinstance(loss, PairLoss) else getattr(loss, "__qualname__", type(loss).__qualname__)
    if needs_whole_batch(loss):
        outputs = {key: _of_all(key, [part[key] for part in parts], len(batches[0]), ranks) for key in parts[0]}
    else:
        (outputs,) = parts
    outputs = {key: output.float() if output.is_floating_point() else output for key, output in outputs.items()}
    value, figures = _checked(loss(dict(outputs), batches, ranks), name)
    if must_learn and not value.requires_grad:
        raise InputError(f"{name}: gave a loss with no gradient. Look for .detach(), .item() or torch.no_grad() in it.")
    # A bucket waits to hear from all its parameters, so those behind an ignored output get zeros.
    return sum((output.flatten()[:0].sum() for output in outputs.values() if output.requires_grad), value), figures


def needs_whole_batch(loss: object) -> bool:
    return getattr(loss, "whole_batch", False)  # a task's loss may be a plain method


def _of_all(key: str, parts: list[Tensor], size: int, ranks: Ranks) -> Tensor:
    if not parts[0].ndim:
        return torch.stack(parts).mean() if len(parts) > 1 else parts[0]
    if len(parts[0]) != size:
        raise InputError(
            f"the task's output {key!r} has the shape {list(parts[0].shape)}. For a whole-batch loss it must be a "
            f"scalar, or have a row for each of the {size} samples."
        )
    return gather_with_gradient(torch.cat(parts), ranks)


def _checked(result: Any, name: str) -> tuple[Tensor, dict[str, Any]]:
    has_figures = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    value, figures = result if has_figures else (result, {})
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"a tensor of the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{name}: a loss must give a scalar tensor, such as a .mean(), and this gave {found}")
    return value.reshape(()), figures
