"""`kvstate simulate`: the hit rates that a trace gets from pool sizes and policies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvstate.cli.output import EXIT_FAULT, JsonFlag, print_json, print_table, say, warn
from kvstate.config import MAX_BLOCKS, MAX_TOKENS_PER_BLOCK, CacheConfig
from kvstate.errors import InvalidArgument
from kvstate.policies.builtin import BUILT_IN
from kvstate.simulate.sizes import format_size, parse_sizes

if TYPE_CHECKING:
    from kvstate.simulate.request import Request
    from kvstate.simulate.sweep import Sweep

_TRACE_POOL, _CHAT_POOL = "3M", "32768"

Trace = Annotated[
    str | None,
    typer.Argument(
        metavar="[TRACE]",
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
TokensPerBlock = Annotated[
    int, typer.Option(metavar="N", min=1, max=MAX_TOKENS_PER_BLOCK, help="The size of a block.")
]
Policy = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help=f"{' or '.join(BUILT_IN)}; several with commas.", show_default="lru"
    ),
]
PartialReuse = Annotated[bool, typer.Option(help="Reuse down to the token, not whole blocks only.")]
Verify = Annotated[bool, typer.Option(help="Check each event against the reference model.")]
Log = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the events of one run.")]
TokensPerId = Annotated[
    int, typer.Option(metavar="N", min=1, help="The tokens that one hash id stands for.")
]


def register(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    trace: Trace = None,
    *,
    pool_tokens: PoolTokens = None,
    tokens_per_block: TokensPerBlock = 16,
    policy: Policy = None,
    partial_reuse: PartialReuse = True,
    verify: Verify = True,
    log: Log = None,
    tokens_per_id: TokensPerId = 512,
    json: JsonFlag = False,
) -> None:
    """Replay a request trace through the cache, and report how much of it is reused."""
    from kvstate.simulate.sweep import sweep

    sizes = pool_tokens or [_CHAT_POOL if trace is None else _TRACE_POOL]
    configs = [
        CacheConfig(
            num_blocks=num_blocks,
            tokens_per_block=tokens_per_block,
            partial_reuse=partial_reuse,
            verify=verify,
            policy=name,
        )
        for num_blocks in _pool_blocks(sizes, tokens_per_block)
        for name in _policies(policy or ["lru"])
    ]
    if log is not None and len(configs) > 1:
        raise InvalidArgument("--log records one run; give one pool size and one policy")
    _check_output("--log", log, trace)
    with _requests(trace, tokens_per_id) as requests:
        result = sweep(requests, configs, log=log, real_pools=trace is None)
    _warn_of_limits(result)
    if json:
        print_json(result.as_json())
    else:
        _print(result)
    if result.wrong_tokens:
        raise typer.Exit(EXIT_FAULT)


def _pool_blocks(options: list[str], tokens_per_block: int) -> list[int]:
    sizes = [size for option in options for size in parse_sizes(option)]
    for size in sizes:
        if not 1 <= size // tokens_per_block <= MAX_BLOCKS:
            raise InvalidArgument(
                f"--pool-tokens {size} is {size // tokens_per_block:,} blocks of "
                f"{tokens_per_block} tokens, and a pool has 1 to {MAX_BLOCKS:,}"
            )
    return sorted({size // tokens_per_block for size in sizes})


def _policies(options: list[str]) -> list[str]:
    names = [name.strip().lower() for option in options for name in option.split(",")]
    for name in names:
        if name not in BUILT_IN:
            raise InvalidArgument(f"there is no policy {name!r}; choose {' or '.join(BUILT_IN)}")
    return list(dict.fromkeys(names))


def _check_output(flag: str, path: Path | None, trace: str | None) -> None:
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise InvalidArgument(f"{flag} needs a file in a folder that exists, not {path}")
    read = "/dev/stdin" if trace == "-" else trace
    if read is not None and os.path.exists(read) and path.exists() and path.samefile(read):
        raise InvalidArgument(f"{flag} {path} would overwrite the trace; choose another file")


@contextmanager
def _requests(trace: str | None, tokens_per_id: int) -> "Iterator[Iterator[Request]]":
    """The workload, with a progress bar on stderr for as long as it is being played."""
    from rich.console import Console
    from rich.progress import Progress

    from kvstate.files import Source
    from kvstate.simulate.chat import chat_workload
    from kvstate.simulate.trace import read_trace

    def tracked(source: Source) -> "Iterator[Request]":
        task = progress.add_task("Simulating", total=source.size)
        for request in read_trace(source, tokens_per_id=tokens_per_id):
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


def _warn_of_limits(result: "Sweep") -> None:
    for pool_tokens, count in {run.pool_tokens: run.too_large for run in result.runs}.items():
        if count:
            warn(
                f"warning: requests too large for a pool of {pool_tokens:,} tokens, "
                f"counted as misses: {count:,}"
            )


def _print(result: "Sweep") -> None:
    first = result.runs[0]
    say(
        f"{first.requests:,} requests, {first.prompt_tokens:,} prompt tokens, "
        f"blocks of {first.tokens_per_block}"
    )
    rows = [
        [
            format_size(run.pool_tokens),
            run.policy,
            f"{run.hit_rate:.2%}",
            f"{run.hit_rate / result.ceiling:.0%}" if result.ceiling else "",
            f"{run.evicted_blocks:,}",
        ]
        for run in result.runs
    ]
    rows.append(["unlimited", "", f"{result.ceiling:.2%}"])
    print_table(["pool", "policy", "hit rate", "of ceiling", "evicted blocks"], rows)
    if result.wrong_tokens is not None:
        say(f"Slots that read back wrong from the real pool: {result.wrong_tokens:,}")
