"""Each command with its arguments and options. typer's own pages change between its releases."""

from collections.abc import Iterator
from typing import Any

import typer

from kvstate.cli.main import build_app
from specs.reference.markdown import code, link, paragraphs, table


def parts() -> dict[str, str]:
    app: Any = typer.main.get_command(build_app())
    commands = sorted(app.commands.items())
    index = [(link(name, f"kvstate {name}"), each.help.split("\n\n")[0]) for name, each in commands]
    return {
        "index": table(("Command", "What it does"), index),
        "commands": paragraphs(*(part for pair in commands for part in _section(*pair))),
    }


def _section(name: str, command: Any) -> Iterator[str]:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    usage = [_spelling(each) if each.required else f"[{_spelling(each)}]" for each in arguments]
    yield f"## kvstate {name}"
    yield f"```text\n{' '.join(['kvstate', name, *usage, '[OPTIONS]'])}\n```"
    yield command.help
    rows = [(code(_spelling(each)), _default(each), each.help) for each in command.params]
    yield table(("Argument or option", "Default", "Meaning"), rows)


def _spelling(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return str(value)
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _default(parameter: Any) -> str:
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if parameter.secondary_opts:
        return code((parameter.opts if parameter.default else parameter.secondary_opts)[0])
    if parameter.required or parameter.default in (None, "") or parameter.default is False:
        return ""
    return code(getattr(parameter.default, "value", parameter.default))
