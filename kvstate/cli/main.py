"""The entry point. Exit status: 0 fine, 1 a proven fault, 2 bad usage or unreadable input."""

import importlib
import io
import os
import pkgutil
import sys

import typer

from kvstate.cli import commands
from kvstate.cli.output import EXIT_FAULT, EXIT_PIPE_CLOSED, EXIT_USAGE, warn
from kvstate.errors import KVStateError
from kvstate.model import InvariantViolation


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def overview() -> None:
        """Run, size, verify and debug a paged KV cache."""

    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def main(arguments: list[str] | None = None) -> None:
    if sys.stdout is None:  # started with `>&-`
        warn("error: standard output is closed")
        sys.exit(EXIT_USAGE)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log may have names that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            build_app()(args=arguments, prog_name="kvstate")
        except SystemExit as stop:
            if isinstance(stop.__context__, BrokenPipeError):  # typer makes it status 1, a fault
                raise stop.__context__ from None
            sys.stdout.flush()
            raise
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_PIPE_CLOSED)
    except MemoryError:
        warn("error: out of memory")
        sys.exit(EXIT_USAGE)
    except (KVStateError, OSError) as error:
        warn(f"error: {error}")
        sys.exit(EXIT_FAULT if isinstance(error, InvariantViolation) else EXIT_USAGE)
