"""What the source says of its names. griffe reads it, so no optional package need be installed."""

from functools import cache
from pathlib import Path
from typing import Any

import griffe

_WIDTH = 88


@cache
def _package() -> Any:
    return griffe.load("kvstate", search_paths=[Path(__file__).parents[2]], allow_inspection=False)


def find(path: str) -> Any:
    found = _package().modules_collection[path]
    return found.final_target if found.is_alias else found


def members(owner: Any) -> list[Any]:
    """The public ones, its own before those that it inherits."""
    found: dict[str, Any] = {}
    for each in owner, *owner.mro():
        found |= {name: m for name, m in each.members.items() if name not in found}
    return [member for name, member in found.items() if not name.startswith("_")]


def docstring(member: Any) -> str:
    return str(member.docstring.value) if member.docstring else ""


def comment(member: Any, line: int | None = None) -> str:
    """The one at the end of its first line, or of another line of its file."""
    text = member.lines_collection[member.filepath][(line or member.lineno) - 1]
    return str(text.partition("  # ")[2])


def sentence(text: str) -> str:
    return text and text[0].upper() + text[1:].removesuffix(".") + "."


def meaning(member: Any) -> str:
    return docstring(member) or sentence(comment(member))


def signature(name: str, function: Any, *, is_constructor: bool = False) -> str:
    kinds, parts = griffe.ParameterKind, list[str]()
    for each in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if each.name not in ("self", "cls"):
            default = f" = {_value(each.default)}" if each.default and not stars else ""
            parts.append(f"{stars}{each.name}: {each.annotation}{default}")
    returns = "" if is_constructor else f" -> {function.returns}"
    if len(line := f"{name}({', '.join(parts)}){returns}") <= _WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"


def _value(default: Any) -> Any:
    """A constant's name means nothing to a reader."""
    if isinstance(default, griffe.ExprName) and default.name.isupper():
        return find(default.canonical_path).value
    return default
