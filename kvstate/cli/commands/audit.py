"""`kvstate audit`: find leaks in a capture of KV events."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from kvstate.cli.output import EXIT_FAULT, JsonFlag, print_json, print_table, say, warn

if TYPE_CHECKING:
    from kvstate.audit import Audit, Finding, StreamSummary

_FORMATS = {
    "kvstate": "kvstate log",
    "tensorrt-llm": "TensorRT-LLM capture",
    "vllm-sglang": "vLLM or SGLang capture",
}
_COLUMNS = (
    *("group", "tier", "live", "stored", "removed", "ratio", "growth"),
    *("orphans", "repeated", "unknown"),
)


def register(app: typer.Typer) -> None:
    app.command()(audit)


def audit(
    capture: Annotated[
        str, typer.Argument(help="A kvstate log, or a TensorRT-LLM, vLLM or SGLang capture; or -.")
    ],
    capacity: Annotated[
        int | None,
        typer.Option(
            metavar="BLOCKS", help="Device blocks in one rank's pool. vLLM and SGLang state none."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a capture of KV events for leaks. Exits with 1 only if a fault is proven."""
    from rich.console import Console
    from rich.progress import Progress

    from kvstate.audit import audit_capture

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("auditing", total=None)
        result = audit_capture(
            capture,
            capacity=capacity,
            progress=lambda share: bar.update(task, completed=share, total=1),
        )
    for warning in result.warnings:
        warn(f"warning: {warning}")
    if as_json:
        print_json({"ok": result.ok, "first_bad_event": result.first_bad_event, **asdict(result)})
    else:
        _print(result)
    if not result.ok:
        raise typer.Exit(EXIT_FAULT)


def _print(result: "Audit") -> None:
    say(f"{_FORMATS[result.format]}: {result.events:,} events, {result.live_blocks:,} live blocks")
    for stream in result.streams:
        say()
        _print_stream(stream)
    say()
    for finding in result.findings:
        say(f"{finding.level}: {finding.kind.replace('_', ' ')} at {_place(finding)}")
        say(f"  {finding.message}")
        if finding.fits:
            say(f"  the pattern fits: {finding.fits}")
    say("ok: no fault is proven" if result.ok else f"fault at event {result.first_bad_event}")


def _print_stream(stream: "StreamSummary") -> None:
    say(
        f"{_stream_name(stream)}: gaps {stream.gaps:,} (missing {stream.missing:,}), "
        f"restarts {stream.restarts:,}, clears {stream.clears:,}"
        + f", copies skipped {stream.repeated_messages:,}" * bool(stream.repeated_messages)
        + ", starts mid-stream" * stream.starts_mid_stream
    )
    for pool in stream.pools:
        owner = "" if pool.group is None else f" of group {pool.group}"
        capacity = "unknown" if pool.capacity is None else f"{pool.capacity:,}"
        say(f"{pool.tier} pool{owner}: live {pool.live:,}, peak {pool.peak:,}, capacity {capacity}")
    rows = [
        (
            *(use.group, use.tier, f"{use.live:,}", f"{use.stored:,}", f"{use.removed:,}"),
            *(_cell(use.stored_per_removed, ".2f"), _cell(use.growth, "+.0%")),
            *(_cell(use.orphans, ","), f"{use.repeated_stores:,}", f"{use.unknown_removals:,}"),
        )
        for use in stream.tiers
    ]
    if rows:
        print_table(_COLUMNS, rows)


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _stream_name(part: "StreamSummary | Finding") -> str:
    return f"{part.topic} rank {part.rank}".lstrip()


def _place(finding: "Finding") -> str:
    parts = (
        ("batch ", finding.batch),
        ("line ", finding.line),
        ("", _stream_name(finding)),
        ("group ", finding.group),
        ("", finding.tier),
    )
    known = ", ".join(f"{label}{value}" for label, value in parts if value is not None)
    return f"event {finding.event} ({known})"
