"""How commands print: results to stdout, all else to stderr, and users' text as plain text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

EXIT_FAULT = 1
EXIT_USAGE = 2
EXIT_PIPE_CLOSED = 141  # what a shell reports for a program ended by SIGPIPE
_WIDTH_WHEN_PIPED = 10_000  # a pipe has no width, and wrapped rows would defeat grep

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def plain(value: object) -> str:
    """The value as text, with control characters spelled out so that they cannot act."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(line: str = "") -> None:
    print(plain(line))


def warn(line: str) -> None:
    print(plain(line), file=sys.stderr)


def print_json(result: object) -> None:
    print(json.dumps(result))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(plain(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_WHEN_PIPED)
    with console.capture() as text:  # on a closed pipe, rich itself would exit with status 1
        console.print(table)
    print(text.get(), end="")
