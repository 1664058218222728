"""The commands that put questions to a log, and `kvstate report`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvstate.cli.output import JsonFlag, plain, print_json, say, table_lines, warn
from kvstate.errors import InvalidArgument
from kvstate.model import Media, ReuseScope
from kvstate.model.schema import to_json

if TYPE_CHECKING:
    from kvstate.inspection import Inspector
    from kvstate.inspection.views.parts import View

_PANEL = "Debug from a log"
_EVENT_LINE = "{:<9} {:<10} {:<15} {:<12} {:<8} {:<5} {}"  # fixed, since events are streamed
_MOST_PROMPT_BYTES, _MOST_PROMPT_TOKENS = 64 << 20, 1 << 22

Log = Annotated[Path, typer.Argument(help="A log file, or the folder of a capped log.")]
IndexPath = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Keep the log's index here.", show_default="LOG.kvindex"),
]
At = Annotated[
    int | None,
    typer.Option(metavar="EVENT", help="Look just after this event.", show_default="now"),
]
Start = Annotated[int, typer.Option(metavar="EVENT", help="Begin with this event.")]
Stop = Annotated[int | None, typer.Option(metavar="EVENT", help="Stop just before this event.")]
Limit = Annotated[int, typer.Option(metavar="N", min=0, help="Show at most N rows; 0 shows all.")]
Lora = Annotated[str | None, typer.Option(metavar="NAME", help="The LoRA adapter of the scope.")]
Salt = Annotated[str | None, typer.Option(metavar="TEXT", help="The salt of the scope.")]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME_OR_FOLDER", help="The model's tokenizer, to show prompts as text."),
]
ShowSalts = Annotated[
    bool, typer.Option("--show-salts/--hide-salts", help="Name tenants by salt, or by an alias.")
]


class Order(StrEnum):
    AGE = "age"
    BLOCKS = "blocks"
    UNSHARED = "unshared"


def register(app: typer.Typer) -> None:
    for command in (summary, watch, why, holders, tree, diff, request, block, events, report):
        app.command(rich_help_panel=_PANEL)(command)


def summary(
    log: Log,
    start: Start = 0,
    stop: Stop = None,
    periods: Annotated[
        int,
        typer.Option(
            metavar="N", help="Cut the log into N periods of about equally many requests."
        ),
    ] = 10,
    limit: Limit = 10,
    tokenizer: Tokenizer = None,
    show_salts: ShowSalts = True,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the hit rate, the causes of misses, who evicts whom, and how full the pool was."""
    from kvstate.inspection.views.overview import of_summary

    with _inspecting(log, index, tokenizer) as inspector:
        answer = inspector.summary(start=start, stop=stop, periods=periods, show_salts=show_salts)
        _show(inspector, to_json(answer) if as_json else of_summary(answer, limit))


def watch(
    log: Log,
    window: Annotated[float, typer.Option(metavar="SECONDS", help="How far to look back.")] = 60,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="How often to look.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Show one view, and end.")] = False,
    limit: Limit = 3,
    tokenizer: Tokenizer = None,
    show_salts: ShowSalts = True,
    index: IndexPath = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each view as JSON.")] = False,
) -> None:
    """Show a live view of a growing log, until its writer closes it or dies."""
    from rich.live import Live
    from rich.text import Text

    from kvstate.inspection.views.overview import of_moment

    with _inspecting(log, index, tokenizer, follow=True) as inspector, suppress(KeyboardInterrupt):
        moments = inspector.watch(window=window, interval=interval, show_salts=show_salts)
        if sys.stdout.isatty() and not (as_json or once):
            with Live(auto_refresh=False) as screen:
                for moment in moments:
                    text = "\n".join(_lines(of_moment(moment, limit)))
                    screen.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
            return
        for _, alike in groupby(moments, key=lambda m: (m.holdings.event, m.is_last)):
            moment = next(alike)
            _show(inspector, to_json(moment) if as_json else of_moment(moment, limit))
            print(end="" if as_json or once else "\n", flush=True)
            if once:
                return


