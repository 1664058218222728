"""Why a request reused what it did, and what a prompt would reuse now."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from kvstate.arguments import MAX_TOKEN, Tokens, pack_prompt
from kvstate.errors import InvalidArgument
from kvstate.inspection.excerpts import NUM_AFTER, NUM_BEFORE, Excerpt, Quoter
from kvstate.inspection.index.file import Index
from kvstate.inspection.index.forks import ForkFinder
from kvstate.inspection.index.miss_causes import Prompt, explain
from kvstate.inspection.misses import Cause, Divergence, Explanation, Miss, StoreNote
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope
from kvstate.planning.hits import find_hit
from kvstate.planning.prompt import prompt_of


def admissions_of(index: Index, request: str) -> tuple[int, ...]:
    rows = index.rows("SELECT event FROM requests WHERE request = ? ORDER BY event", request)
    return tuple(event for (event,) in rows)


def why_request(index: Index, request: str, at: int, quoter: Quoter | None) -> Explanation:
    admissions = admissions_of(index, request)
    if not admissions:
        raise InvalidArgument(f"{index.reader.path} has no admission of a request {request!r}")
    if at < admissions[0]:
        raise InvalidArgument(f"request {request!r} is not admitted until event {admissions[0]}")
    event = max(number for number in admissions if number <= at)
    return replace(explanation_at(index, event, quoter), admissions=admissions)


def explanation_at(index: Index, event: int, quoter: Quoter | None = None) -> Explanation:
    query = "SELECT request, scope, tokens, reused, counted, loaded FROM requests WHERE event = ?"
    request, scope, length, num_reused, counted, num_loaded = index.one(query, event)
    rows = index.rows("SELECT * FROM misses WHERE admission = ? ORDER BY start", event)
    misses = tuple(miss_of(index, row) for row in rows)
    skipped = index.rows("SELECT start, stop FROM skips WHERE admission = ? ORDER BY start", event)
    notes = index.rows("SELECT * FROM store_notes WHERE admission = ? ORDER BY event", event)
    return Explanation(
        *(request, event, index.history.scopes[scope], length, num_reused, misses),
        counted=bool(counted),
        num_loaded_tokens=num_loaded,
        skipped=tuple(skipped),
        store_notes=tuple(StoreNote(*row[1:]) for row in notes),
        divergence=divergence_at(index, event, quoter),
    )


def divergence_at(index: Index, event: int, quoter: Quoter | None) -> Divergence | None:
    query = """SELECT requests.strand, forks.strand, at, matching
        FROM forks JOIN requests ON event = admission WHERE admission = ?"""
    if (row := index.one(query, event)) is None:
        return None
    own, other, at, num_matching = row
    text = parting(index, own, other, at - index.layout.kv_lookahead, quoter) if quoter else None
    return _divergence(index, other, at, num_matching, text)


def parting(index: Index, own: int | bytes, other: int, at: int, quoter: Quoter) -> Excerpt:
    """The text where a strand's sequence, or a prompt's keys, leave another strand's at a key."""

    def read(source: int | bytes, start: int, end: int) -> bytes:
        if isinstance(source, bytes):
            return source[start * TOKEN_BYTES : end * TOKEN_BYTES]
        return index.history.read(source, start, end)[0]

    sides = (read(source, at, at + NUM_AFTER) for source in (own, other))
    return quoter.excerpt(read(own, max(0, at - NUM_BEFORE), at), *sides)


def _divergence(
    index: Index, other: int, at: int, num_matching: int, text: Excerpt | None
) -> Divergence:
    event, request, _ = index.history.origin(other)
    count = None if index.reader.header.redacted else int(num_matching)
    return Divergence(at, request, event, count, text)


def miss_of(index: Index, row: tuple[Any, ...]) -> Miss:
    _, start, end, cause, event, request, group, idle, scope, differs_at = row
    other = None if scope is None else index.history.scopes[scope]
    return Miss(start, end, Cause(cause), event, request, group, idle, other, differs_at)


def why_prompt(
    index: Index,
    tokens: Tokens,
    scope: ReuseScope | None,
    media: Iterable[Media],
    quoter: Quoter | None,
) -> Explanation:
    asked = prompt_of(index.layout, pack_prompt(tokens, MAX_TOKEN), scope, media)
    history, now, length = index.history, index.facts.now, asked.length
    hit = find_hit(index.state_at(now), asked, asked.reusable)
    num_reused, num_matched = hit.num_tokens, max(hit.num_tokens, hit.num_matched)
    keys = asked.keys[: asked.num_keys * TOKEN_BYTES]
    path, scope_id = history.follow(keys, asked.key_media), history.scope_ids.get(asked.scope, -1)
    finder = ForkFinder(history, keys, asked.key_media, path, scope_id)
    fork, divergence = finder.find(asked.reusable, is_redacted=False), None
    prompt = Prompt(now, None, scope_id, length, asked.reusable, asked.key_media, path, fork)
    running = index.facts.pending_prompts
    misses = tuple(explain(history, index.layout, prompt, num_reused, num_matched, running))
    if fork is not None:
        text = parting(index, keys, fork.strand, fork.at, quoter) if quoter else None
        at = fork.at + index.layout.kv_lookahead
        divergence = _divergence(index, fork.strand, at, fork.num_matching, text)
    return Explanation(None, now, asked.scope, length, num_reused, misses, divergence=divergence)
