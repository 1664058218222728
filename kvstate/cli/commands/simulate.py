"""`kvstate simulate`: the hit rates that a trace gets from pool sizes and policies."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from kvstate.cli.output import EXIT_FAULT, JsonFlag, plain, print_json, print_table, say, warn
from kvstate.config import CacheConfig
from kvstate.errors import InvalidArgument
from kvstate.policies.builtin import BUILT_IN
from kvstate.simulate.caches import CacheOptions
from kvstate.simulate.player import BATCH_TOKENS
from kvstate.simulate.readers.reading import CONVERSATIONS, Reading, TimeUnit, Turns
from kvstate.simulate.request import TOKENS_PER_ID, Request
from kvstate.simulate.timed import MOST_ANNOUNCED, Engine

_TRACE_POOL, _CHAT_POOL = 3_000_000, 32_000
_MODEL_PANEL, _TIMED_PANEL = "A model, and memory in bytes", "Timed mode"
_TRACE_PANEL = "Reading a trace"
_NOT_FOR_LOGS = {
    *("tokens_per_id", "tokenizer", "time_unit", "turns", "conversations"),
    *("timed", "batch_tokens", "store_tokens", "store_bytes"),
}

Trace = Annotated[
    str | None,
    typer.Argument(
        metavar="TRACE_OR_LOG",
        help="A trace, a folder of them, - for standard input, or a kvstate log. "
        "Without one, a built-in chat workload runs against a small real pool.",
    ),
]
PoolTokens = Annotated[
    list[str] | None,
    typer.Option(
        metavar="N",
        help="The pool's size in tokens, such as 3000000, 3M or 500k, rounded down to blocks. "
        "Give several as 1M,3M, or as 1M..16M, which doubles from one to the other. "
        "For a log, 2x is twice its own size.",
        show_default="3M; a log's own; 32k without a trace",
    ),
]
TokensPerBlock = Annotated[int, typer.Option(metavar="N", min=1, help="The tokens in a block.")]
Policy = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help=f"Evict by {' or '.join(BUILT_IN)}. Give several with commas.",
        show_default="lru",
    ),
]
WholeBlocks = Annotated[bool, typer.Option("--no-partial-reuse", help="Reuse whole blocks only.")]
Unchecked = Annotated[
    bool, typer.Option("--no-verify", help="Run faster, without the reference model.")
]
Log = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write the events of a single run to this new file."),
]


def _trace_option(meaning: str, **options: Any) -> Any:
    return typer.Option(help=meaning, rich_help_panel=_TRACE_PANEL, **options)


Tokenizer = Annotated[
    str | None, _trace_option("The tokenizer for a trace that has text.", metavar="NAME_OR_FOLDER")
]
Unit = Annotated[
    TimeUnit | None,
    _trace_option("Read times as s or ms, and not in the format's unit.", metavar="UNIT"),
]
RowsHold = Annotated[
    Turns | None,
    _trace_option(
        "Say whether a session's row has its whole prompt or only new tokens: whole or new.",
        metavar="KIND",
    ),
]
Conversations = Annotated[
    int,
    _trace_option("Play N at once, if the trace gives them no start times.", metavar="N", min=1),
]
TokensPerId = Annotated[
    int, _trace_option("The tokens that one hash id stands for.", metavar="N", min=1)
]
HostTokens = Annotated[
    str, typer.Option(metavar="N", help="Put a host tier of N tokens behind each pool.")
]
StoreTokens = Annotated[
    str | None, typer.Option(metavar="N", help="Put a store of N tokens behind each pool.")
]
Lookahead = Annotated[
    int | None,
    typer.Option(
        metavar="REQUESTS",
        min=0,
        max=100_000,
        help="Tell the cache of the next so many requests, as if they were waiting.",
        show_default=f"0; a log's own; with --timed, those that wait, up to {MOST_ANNOUNCED:,}",
    ),
]
Plot = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Plot the hit rates as .png, .svg or .pdf. Needs the plot extra."
    ),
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


Model = Annotated[
    str | None,
    _model_option(
        "NAME_OR_FOLDER",
        "Size the cache for this model, from a folder or the Hugging Face Hub. "
        "Only its config.json is read.",
    ),
]
Memory = Annotated[
    list[str] | None,
    _model_option(
        "SIZE",
        "With a model, the memory for KV, in place of --pool-tokens. "
        "Give one size such as 80GB, or several as 24GiB,72GiB or 8GiB..1TiB.",
    ),
]
HostBytes = Annotated[str | None, _model_option("SIZE", "With a model, the host tier's size.")]
StoreBytes = Annotated[str | None, _model_option("SIZE", "With a model, the store's size.")]
KvDtype = Annotated[
    str | None,
    _model_option(
        "NAME",
        "Keep KV as fp8, fp16, bf16 or fp32, and not as the model does. "
        "Recurrent states keep their own type.",
    ),
]


def _engine_option(name: str, meaning: str, least: int | None = None) -> Any:
    default = str(Engine.model_fields[name].default)
    return typer.Option(
        metavar="N", min=least, help=meaning, show_default=default, rich_help_panel=_TIMED_PANEL
    )


StepMs = Annotated[float | None, _engine_option("step_ms", "Milliseconds for a decode step.")]
PrefillRate = Annotated[float | None, _engine_option("prefill_rate", "Tokens prefilled a second.")]
HostRate = Annotated[float | None, _engine_option("host_rate", "Host tokens fetched a second.")]
StoreRate = Annotated[float | None, _engine_option("store_rate", "Store tokens read a second.")]
StoreDeadline = Annotated[
    float | None, _engine_option("store_deadline", "Seconds that a request waits for the store.")
]
BatchTokens = Annotated[
    int | None, _engine_option("batch_tokens", "The most tokens prefilled in one step.", 1)
]
MaxRunning = Annotated[int | None, _engine_option("max_running", "The most requests at once.")]
Load = Annotated[float | None, _engine_option("load", "Make requests arrive N times as fast.")]


def register(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    context: typer.Context,
    trace: Trace = None,
    *,
    pool_tokens: PoolTokens = None,
    tokens_per_block: TokensPerBlock = 16,
    policy: Policy = None,
    whole_blocks: WholeBlocks = False,
    unchecked: Unchecked = False,
    log: Log = None,
    tokens_per_id: TokensPerId = TOKENS_PER_ID,
    tokenizer: Tokenizer = None,
    time_unit: Unit = None,
    turns: RowsHold = None,
    conversations: Conversations = CONVERSATIONS,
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
    """Replay a trace or a log's traffic through the cache, and report how much is reused."""
    from kvstate.log import LogReader
    from kvstate.simulate import plots, tables
    from kvstate.simulate.logs.sweep import config_of, is_log, sweep_log
    from kvstate.simulate.sweep import sweep

    # A log and some formats bring defaults of their own, which a typed flag overrides.
    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    reader = LogReader(trace) if trace is not None and is_log(trace) else None
    if reader is not None and (unused := typed & _NOT_FOR_LOGS):
        raise InvalidArgument(
            f"--{min(unused).replace('_', '-')} is for traces; a log is played as it happened"
        )
    options = CacheOptions(
        pool_tokens=pool_tokens,
        host_tokens=host_tokens if "host_tokens" in typed else None,
        tokens_per_block=tokens_per_block if "tokens_per_block" in typed else None,
        whole_blocks=whole_blocks,
        verify=not unchecked,
        model=model,
        kv_dtype=kv_dtype,
        memory=memory,
        host_bytes=host_bytes,
        store_tokens=store_tokens,
        store_bytes=store_bytes,
        policy=policy,
    )
    usual = CacheConfig(num_blocks=(_CHAT_POOL if trace is None else _TRACE_POOL) // 16)
    configs = options.configs(config_of(reader) if reader else usual, is_logged=bool(reader))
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
    reading = Reading(
        timed=timed,
        tokens_per_id=tokens_per_id if "tokens_per_id" in typed else None,
        time_unit=time_unit,
        turns=turns,
        tokenizer=tokenizer,
        conversations=conversations,
        seconds_per_token=(engine or Engine()).step_ms / 1000,
        warn=(warnings := list[str]()).append,
    )
    with _progress() as advance, ExitStack() as files:
        if reader is not None:
            result = sweep_log(
                reader,
                configs,
                log=log,
                lookahead=lookahead,
                warn=warnings.append,
                progress=advance,
            )
        else:
            result = sweep(
                _requests(trace, reading, files, advance),
                configs,
                log=log,
                engine=engine,
                batch_tokens=BATCH_TOKENS if batch_tokens is None else batch_tokens,
                store=store,
                real_pools=trace is None and model is None,
                lookahead=lookahead,
            )
    for warning in (*warnings, *tables.warnings(result)):
        warn(f"warning: {warning}")
    if json:
        print_json(result.as_json())
    else:
        say(tables.summary(result))
        print_table(*tables.table(result))
        for line in tables.advice(result):
            say(line)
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
    read = [] if trace is None else [Path("/dev/stdin" if trace == "-" else trace)]
    read += [path for folder in read if folder.is_dir() for path in folder.iterdir()]
    for flag, path in (("--log", log), ("--plot", plot)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidArgument(f"{flag} needs a file in a folder that exists, not {path}")
        if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in read):
            raise InvalidArgument(f"{flag} {path} would overwrite the trace; choose another file")
    if plot is not None:
        check_can_plot(plot)
        if log is not None and log.resolve() == plot.resolve():
            raise InvalidArgument("--log and --plot name the same file")


@contextmanager
def _progress() -> Iterator[Callable[[float], None]]:
    """A bar on stderr, which is told the share that is done."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Simulating", total=None)
        yield lambda share: progress.update(task, completed=share, total=1)


def _requests(
    trace: str | None, reading: Reading, files: ExitStack, advance: Callable[[float], None]
) -> Iterator[Request]:
    from kvstate.files import Source
    from kvstate.simulate.chat import chat_workload
    from kvstate.simulate.trace import files_of, read_traces

    if trace is None:
        for request in (chats := chat_workload()):
            yield request
            advance(request.number / len(chats))
        return
    paths, opened = files_of(trace), list[tuple[int, Source]]()

    def sources() -> Iterator[Source]:
        for number, path in enumerate(paths):
            files.close()
            opened[:] = [(number, source := files.enter_context(Source(path)))]
            yield source

    for request in read_traces(sources(), "standard input" if trace == "-" else trace, reading):
        yield request
        ((number, source),) = opened
        if source.size:
            advance((number + source.position / source.size) / len(paths))
