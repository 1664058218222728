"""How the tools that use the driver start."""

import logging
from collections.abc import Callable

import typer


def run(main: Callable[..., None]) -> None:
    logging.getLogger("kvstate").setLevel(logging.ERROR)  # the driver damages stores on purpose
    typer.run(main)
