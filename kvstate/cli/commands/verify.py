"""`kvstate verify`: run a log through the reference model."""

import signal
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvstate.cli.output import EXIT_FAULT, EXIT_USAGE, JsonFlag, print_json, say, warn

if TYPE_CHECKING:
    from kvstate.log import Verification


def register(app: typer.Typer) -> None:
    app.command()(verify)


def verify(
    log: Annotated[Path, typer.Argument(help="A log file, or the folder of a capped log.")],
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep checking until the writer closes or dies.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check a log's events and checkpoints with the reference model."""
    result = _run(log, follow)
    if torn := result.torn_tail:
        warn(
            f"warning: torn tail: {torn.path} ends {torn.num_bytes:,} bytes into the record at "
            f"offset {torn.offset}"
        )
    elif result.ok and not result.closed:
        warn("warning: the log is not closed: its writer still runs, or stopped without closing")
    if not result.ok:
        warn(f"error: {result.violation or result.damage}")
    if as_json:
        print_json(_as_json(result))
    else:
        passed = f"{result.events:,} events and {result.checkpoints:,} checkpoints verified"
        trouble = "fault" if result.violation else "damage"
        say(f"ok: {passed}" if result.ok else f"failed: {passed} before the {trouble}")
    if not result.ok:
        raise typer.Exit(EXIT_FAULT if result.violation else EXIT_USAGE)


def _run(log: Path, follow: bool) -> "Verification":
    """Verify with a progress bar. Being told to stop is the usual end of following."""
    from rich.console import Console
    from rich.progress import Progress

    from kvstate.log import LogReader, Verification, verify_log
    from kvstate.log.reading.reader import PATIENCE

    reader = LogReader(log, wait=PATIENCE * follow)
    latest, num_gaps, console = Verification(), 0, Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("verifying", total=None if follow else reader.last_event + 1)

    def note(result: Verification) -> None:
        nonlocal latest, num_gaps
        for gap in result.gaps[num_gaps:]:
            warn(f"warning: gap: events {gap.first_event} to {gap.last_event}: {gap.cause}")
        latest, num_gaps = result, len(result.gaps)
        bar.update(task, completed=result.last_event + 1)

    usual = signal.signal(signal.SIGTERM, signal.default_int_handler) if follow else None
    try:
        with bar:
            return verify_log(reader, follow=follow, progress=note)
    except KeyboardInterrupt:
        if not follow:
            raise
        reader.refresh()
        if (behind := reader.last_event - latest.last_event) > 0:
            warn(f"warning: stopped after event {latest.last_event}, {behind:,} short of the end")
        latest.closed = reader.closed
        return latest
    finally:
        if usual is not None:
            signal.signal(signal.SIGTERM, usual)


def _as_json(result: "Verification") -> dict[str, Any]:
    torn, fault, damage = result.torn_tail, result.violation, result.damage
    return {
        "ok": result.ok,
        "events": result.events,
        "checkpoints": result.checkpoints,
        "last_event": result.last_event,
        "closed": result.closed,
        "gaps": [asdict(gap) for gap in result.gaps],
        "torn_tail": torn and {**asdict(torn), "path": str(torn.path)},
        "violation": fault
        and {
            "rule": fault.rule,
            "event": fault.event and fault.event.number,
            "block": fault.block,
            "message": str(fault),
        },
        "damage": damage
        and {"path": str(damage.path), "offset": damage.offset, "message": str(damage)},
    }
