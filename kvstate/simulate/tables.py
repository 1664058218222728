"""A sweep in words and rows."""

from kvstate.simulate.player import Result
from kvstate.simulate.sizes import format_bytes, format_size
from kvstate.simulate.sweep import Sweep


def summary(result: Sweep) -> str:
    run = result.runs[0]
    parts = [
        f"{run.requests:,} requests",
        f"{run.prompt_tokens:,} prompt tokens",
        f"blocks of {run.tokens_per_block}",
    ]
    if run.host_tokens:
        size = format_bytes(run.host_bytes) if run.host_bytes else format_size(run.host_tokens)
        parts.append(f"a host tier of {size}")
    if result.wrong_tokens is not None:
        parts.append(f"{result.wrong_tokens:,} read back wrong from the real pool")
    return ", ".join(parts)


def table(result: Sweep) -> tuple[list[str], list[list[str]]]:
    rows = [_cells(run, result.ceiling) for run in result.runs]
    unlimited = ["unlimited", "", f"{result.ceiling:.2%}"]
    return list(rows[0]), [*(list(row.values()) for row in rows), unlimited]


def warnings(result: Sweep) -> list[str]:
    too_large = {_pool(run): run.too_large for run in result.runs if run.too_large}
    found = [
        f"requests too large for a pool of {pool}, counted as misses: {count:,}"
        for pool, count in too_large.items()
    ]
    if (timings := result.runs[0].timings) and timings.out_of_order:
        found.append(
            "requests dated before an earlier line, and played at that line's time: "
            f"{timings.out_of_order:,}; sort the trace by timestamp"
        )
    return found


def _pool(run: Result) -> str:
    return run.label if run.memory_bytes else f"{run.pool_tokens:,} tokens"


def _cells(run: Result, ceiling: float) -> dict[str, str]:
    cells = {
        "memory" if run.memory_bytes else "pool": run.label,
        "policy": run.policy,
        "hit rate": f"{run.hit_rate:.2%}",
        "of ceiling": f"{run.hit_rate / ceiling:.0%}" if ceiling else "",
    }
    if run.host_tokens:
        cells["from host"] = format_size(run.tokens_from_host)
    if run.tokens_from_store is not None:
        cells["from store"] = format_size(run.tokens_from_store)
    if timings := run.timings:
        cells["TTFT p50"] = _seconds(timings.first_token_p50)
        cells["TTFT p99"] = _seconds(timings.first_token_p99)
        cells["peak running"] = str(timings.peak_running)
        cells["preempted"] = f"{timings.preemptions:,}"
    return cells


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"
