"""What watches a run and reports on it. Callbacks never call each other."""

from collections.abc import Sequence

from trainer.callbacks.bad_samples import BadSamples
from trainer.callbacks.health import Health
from trainer.callbacks.interruptions import Interruptions
from trainer.callbacks.loggers import Console, JsonLines, Pictures, TensorBoard, WeightsAndBiases
from trainer.callbacks.profile import Profile
from trainer.callbacks.prometheus import Prometheus
from trainer.engine.run import Callback, Run


def standard_callbacks(run: Run, extra: Sequence[Callback] = ()) -> list[Callback]:
    config = run.config
    callbacks: list[Callback] = [Interruptions(), Health(), BadSamples()]
    callbacks += [Profile()] if config.profile else []
    callbacks += [Prometheus()] if config.metrics_port else []
    callbacks += extra
    if run.ranks.is_first:  # last, so that they write what the others have added
        callbacks += [Console(), JsonLines(), Pictures()]
        callbacks += [TensorBoard()] if config.tensorboard else []
        callbacks += [WeightsAndBiases()] if config.wandb_project else []
    return callbacks
