"""Markdown that GitHub and MkDocs both show in the same way."""

import re
from collections.abc import Iterable, Sequence


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = [" | ".join(" ".join(cell.split()) for cell in row) for row in rows]
    top = [" | ".join(head), " | ".join(["---"] * len(head))] if lines else []
    return "\n".join(f"| {line} |" for line in top + lines)


def code(value: object) -> str:
    """For a table's cell, in which the two disagree on how to escape a `|`."""
    return f"`{value}`".replace(" | ", " or ")


def names(values: Iterable[object]) -> str:
    return ", ".join(map(code, values))


def link(text: str, heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[`{text}`](#{anchor})"


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
