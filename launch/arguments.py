"""Flags and YAML files, both made from a settings dataclass and both parsed by the same rules."""

import argparse
import dataclasses
import difflib
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import yaml

from dali_pipe.errors import InputError
from launch.recipe_files import find_yaml
from trainer.setting import check_settings, flag

# What open_clip and its relatives call things, for the suggestion.
_OTHER_NAMES = {
    "wd": "weight_decay",
    "learning_rate": "lr",
    "workers": "decode_threads",
    "accum_freq": "global_batch_size",
    "grad_clip_norm": "grad_clip",
    "grad_checkpointing": "activation_checkpointing",
    "lr_scheduler": "schedule",
    "torchcompile": "compile",
    "logs": "output",
    "name": "output",
    "image_column": "media_column",
    "audio_column": "media_column",
    "csv_img_key": "media_column",
    "csv_caption_key": "caption_column",
    "csv_separator": "separator",
    "siglip": "loss",
    "lock_image": "freeze",
    "lock_text": "freeze",
}
_NOT_NEEDED = {
    "train_num_samples": "Samples are counted for you.",
    "val_num_samples": "Samples are counted for you.",
    "dataset_type": "The format is recognised.",
    "local_loss": "The loss is always local, and its gradient always exact.",
    "gather_with_grad": "The loss is always local, and its gradient always exact.",
    "resume": "The same command resumes.",
}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _options(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)


def _item_type(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else None


def describe_type(kind: Any) -> str:
    if item := _item_type(kind):
        return describe_type(item)
    names = {int: "N", float: "X", str: "TEXT", bool: "true|false"}
    return "|".join(
        names.get(option) or "|".join(typing.get_args(option)) for option in _options(kind) if option is not type(None)
    )


def _convert(value: Any, kind: Any, where: str) -> Any:
    if item := _item_type(kind):
        return tuple(_convert(part, item, where) for part in (value if isinstance(value, list) else [value]))
    if isinstance(value, str):
        for option in _options(kind):
            if option is str or (typing.get_origin(option) is Literal and value in typing.get_args(option)):
                return value
            if option is bool and value.lower() in _TRUTH:
                return _TRUTH[value.lower()]
            try:
                if option is float or (option is int and float(value).is_integer()):
                    return int(value) if option is int and value.isdigit() else option(float(value))
            except ValueError:
                continue
    expected = describe_type(kind).replace("TEXT", "text").replace("N", "a whole number").replace("X", "a number")
    raise InputError(f"{where}: expected {expected.replace('|', ' or ')}, not {value!r}")


def sections(settings: type) -> Iterator[tuple[str, list[dataclasses.Field]]]:
    """The fields, grouped under the classes that declare them."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    for group in settings.__mro__:
        if own := [fields.pop(name) for name in vars(group).get("__annotations__", {}) if name in fields]:
            yield "Options" if group is settings else group.__doc__ or "", own


def shown_default(field: dataclasses.Field) -> str:
    default = field.default
    if default is dataclasses.MISSING:
        return "required"
    if isinstance(default, bool):
        return "on" if default else ""
    values = default if isinstance(default, tuple) else [] if default is None else [default]
    return " ".join(f"{value:.4g}" if isinstance(value, float) and value < 1000 else str(value) for value in values)


def _build_parser(command: str, settings: type, positional: str | None) -> _Parser:
    parser = _Parser(
        f"daliclip {command}", description=settings.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    if positional is None:
        parser.add_argument(
            "yaml",
            nargs="?",
            default=None,
            metavar="CONFIG.yaml",
            help="settings, or a recipe's name; flags override them",
        )
    for title, fields in sections(settings):
        group = parser.add_argument_group(title)
        for field in fields:
            default, many = shown_default(field), "+" if _item_type(field.type) else None
            text = (field.metadata["help"] + (f" [{default}]" if default else "")).replace("%", "%%")
            if field.name == positional:
                group.add_argument(field.name, nargs=many, metavar=field.name.upper(), help=field.metadata["help"])
            elif bool in _options(field.type):
                group.add_argument(flag(field.name), action=argparse.BooleanOptionalAction, help=text)
            else:
                action = "extend" if many else "store"
                group.add_argument(
                    flag(field.name), nargs=many, action=action, metavar=describe_type(field.type), help=text
                )
    return parser


def _unknown(name: str, known: Sequence[str], where: str, as_flag: bool) -> InputError:
    close = [_OTHER_NAMES[name]] if _OTHER_NAMES.get(name) in known else difflib.get_close_matches(name, known, 1)
    hint = _NOT_NEEDED.get(name) or (
        f"Did you mean {flag(close[0]) if as_flag else close[0]}?" if close else "See --help."
    )
    return InputError(f"{where}: no such setting. {hint}")


def read_yaml(path: Path, kinds: dict[str, Any]) -> dict[str, Any]:
    """Scalars are read as text and converted like flags, so 1e-3 is a number and 007 or no can be a name."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}: must be a YAML file of lines like 'lr: 1e-3'")
    values: dict[str, Any] = {}
    for key, node in root.value if root else []:
        name, where = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}: {key.value}"
        if name not in kinds:
            raise _unknown(name.lower(), list(kinds), where, as_flag=False)
        if name in values:
            raise InputError(f"{where}: is given twice")
        if isinstance(node, yaml.MappingNode):
            raise InputError(f"{where}: takes no mapping; put quotes around text with braces or colons")
        if not node.tag.endswith(":null"):
            value = [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
            values[name] = _convert(value, kinds[name], where)
    return values


def parse(command: str, settings: type, arguments: Sequence[str], positional: str | None = None) -> Any:
    """Settings from a command's arguments. A command without a `positional` field takes a YAML file there."""
    kinds = {field.name: field.type for field in dataclasses.fields(settings)}
    parser = _build_parser(command, settings, positional)
    for argument in arguments:
        given = argument.partition("=")[0]
        if given.startswith("--") and given not in parser._option_string_actions and " " not in given:
            raise _unknown(given[2:].replace("-", "_"), list(kinds), given, as_flag=True)
    flags = vars(parser.parse_args(arguments))
    file = flags.pop("yaml", None)
    values = read_yaml(find_yaml(file), kinds) if file else {}
    if {"steps", "epochs"} & set(flags):  # either flag overrides the file's length
        values = {name: value for name, value in values.items() if name not in ("steps", "epochs")}
    values |= {
        name: value if isinstance(value, bool) else _convert(value, kinds[name], flag(name))
        for name, value in flags.items()
    }
    required = [field.name for field in dataclasses.fields(settings) if field.default is dataclasses.MISSING]
    if missing := [flag(name) for name in required if name not in values]:
        parser.error(f"{' and '.join(missing)} must be given")
    built = settings(**values)
    check_settings(built)
    return built
