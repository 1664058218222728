"""Why a request reused what it did, and what a prompt would reuse now."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from kvstate.errors import InvalidArgument
from kvstate.inspection.index.file import Index
from kvstate.inspection.index.miss_causes import Prompt, explain
from kvstate.inspection.misses import Cause, Explanation, Miss
from kvstate.manager.arguments import MAX_TOKEN, Tokens, check_media, check_scope, pack_prompt
from kvstate.manager.hits import find_hit
from kvstate.model.terms import TOKEN_BYTES, Media, ReuseScope
from kvstate.state import LiveState

if TYPE_CHECKING:
    from kvstate.manager.core import Core


def admissions_of(index: Index, request: str) -> tuple[int, ...]:
    rows = index.rows("SELECT event FROM requests WHERE request = ? ORDER BY event", request)
    return tuple(event for (event,) in rows)


def why_request(index: Index, request: str, at: int) -> Explanation:
    admissions = admissions_of(index, request)
    if not admissions:
        raise InvalidArgument(f"{index.reader.path} has no admission of a request {request!r}")
    if at < admissions[0]:
        raise InvalidArgument(f"request {request!r} is not admitted until event {admissions[0]}")
    event = max(number for number in admissions if number <= at)
    return replace(explanation_at(index, event), admissions=admissions)


def explanation_at(index: Index, event: int) -> Explanation:
    query = "SELECT request, scope, tokens, reused FROM requests WHERE event = ?"
    request, scope, length, num_reused = index.one(query, event)
    rows = index.rows("SELECT * FROM misses WHERE admission = ? ORDER BY start", event)
    misses = tuple(miss_of(index, row) for row in rows)
    return Explanation(request, event, index.history.scopes[scope], length, num_reused, misses)


def miss_of(index: Index, row: tuple[Any, ...]) -> Miss:
    _, start, end, cause, event, request, group, idle, scope = row
    other = None if scope is None else index.history.scopes[scope]
    return Miss(start, end, Cause(cause), event, request, group, idle, other)


def why_prompt(
    index: Index, tokens: Tokens, scope: ReuseScope | None, media: Iterable[Media]
) -> Explanation:
    packed, scope = pack_prompt(tokens, MAX_TOKEN), check_scope(scope)
    items, history, now = check_media(media, packed), index.history, index.facts.now
    length, path = len(packed) // TOKEN_BYTES, history.follow(packed, items)
    num_reused = find_hit(
        _as_core(index.state_at(now)), scope, packed, items, length - 1
    ).num_tokens
    prompt = Prompt(now, None, history.scope_ids.get(scope, -1), length, items, path)
    misses = explain(history, index.layout, prompt, num_reused, index.facts.pending_prompts)
    return Explanation(None, now, scope, length, num_reused, tuple(misses))


def _as_core(state: LiveState) -> "Core":
    """What the manager's own lookup reads, so that the answer is the one that it would give."""
    size = state.layout.tokens_per_block
    parts = SimpleNamespace(
        config=state.layout,
        block_size=size,
        block_bytes=size * TOKEN_BYTES,
        groups=state.groups,
        windowed=[group for group in state.groups if group.tree.windowed],
    )
    return cast("Core", parts)
