"""The flag reference, made from the settings: python -m launch.reference > docs/flags.md"""

from launch.cli import COMMANDS
from launch.parsing.arguments import sections, shown_default
from trainer.settings.conversion import describe_type
from trainer.settings.setting import flag


def reference() -> str:
    lines = ["# Flags", "", "Made by `python -m launch.reference`. A YAML file takes the same names with underscores."]
    seen: dict[object, str] = {}
    for name, command in COMMANDS.items():
        lines += ["", f"## {name}", "", command.settings.__doc__ or ""]
        shared = []
        for title, fields in sections(command.settings):
            # A flag of one command may be another's first argument.
            group = title, tuple(field.name for field in fields if field.name in (command.positional or "").split())
            if title != "Options" and group in seen:
                shared.append(f"{title.partition(' (')[0].lower()} (`{seen[group]}`)")
                continue
            seen[group] = name
            lines += ["", f"| {title} | takes | default | |", "|---|---|---|---|"]
            for field in fields:
                shown = field.name.upper() if field.name in (command.positional or "").split() else flag(field.name)
                takes = describe_type(field.type).replace("true|false", "").replace("|", ", ")
                takes += " ..." if str(field.type).startswith("tuple") else ""
                lines.append(f"| `{shown}` | {takes} | {shown_default(field)} | {field.metadata['help']} |")
        lines += ["", f"It also takes: {', '.join(shared)}."] if shared else []
    return "\n".join([*lines, "", "A flag that takes nothing has an opposite, as in `--no-augment`."]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
