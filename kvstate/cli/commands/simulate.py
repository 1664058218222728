"""`kvstate simulate`: the hit rates that a trace gets from pool sizes and policies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from kvstate.cli.output import EXIT_FAULT, JsonFlag, plain, print_json, print_table, say, warn
from kvstate.errors import InvalidArgument
from kvstate.policies.builtin import BUILT_IN
from kvstate.simulate.caches import CacheOptions
from kvstate.simulate.player import BATCH_TOKENS
from kvstate.simulate.request import TOKENS_PER_ID, Request
from kvstate.simulate.timed import MOST_ANNOUNCED, Engine

_TRACE_POOL, _CHAT_POOL = "3M", "32k"
_MODEL_PANEL, _TIMED_PANEL = "A model, and memory in bytes", "Timed mode"

Trace = Annotated[
    str | None,
    typer.Argument(
        metavar="TRACE",
        help="A trace in Mooncake's format, or - for standard input. "
        "Without one, a built-in chat workload runs against a small real pool.",
    ),
]
PoolTokens = Annotated[
    list[str] | None,
    typer.Option(
        metavar="N",
        help="The pool's size, such as 3000000 or 3M; several as 1M,3M,10M.",
        show_default=f"{_TRACE_POOL}; {_CHAT_POOL} without a trace",
    ),
]
TokensPerBlock = Annotated[int, typer.Option(metavar="N", min=1, help="The size of a block.")]
Policy = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help=f"{' or '.join(BUILT_IN)}; several with commas.", show_default="lru"
    ),
]
WholeBlocks = Annotated[bool, typer.Option("--no-partial-reuse", help="Reuse whole blocks only.")]
Unchecked = Annotated[bool, typer.Option("--no-verify", help="Skip the reference model: faster.")]
Log = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the events of one run.")]
TokensPerId = Annotated[
    int, typer.Option(metavar="N", min=1, help="The tokens that one hash id stands for.")
]
HostTokens = Annotated[
    str, typer.Option(metavar="N", help="The size of a host tier behind each pool.")
]
StoreTokens = Annotated[
    str | None, typer.Option(metavar="N", help="The size of a store behind each pool.")
]
Lookahead = Annotated[
    int | None,
    typer.Option(
        metavar="REQUESTS",
        min=0,
        max=100_000,
        help="Tell the cache of the next so many requests, as if they were waiting.",
        show_default=f"0; with --timed, those that wait, up to {MOST_ANNOUNCED:,}",
    ),
]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Draw the hit rates: .png, .svg or .pdf.")
]
Timed = Annotated[
    bool,
    typer.Option(
        "--timed",
        help="Play requests at their times, with batching, decoding and preemption.",
        rich_help_panel=_TIMED_PANEL,
    ),
]


def _model_option(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, rich_help_panel=_MODEL_PANEL)


Model = Annotated[str | None, _model_option("NAME_OR_FOLDER", "Only its config.json is read.")]
Memory = Annotated[
    list[str] | None, _model_option("SIZE", "The cache's budget; several as 24GiB,72GiB.")
]
HostBytes = Annotated[str | None, _model_option("SIZE", "The size of a host tier.")]
StoreBytes = Annotated[str | None, _model_option("SIZE", "The size of a store.")]
KvDtype = Annotated[str | None, _model_option("NAME", "Such as fp8; by default the model's.")]


def _engine_option(name: str, meaning: str, least: int | None = None) -> Any:
    default = str(Engine.model_fields[name].default)
    return typer.Option(
        metavar="N", min=least, help=meaning, show_default=default, rich_help_panel=_TIMED_PANEL
    )


StepMs = Annotated[float | None, _engine_option("step_ms", "The length of a decode step.")]
PrefillRate = Annotated[float | None, _engine_option("prefill_rate", "Tokens prefilled a second.")]
HostRate = Annotated[float | None, _engine_option("host_rate", "Host tokens fetched a second.")]
StoreRate = Annotated[float | None, _engine_option("store_rate", "Store tokens read a second.")]
StoreDeadline = Annotated[float | None, _engine_option("store_deadline", "Seconds for a prefetch.")]
BatchTokens = Annotated[int | None, _engine_option("batch_tokens", "Most prefill in one step.", 1)]
MaxRunning = Annotated[int | None, _engine_option("max_running", "Most requests at once.")]
Load = Annotated[float | None, _engine_option("load", "Multiplies the rate of arrivals.")]


def register(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    trace: Trace = None,
    *,
    pool_tokens: PoolTokens = None,
    tokens_per_block: TokensPerBlock = 16,
    policy: Policy = None,
    whole_blocks: WholeBlocks = False,
    unchecked: Unchecked = False,
    log: Log = None,
    tokens_per_id: TokensPerId = TOKENS_PER_ID,
    host_tokens: HostTokens = "0",
    store_tokens: StoreTokens = None,
    lookahead: Lookahead = None,
    plot: Plot = None,
    model: Model = None,
    memory: Memory = None,
    host_bytes: HostBytes = None,
    store_bytes: StoreBytes = None,
    kv_dtype: KvDtype = None,
    timed: Timed = False,
    step_ms: StepMs = None,
    prefill_rate: PrefillRate = None,
    host_rate: HostRate = None,
    batch_tokens: BatchTokens = None,
    max_running: MaxRunning = None,
    load: Load = None,
    store_rate: StoreRate = None,
    store_deadline: StoreDeadline = None,
    json: JsonFlag = False,
) -> None:
    """Replay a request trace through the cache, and report how much of it is reused."""
    from kvstate.simulate import plots, tables
    from kvstate.simulate.sweep import sweep

    options = CacheOptions(
        pool_tokens=pool_tokens,
        host_tokens=host_tokens,
        model=model,
        kv_dtype=kv_dtype,
        memory=memory,
        host_bytes=host_bytes,
        store_tokens=store_tokens,
        store_bytes=store_bytes,
        policy=policy,
    )
    configs = options.configs(
        {
            "tokens_per_block": tokens_per_block,
            "partial_reuse": not whole_blocks,
            "verify": not unchecked,
        },
        _CHAT_POOL if trace is None else _TRACE_POOL,
    )
    engine = _engine(
        timed,
        step_ms=step_ms,
        prefill_rate=prefill_rate,
        host_rate=host_rate,
        batch_tokens=batch_tokens if timed or model is None else None,
        max_running=max_running,
        load=load,
        store_rate=store_rate,
        store_deadline=store_deadline,
    )
    store = options.store(configs[0])
    if store is None and (store_rate, store_deadline) != (None, None):
        raise InvalidArgument("a store needs a size: give --store-tokens or --store-bytes")
    _check_outputs(trace, log, plot, len(configs))
    with _requests(trace, tokens_per_id, timed) as requests:
        result = sweep(
            requests,
            configs,
            log=log,
            engine=engine,
            batch_tokens=BATCH_TOKENS if batch_tokens is None else batch_tokens,
            store=store,
            real_pools=trace is None and model is None,
            lookahead=lookahead,
        )
    for warning in tables.warnings(result):
        warn(f"warning: {warning}")
    if json:
        print_json(result.as_json())
    else:
        say(tables.summary(result))
        print_table(*tables.table(result))
    if plot is not None:
        plots.plot(result, plot, title=plain(Path(trace or "built-in chat workload").name))
    if result.wrong_tokens:
        raise typer.Exit(EXIT_FAULT)


def _engine(timed: bool, **options: float | None) -> Engine | None:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if given and not timed:
        raise InvalidArgument(f"--{min(given).replace('_', '-')} has no effect without --timed")
    return Engine(**given) if timed else None


def _check_outputs(trace: str | None, log: Path | None, plot: Path | None, num_runs: int) -> None:
    from kvstate.simulate.plots import check_can_plot

    if log is not None and num_runs > 1:
        raise InvalidArgument("--log records one run; give one pool size and one policy")
    read = "/dev/stdin" if trace == "-" else trace
    for flag, path in (("--log", log), ("--plot", plot)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidArgument(f"{flag} needs a file in a folder that exists, not {path}")
        if read is not None and os.path.exists(read) and path.exists() and path.samefile(read):
            raise InvalidArgument(f"{flag} {path} would overwrite the trace; choose another file")
    if plot is not None:
        check_can_plot(plot)
        if log is not None and log.resolve() == plot.resolve():
            raise InvalidArgument("--log and --plot name the same file")


@contextmanager
def _requests(trace: str | None, tokens_per_id: int, timed: bool) -> Iterator[Iterator[Request]]:
    """The workload, with a progress bar on stderr for as long as it is being played."""
    from rich.console import Console
    from rich.progress import Progress

    from kvstate.files import Source
    from kvstate.simulate.chat import chat_workload
    from kvstate.simulate.trace import read_trace

    def tracked(source: Source) -> Iterator[Request]:
        task = progress.add_task("Simulating", total=source.size)
        for request in read_trace(source, tokens_per_id=tokens_per_id, timed=timed):
            yield request
            label = f"{request.number:,} requests"
            progress.update(task, completed=source.position, description=label)

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        if trace is None:
            yield iter(progress.track(chat_workload(), description="Simulating"))
        else:
            with Source(trace) as source:
                yield tracked(source)
