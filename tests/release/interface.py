"""The flags and the public API as lines. To promise what is new: python -m tests.release.interface"""

import dataclasses
import inspect
from pathlib import Path

import dali_pipe
import trainer
from dali_pipe.feed.feed import BadSample, SampleInfo
from launch.cli import COMMANDS
from launch.parsing.arguments import describe_type
from launch.parsing.recipe_files import RECIPES
from trainer.runtime.outcome import Outcome
from trainer.settings.setting import flag

PROMISED = Path(__file__).with_name("interface.txt")
METHODS = {
    "Dataset": ["__len__"],
    "Batch": ["__len__"],
    "Loader": ["__iter__"],
    "Model": ["encode_image", "encode_audio", "encode_text"],
    "Loss": ["__call__"],
    "Task": ["forward", "evaluate", "begin_step", "end_step", "observations", "defaults", "learn_metadata"],
    "Callback": ["on_start", "on_step", "on_log", "on_validation", "on_checkpoint", "on_end", "close"],
}
RECORDS = [dali_pipe.Batch, BadSample, SampleInfo, Outcome]  # programs read these, and do not make them


def _flags():
    for name, command in COMMANDS.items():
        fields = dataclasses.fields(command.settings)
        if name == "bottleneck":  # it inherits the rest from train
            fields = [field for field in fields if field.name in vars(command.settings)["__annotations__"]]
        for field in fields:
            shown = field.name.upper() if field.name == command.positional else flag(field.name)
            default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
            # A line for each choice, so that adding one breaks nothing.
            yield from (f"{name} {shown} {choice}{default}" for choice in describe_type(field.type).split("|"))
    yield from (f"train {recipe}" for recipe in RECIPES)


def _parameters(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else place
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        yield f"{name}({position}: {parameter.name} = {default})"


def _api():
    for package in (dali_pipe, trainer):
        for name in package.__all__:
            value, full = getattr(package, name), f"{package.__name__}.{name}"
            is_called = name not in ("Batch", "Model", "TrainConfig", "Loss") and not name.endswith("Error")
            yield from _parameters(full, value) if is_called else [full]  # TrainConfig's fields are train's flags
            for method in METHODS.get(name, []):
                yield from _parameters(f"{full}.{method}", getattr(value, method))
    for record in RECORDS:
        yield from (f"{record.__name__}.{field}" for field in record.__annotations__)


def interface():
    return {*_flags(), *_api()}


if __name__ == "__main__":
    earlier = set(PROMISED.read_text().splitlines()) if PROMISED.exists() else set()
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(earlier | interface())))
