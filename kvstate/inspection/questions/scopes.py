"""Which adapter or tenant takes the cache, and whose requests evict whose blocks."""

from collections import Counter, defaultdict

from msgspec import Struct

from kvstate.inspection.index.file import Index
from kvstate.inspection.index.occupancy import bytes_per_block
from kvstate.inspection.misses import FOR_ROOM, Cause, among
from kvstate.model import ReuseScope


class ScopeUse(Struct, frozen=True):
    """One scope's part of a summary."""

    scope: ReuseScope
    alias: str | None  # stands for its salt where salts are hidden
    requests: int
    prompt_tokens: int
    reused_tokens: int
    hit_rate: float
    misses: dict[str, int]
    stored_blocks: int
    evicted_blocks: int
    cached_blocks: int  # after the last event of the range
    cached_bytes: int | None  # in an arena


class Displacement(Struct, frozen=True):
    """Blocks of `scope` that were evicted to make room for the requests of `evictor`."""

    evictor: ReuseScope | None  # None if no request needed the room
    scope: ReuseScope
    num_blocks: int  # evicted in the range
    num_missed_tokens: int  # missed in the range, whenever they were evicted


def cached_by_scope(index: Index, event: int, *, in_bytes: bool = False) -> Counter[int]:
    """Counted back from now, since a live view asks about the end of a long log."""
    query = """SELECT grp, scope, -sum(blocks) FROM stores WHERE event > ?1 GROUP BY 1, 2
        UNION ALL SELECT grp, scope, sum(blocks) FROM losses WHERE event > ?1 GROUP BY 1, 2"""
    now = [(g, *pair) for g, counts in enumerate(index.facts.cached) for pair in counts.items()]
    cached, weights = Counter[int](), bytes_per_block(index.layout)
    for group, scope, count in now + index.rows(query, event):
        cached[scope] += count * (weights[group] if in_bytes else 1)
    return cached


def scope_uses(
    index: Index, first: int, last: int, shown: list[ReuseScope]
) -> tuple[ScopeUse, ...]:
    """The largest in the cache first. `shown` has each scope as it may be named."""
    query = """SELECT scope, count(*), sum(tokens), sum(reused) FROM requests
        WHERE event BETWEEN ? AND ? AND counted GROUP BY 1"""
    asked = {scope: counts for scope, *counts in index.rows(query, first, last)}
    query = """SELECT victim_scope, cause, sum(stop - start) FROM counted_misses
        WHERE admission BETWEEN ? AND ? GROUP BY 1, 2"""
    misses: dict[int, dict[str, int]] = defaultdict(lambda: {cause.value: 0 for cause in Cause})
    for scope, cause, count in index.rows(query, first, last):
        misses[scope][cause] = count
    query = "SELECT scope, sum(blocks) FROM {} WHERE event BETWEEN ? AND ? {} GROUP BY 1"
    stored = Counter(dict(index.rows(query.format("stores", ""), first, last)))
    evicted = Counter(
        dict(index.rows(query.format("losses", f"AND {among(FOR_ROOM)}"), first, last))
    )
    cached, uses = cached_by_scope(index, last), []
    in_bytes = cached_by_scope(index, last, in_bytes=True) if index.layout.arena else None
    for scope in sorted({*asked, *stored, *evicted, *+cached}):
        requests, num_tokens, num_reused = asked.get(scope, (0, 0, 0))
        alias = index.without_salt(index.history.scopes[scope]).salt
        hits = (requests, num_tokens, num_reused, num_reused / max(1, num_tokens), misses[scope])
        blocks = (stored[scope], evicted[scope], cached[scope])
        uses.append(
            ScopeUse(
                shown[scope], alias, *hits, *blocks, None if in_bytes is None else in_bytes[scope]
            )
        )
    return tuple(
        sorted(uses, key=lambda use: (-(use.cached_bytes or use.cached_blocks), -use.prompt_tokens))
    )


def displacements(
    index: Index, first: int, last: int, shown: list[ReuseScope]
) -> tuple[Displacement, ...]:
    """The costliest first."""
    query = f"""SELECT evictor, scope, sum(blocks), sum(tokens) FROM (
            SELECT evictor, scope, blocks, 0 AS tokens FROM losses
            WHERE event BETWEEN ?1 AND ?2 AND {among(FOR_ROOM)}
            UNION ALL SELECT evictor, victim_scope, 0, stop - start FROM counted_misses
            WHERE admission BETWEEN ?1 AND ?2 AND {among(FOR_ROOM)}
        ) GROUP BY 1, 2 ORDER BY 4 DESC, 3 DESC, 1, 2"""
    return tuple(
        Displacement(None if evictor is None else shown[evictor], shown[scope], *counts)
        for evictor, scope, *counts in index.rows(query, first, last)
    )