def why(
    log: Log,
    request: Annotated[str | None, typer.Argument(help="The id of the request to explain.")] = None,
    at: Annotated[
        int | None,
        typer.Option(metavar="EVENT", help="Explain its last admission up to this event."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="IDS", help="Explain this prompt instead, such as 5,17,9.")
    ] = None,
    tokens_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Read that prompt from a file, or - for stdin."),
    ] = None,
    lora: Lora = None,
    salt: Salt = None,
    media: Annotated[
        list[str] | None, typer.Option(metavar="START:END:HEX", help="A media item of the prompt.")
    ] = None,
    tokenizer: Tokenizer = None,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Explain why a request reused what it did, or what a prompt would reuse now."""
    from kvstate.inspection.views.details import of_explanation

    if [request, tokens, tokens_file].count(None) != 2:
        raise InvalidArgument("give one of a request's id, --tokens and --tokens-file")
    if request is not None and (lora or salt or media):
        raise InvalidArgument("--lora, --salt and --media describe a prompt; a request has its own")
    if request is None and at is not None:
        raise InvalidArgument("--at chooses among a request's admissions; a prompt is judged now")
    with _inspecting(log, index, tokenizer) as inspector:
        if request is not None:
            answer = inspector.why(request, at=at)
        else:
            prompt = _token_ids(tokens or "" if tokens_file is None else _read(tokens_file))
            items = [_media_item(text) for text in media or ()]
            answer = inspector.why_prompt(prompt, ReuseScope(lora, salt), media=items)
        _show(inspector, to_json(answer) if as_json else of_explanation(answer))


def holders(
    log: Log,
    at: At = None,
    sort: Annotated[
        Order, typer.Option(metavar="ORDER", help="Sort by age, blocks or unshared (blocks).")
    ] = Order.AGE,
    limit: Limit = 50,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Show who holds the pool, and what is never released."""
    from kvstate.inspection.views.details import of_holdings

    with _inspecting(log, index) as inspector:
        answer = inspector.holders(at)
        if sort is not Order.AGE:
            answer = answer.largest_first(unshared=sort is Order.UNSHARED)
        _show(inspector, to_json(answer) if as_json else of_holdings(answer, limit))


