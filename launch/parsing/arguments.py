"""Flags and YAML files, both made from a settings dataclass and both parsed by the same rules."""

import argparse
import dataclasses
import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from dali_pipe.base.errors import InputError
from dali_pipe.sources.sets import from_mapping
from launch.parsing.extending import settings_of_run
from launch.parsing.open_clip_flags import advice
from launch.parsing.recipe_files import find_yaml
from trainer.settings.config import LENGTHS
from trainer.settings.conversion import Source, alternatives, convert, describe_type, item_type
from trainer.settings.setting import check_settings, flag

# What other trainers call things. open_clip's names have a table of their own.
_OTHER_NAMES = {"learning_rate": "lr", "image_column": "media_column", "audio_column": "media_column"}
_TRAIN_USAGE = """daliclip train [CONFIG.yaml | RECIPE | RUN] [flags]

  daliclip train --train-data 'shards/*.tar' --model ViT-B-32 --nproc 8 --batch-size 512 --output runs/b32"""
MAX_YAML_BYTES = 4 << 20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def sections(settings: type) -> Iterator[tuple[str, list[dataclasses.Field]]]:
    """The fields, grouped under the classes that declare them."""
    fields = {field.name: field for field in dataclasses.fields(settings)}
    for group in settings.__mro__:
        if declared := [fields.pop(name) for name in vars(group).get("__annotations__", {}) if name in fields]:
            yield "Options" if group is settings else group.__doc__ or "", declared


def shown_default(field: dataclasses.Field) -> str:
    default = field.default
    if default is dataclasses.MISSING:
        return "required"
    if isinstance(default, bool):
        return "on" if default else ""
    values = default if isinstance(default, tuple) else [] if default is None else [default]
    return " ".join(f"{value:.4g}" if isinstance(value, float) and value < 1000 else str(value) for value in values)


