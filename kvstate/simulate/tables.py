"""A sweep in words and rows."""

from kvstate.simulate.player import Result
from kvstate.simulate.sizes import format_bytes, format_size
from kvstate.simulate.sweep import ENOUGH, Sweep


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
    logged = [
        ["the log", "", f"{rate:.2%}"] for rate in [result.logged_hit_rate] if rate is not None
    ]
    return list(rows[0]), [*(list(row.values()) for row in rows), unlimited, *logged]


def advice(result: Sweep) -> list[str]:
    """For a planner: where more memory stops paying."""
    largest, lines = result.runs[-1], []
    for policy, run in result.enough.items() if largest.memory_bytes else ():
        if run is None:
            lines.append(f"{policy}: more memory still pays at {largest.label}; try larger sizes")
        else:
            or_less = ", and less may do" * (run.size == result.runs[0].size)
            lines.append(
                f"{policy}: more memory stops paying at {run.label}, which gets at least "
                f"{ENOUGH:.0%} of what any size can{or_less}"
            )
    return lines


def warnings(result: Sweep) -> list[str]:
    too_large = {_pool(run): run.too_large for run in result.runs if run.too_large}
    found = [
        f"requests too large for a pool of {pool}, counted as misses: {count:,}"
        for pool, count in too_large.items()
    ]
    crowded = {_pool(run): run.crowded_out for run in result.runs if run.crowded_out}
    found += [
        f"requests that found a pool of {pool} full of running ones, and so began late, were "
        f"preempted or count as misses: {count:,}; an engine would have queued them"
        for pool, count in crowded.items()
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