def tree(
    log: Log,
    at: At = None,
    limit: Limit = 50,
    tokenizer: Tokenizer = None,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the tree of cached prefixes at an event."""
    from kvstate.inspection.views.details import of_tree

    with _inspecting(log, index, tokenizer) as inspector:
        answer = inspector.tree(at)
        _show(inspector, to_json(answer) if as_json else of_tree(answer, limit))


def diff(
    log: Log,
    before: Annotated[int, typer.Argument(help="The number of the earlier event.")],
    after: Annotated[
        int | None, typer.Argument(help="The later one; by default, the last.")
    ] = None,
    limit: Limit = 50,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what the tree gained and lost between two events."""
    from kvstate.inspection.views.details import of_difference

    with _inspecting(log, index) as inspector:
        answer = inspector.diff(before, after)
        _show(inspector, to_json(answer) if as_json else of_difference(answer, limit))


def request(
    log: Log,
    request: Annotated[str, typer.Argument(help="A request's id, or a pin's name.")],
    tokenizer: Tokenizer = None,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Show all that one request did."""
    from kvstate.inspection.views.details import of_request

    with _inspecting(log, index, tokenizer) as inspector:
        answer, start = inspector.request(request), inspector.reader.header.clock_time
        _show(inspector, to_json(answer) if as_json else of_request(answer, start))


def block(
    log: Log,
    block: Annotated[int, typer.Argument(help="A block's id.")],
    group: Annotated[int, typer.Option(metavar="N", help="Its attention group.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Show all that happened to one block."""
    from kvstate.inspection.views.details import of_block

    with _inspecting(log) as inspector:
        steps, start = inspector.block(block, group=group), inspector.reader.header.clock_time
        _show(inspector, {"steps": to_json(steps)} if as_json else of_block(steps, start))


def events(
    log: Log,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep these kinds, such as Stored,Evicted."),
    ] = None,
    request: Annotated[str | None, typer.Option(metavar="ID", help="Keep this request's.")] = None,
    block: Annotated[int | None, typer.Option(metavar="ID", help="Keep this block's.")] = None,
    group: Annotated[int | None, typer.Option(metavar="N", help="Keep this group's.")] = None,
    lora: Lora = None,
    salt: Salt = None,
    unscoped: Annotated[
        bool, typer.Option("--unscoped", help="Keep those with no adapter and no salt.")
    ] = False,
    start: Start = 0,
    stop: Stop = None,
    limit: Limit = 0,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until the writer closes or dies.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """List events, filtered by kind, request, block, scope or range."""
    from kvstate.inspection.views.details import EVENT_COLUMNS, event_row

    is_scoped = lora is not None or salt is not None
    if unscoped and is_scoped:
        raise InvalidArgument("--unscoped excludes --lora and --salt")
    with _inspecting(log, follow=follow) as inspector:
        chosen = inspector.events(
            kinds=[name.strip() for names in kind or () for name in names.split(",")],
            request=request,
            block=block,
            group=group,
            scope=ReuseScope(lora, salt) if unscoped or is_scoped else None,
            start=start,
            stop=stop,
            follow=follow,
        )
        if not as_json:
            say(_EVENT_LINE.format(*EVENT_COLUMNS))
        with suppress(*[KeyboardInterrupt] * follow):  # the usual end of following
            for event in islice(chosen, min(limit, sys.maxsize) or None):
                if as_json:
                    print_json(to_json(event))
                else:
                    say(_EVENT_LINE.format(*event_row(event, inspector.reader.header.clock_time)))
                if follow:
                    sys.stdout.flush()


def report(
    log: Log,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="FILE", help="Write the page here.", show_default="LOG.html"
        ),
    ] = None,
    tokenizer: Tokenizer = None,
    show_salts: ShowSalts = False,
    index: IndexPath = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one offline page that leads from a symptom to its cause."""
    with _inspecting(log, index, tokenizer) as inspector:
        output = output or Path(f"{log.resolve()}.html")
        inspector.write_report(output, show_salts=show_salts)
        size = output.stat().st_size
        result = {"path": str(output), "bytes": size, "last_event": inspector.now}
        _show(inspector, result if as_json else iter([f"wrote {output} ({size / 1e6:.2f} MB)"]))


@contextmanager
def _inspecting(
    log: Path, index: Path | None = None, tokenizer: str | None = None, *, follow: bool = False
) -> Iterator["Inspector"]:
    from kvstate.inspection import Inspector
    from kvstate.log.reading.reader import PATIENCE, LogReader
    from kvstate.tokenizer import load_tokenizer

    shown = ""

    def show(line: str) -> None:
        nonlocal shown
        if line != shown:
            print(f"\r{line:<{len(shown)}}\r", end="", file=sys.stderr, flush=True)
            shown = line

    def on_warning(warning: str) -> None:
        show("")
        warn(f"warning: {warning}")

    def on_progress(share: float) -> None:
        show(f"indexing: {share:.0%}" if share < 1 else "")

    with Inspector(
        LogReader(log, wait=PATIENCE * follow),
        index=index,
        on_warning=on_warning,
        on_progress=on_progress if sys.stderr.isatty() else None,
        tokenizer=None if tokenizer is None else load_tokenizer(tokenizer),
    ) as inspector:
        yield inspector


def _show(inspector: "Inspector", result: "dict[str, object] | View") -> None:
    if isinstance(result, dict):
        print_json({**result, "warnings": inspector.warnings})
        return
    for line in _lines(result):
        print(line)


def _lines(view: "View") -> Iterator[str]:
    for part in view:
        yield from [plain(part)] if isinstance(part, str) else table_lines(*part)


def _read(path: Path) -> str:
    from kvstate.files import Source

    text = bytearray()
    with Source(str(path)) as source:
        for chunk in source.chunks():
            text += chunk
            if len(text) > _MOST_PROMPT_BYTES:
                raise InvalidArgument(
                    f"{path} is longer than a prompt may be, {_MOST_PROMPT_BYTES:,} bytes"
                )
        if source.is_cut_off:
            raise InvalidArgument(f"{path} is cut off")
    return text.decode()


def _token_ids(text: str) -> list[int]:
    text = text.strip().removeprefix("[").removesuffix("]").replace(",", " ")
    words = text.split(maxsplit=_MOST_PROMPT_TOKENS)
    if len(words) > _MOST_PROMPT_TOKENS:
        raise InvalidArgument(f"the prompt is over the limit of {_MOST_PROMPT_TOKENS:,} tokens")
    for position, word in enumerate(words):
        if not (word.isascii() and word.isdigit() and len(word) <= 20):
            raise InvalidArgument(
                f"token {position} is {word!r:.40}; give ids, parted by commas or spaces"
            )
    return list(map(int, words))


def _media_item(text: str) -> Media:
    parts = re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10}):((?:[0-9a-fA-F]{2})+)", text)
    if parts is None:
        raise InvalidArgument(f"--media takes START:END:HEX, such as 4:580:9f2c, not {text!r:.60}")
    return Media(int(parts[1]), int(parts[2]), bytes.fromhex(parts[3]))
