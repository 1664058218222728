"""`kvstate record`."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvstate.cli.output import JsonFlag, print_json, say, warn
from kvstate.errors import InvalidArgument


def register(app: typer.Typer) -> None:
    app.command()(record)


def record(
    endpoint: Annotated[str, typer.Argument(help="The publisher, such as tcp://127.0.0.1:5557.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A new file; by default, named after the time."
        ),
    ] = None,
    replay: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="The replay socket, for earlier and missed batches."),
    ] = None,
    topic: Annotated[
        str, typer.Option(metavar="TEXT", help="Take only topics that begin with this.")
    ] = "",
    batches: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after N batches.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="N", help="Stop after N seconds.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Capture a kvstate, vLLM or SGLang event stream for `kvstate audit`. It holds prompts."""
    from kvstate.router.wire.sockets import require_zmq

    if seconds is not None and not seconds > 0:
        raise InvalidArgument(f"--seconds must be above 0, not {seconds}")
    require_zmq()
    from kvstate.router.follow import recording

    with _stop_signals() as interrupted:
        result = recording.record(
            endpoint,
            output or Path(time.strftime("kv-events-%Y%m%d-%H%M%S.jsonl")),
            replay_endpoint=replay,
            topic=topic,
            max_batches=batches or math.inf,
            max_seconds=seconds or math.inf,
            interrupted=interrupted,
            tell=warn,
        )
    if result.malformed:
        warn(f"{result.malformed} messages were not in the protocol's framing and were left out")
    if as_json:
        print_json(asdict(result))
    else:
        say(
            f"{result.file}: {result.batches} batches, numbered {result.first_sequence} to "
            f"{result.last_sequence}; gaps: {result.gaps}, restarts: {result.restarts}"
        )


@contextmanager
def _stop_signals() -> Iterator[Callable[[], bool]]:
    """Note Ctrl-C and SIGTERM instead of dying of them, so that the file ends with a whole line."""
    caught: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield lambda: bool(caught)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
