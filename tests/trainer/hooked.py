"""Short runs from Python on synthetic data, with functions for hooks."""

import trainer
from tests.samples import TINY_MODEL, write_model

SMALLEST = TINY_MODEL | {
    "vision_cfg": TINY_MODEL["vision_cfg"] | {"layers": 1},
    "text_cfg": TINY_MODEL["text_cfg"] | {"layers": 1, "width": 2, "heads": 1},
}


def hooks(**functions):
    return type("Hooks", (trainer.Callback,), {name: staticmethod(function) for name, function in functions.items()})()


def stop_after(step):
    """Asks once the step is validated, so that the next start has nothing to make up for."""
    return hooks(on_checkpoint=lambda run: run.step == step and run.request_stop(75, "enough"))


def run_in(folder, *callbacks, **settings):
    """Trains into folder / "run"."""
    usual = {"steps": 4, "batch_size": 4, "log_every": 1, "device": "cpu", "tensorboard": False}
    places = {"model": write_model(folder / "model", SMALLEST), "output": str(folder / "run")}
    return trainer.train(trainer.TrainConfig(**usual | places | {"train_data": ("synthetic",)} | settings), callbacks)