def _build_parser(command: str, settings: type, positional: str | None) -> _Parser:
    common = [field for field in dataclasses.fields(settings) if field.metadata["is_common"] and command == "train"]
    common.sort(key=lambda field: field.default is not dataclasses.MISSING)
    parser = _Parser(
        f"daliclip {command}",
        usage=_TRAIN_USAGE
        if common
        else f"daliclip {command} {(positional or '[CONFIG.yaml]').upper().replace('YAML', 'yaml')} [flags]",
        description=settings.__doc__,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    if positional is None:
        parser.add_argument(
            "yaml",
            nargs="?",
            default=None,
            metavar="CONFIG.yaml",
            help="settings, a recipe's name, or a run to carry on; flags override them",
        )
    others = ((title, [field for field in fields if field not in common]) for title, fields in sections(settings))
    for title, fields in (("What most runs need", common), *others):
        group = parser.add_argument_group(title)
        for field in fields:
            default, many = shown_default(field), "+" if item_type(field.type) else None
            text = (field.metadata["help"] + (f" [{default}]" if default else "")).replace("%", "%%")
            if field.name in (positional or "").split():
                many = many if field.default is dataclasses.MISSING else "*" if many else "?"
                group.add_argument(field.name, nargs=many, metavar=field.name.upper(), help=field.metadata["help"])
            elif bool in alternatives(field.type):
                group.add_argument(flag(field.name), action=argparse.BooleanOptionalAction, help=text)
            else:
                action = "extend" if many else "store"
                group.add_argument(
                    flag(field.name), nargs=many, action=action, metavar=describe_type(field.type), help=text
                )
    return parser


def _unknown(name: str, known: Sequence[str], where: str, as_flag: bool) -> InputError:
    close = [_OTHER_NAMES[name]] if _OTHER_NAMES.get(name) in known else difflib.get_close_matches(name, known, 1)
    hint = f"Did you mean {flag(close[0]) if as_flag else close[0]}?" if close else "See --help."
    if (advised := advice(name)) and advised[0] in (None, *known):
        hint = advised[1] if as_flag or not advised[0] else f"Did you mean {advised[0]}?"
    return InputError(f"{where}: no such setting. {hint}")


def _yaml_entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
        if len(content) > MAX_YAML_BYTES:
            raise InputError(f"{path}: is over {MAX_YAML_BYTES >> 20} MiB, which is too large for a file of settings")
        root = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path}: is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise InputError(f"{path}: is nested too deeply. A setting takes a value or a flat list.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise InputError(f"{path}: must be a YAML file of lines like 'lr: 1e-3'")
    return root.value


def _described(node: yaml.MappingNode, where: str) -> yaml.ScalarNode:
    try:
        given = yaml.BaseLoader("").construct_object(node, deep=True)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{where}: is nested too deeply") from None
    return yaml.ScalarNode("str", str(from_mapping(given, where)))


def read_yaml(path: Path, kinds: dict[str, Any]) -> dict[str, Any]:
    """Scalars are read as text and converted like flags, so 1e-3 is a number and 007 or no can be a name."""
    values: dict[str, Any] = {}
    for key, node in _yaml_entries(path):
        name, where = key.value.replace("-", "_"), f"{path}, line {key.start_mark.line + 1}: {key.value[:80]}"
        if name not in kinds:
            raise _unknown(name[:80].lower(), list(kinds), where, as_flag=False)
        if name in values:
            raise InputError(f"{where}: is given twice")
        is_list = isinstance(node, yaml.SequenceNode)
        items = node.value if is_list else [node]
        if item_type(kinds[name]) == Source:
            items = [_described(item, where) if isinstance(item, yaml.MappingNode) else item for item in items]
            node = node if is_list else items[0]
        if any(isinstance(item, yaml.MappingNode) for item in items):
            raise InputError(f"{where}: takes no mapping; put quotes around text with braces or colons")
        if any(isinstance(item, yaml.SequenceNode) for item in items):
            raise InputError(f"{where}: is nested too deeply. A setting takes a value or a flat list.")
        if sum(len(item.value) for item in items) > MAX_YAML_BYTES:
            raise InputError(f"{where}: its aliases come to over {MAX_YAML_BYTES >> 20} MiB of text")
        if not node.tag.endswith(":null"):
            values[name] = convert([item.value for item in items] if is_list else node.value, kinds[name], where)
    return values


def as_flags(values: dict[str, Any]) -> list[str]:
    """The arguments that give these settings."""
    words = []
    for name, value in values.items():
        items = list(map(str, value if isinstance(value, tuple | list) else [] if value is None else [value]))
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif any(item.startswith("-") for item in items):
            words += [f"{flag(name)}={item}" for item in items]
        elif items:
            words += [flag(name), *items]
    return words


def parse(command: str, settings: type, arguments: Sequence[str], positional: str | None = None) -> Any:
    """Settings from a command's arguments. A command without a `positional` field takes a YAML file there."""
    kinds = {field.name: field.type for field in dataclasses.fields(settings)}
    parser = _build_parser(command, settings, positional)
    for argument in arguments:
        given = argument.partition("=")[0]
        if given.startswith("--") and given not in parser._option_string_actions and " " not in given:
            if given[2:] in (positional or "").split():
                raise InputError(f"{given}: give this without a flag, as in `{parser.usage}`")
            raise _unknown(given[2:].replace("-", "_"), list(kinds), given, as_flag=True)
    flags = vars(parser.parse_intermixed_args(arguments) if " " in (positional or "") else parser.parse_args(arguments))
    file = flags.pop("yaml", None)
    if command in ("train", "plan") and (earlier := settings_of_run(file, flags, lambda path: read_yaml(path, kinds))):
        values = earlier
    else:
        values = read_yaml(find_yaml(file), kinds) if file else {}
    for name in {"val", "checkpoint", "keep"}:  # either flag overrides the file's interval
        if {f"{name}_every", f"{name}_epochs"} & set(flags):
            values = {key: value for key, value in values.items() if key not in (f"{name}_every", f"{name}_epochs")}
    if {*LENGTHS} & set(flags):  # any of these flags overrides the file's length
        values = {name: value for name, value in values.items() if name not in LENGTHS}
    values |= flags
    required = [field.name for field in dataclasses.fields(settings) if field.default is dataclasses.MISSING]
    if missing := [flag(name) for name in required if name not in values]:
        parser.error(f"{' and '.join(missing)} must be given")
    built = settings(**values)
    check_settings(built)
    return built
