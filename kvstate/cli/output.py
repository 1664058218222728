"""How commands print: results to stdout, all else to stderr, and users' text as plain text."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Annotated

import typer
from rich.cells import cell_len

EXIT_FAULT = 1
EXIT_USAGE = 2
EXIT_PIPE_CLOSED = 141  # what a shell reports for a program ended by SIGPIPE

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def plain(value: object) -> str:
    """The value as text, with control characters spelled out so that they cannot act."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(line: str = "") -> None:
    print(plain(line))


def warn(line: str) -> None:
    print(plain(line), file=sys.stderr)


def print_json(result: object) -> None:
    print(json.dumps(result))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(columns, rows):
        print(line)


def table_lines(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """A row is one line however narrow the terminal, so that no number or name is cut in two."""
    lines = [list(map(plain, row)) for row in (columns, *rows)]
    widths = [max(map(cell_len, cells)) for cells in zip_longest(*lines, fillvalue="")]
    for line in lines:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths))
        yield "  ".join(padded).rstrip()
