"""Everything that happens around the step."""

from collections.abc import Sequence

from trainer.callbacks.bad_samples import BadSamples
from trainer.callbacks.checkpoints import Checkpoints
from trainer.callbacks.health import Health
from trainer.callbacks.interruptions import Interruptions
from trainer.callbacks.loggers import Console, JsonLines, TensorBoard, WeightsAndBiases
from trainer.callbacks.profile import Profile
from trainer.callbacks.speed import SpeedCallBack
from trainer.callbacks.validation import Validation
from trainer.run import Callback, Run


def standard_callbacks(run: Run, extra: Sequence[Callback] = ()) -> list[Callback]:
    config = run.config
    callbacks: list[Callback] = [Interruptions(), Health(), BadSamples()]
    if run.ranks.is_first:
        callbacks += [Console(), JsonLines()]
        callbacks += [TensorBoard()] if config.tensorboard else []
        callbacks += [WeightsAndBiases()] if config.wandb_project else []
    callbacks += [SpeedCallBack()]
    callbacks += [Profile()] if config.profile else []
    callbacks += [Validation(run)] if config.val_data else []
    # Last, so that a checkpoint comes after everything else that its step writes.
    return [*callbacks, *extra, Checkpoints()]
