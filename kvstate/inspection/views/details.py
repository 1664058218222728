"""The answers about one request, block, event or moment."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kvstate.inspection.misses import STORE_FAULTS, Divergence, Explanation, bytes_text
from kvstate.inspection.questions.holders import Holder, Holdings
from kvstate.inspection.questions.timelines import BlockStep, RequestLife
from kvstate.inspection.questions.trees import Change, Difference, Tree, TreeRun
from kvstate.inspection.scopes import scope_text
from kvstate.inspection.views.parts import Table, View, duration, more, size, span
from kvstate.model import events as ev
from kvstate.model.quotas import Quota
from kvstate.model.terms import TOKEN_BYTES, Blocks, Tier

EVENT_COLUMNS = ("event", "time", "kind", "request", "reason", "group", "what")
_PLACE_COLUMNS = ("begins with", "scope", "group", "tier", "blocks")
_MOST_RANGES = _MOST_NAMES = 4
_DEEPEST_INDENT = 12


def event_row(event: ev.Event, clock_start: float) -> tuple[object, ...]:
    """Times are seconds from the start of the log."""
    who = (event.request or "-", event.reason, event.group)
    return (event.number, f"{event.time - clock_start:.3f}", event.kind, *who, _what(event))


def of_tree(tree: Tree, limit: int) -> View:
    num_blocks = sum(len(run.blocks) for run in tree.runs)
    yield f"after event {tree.event}: {num_blocks:,} cached blocks in {len(tree.runs):,} runs"
    depths: list[int] = []
    rows = []
    for run in tree.runs[: limit or None]:
        depths.append(0 if run.parent is None else depths[run.parent] + 1)
        indent = "  " * min(depths[-1], _DEEPEST_INDENT)
        holders = _names(run.holders) or "-"
        text = [f"{run.text.before!r} + {run.text.own!r}"] if run.text else []
        place = _place(run, "no state" if run.group == tree.recurrent_group else "gone")
        rows.append((indent + span(run.start, run.end), *place, run.priority, holders, *text))
    if rows:
        text = ["text where it branches"] if tree.runs[0].text else []
        yield Table(("tokens", *_PLACE_COLUMNS, "priority", "held by", *text), rows)
    yield from more(len(tree.runs), limit, "runs")


def of_difference(difference: Difference, limit: int) -> View:
    kinds = {"added": difference.added, "removed": difference.removed, "moved": difference.moved}
    counts = (f"{sum(len(c.blocks) for c in changes):,} {k}" for k, changes in kinds.items())
    yield f"blocks from event {difference.before} to {difference.after}: {', '.join(counts)}"
    for kind, changes in kinds.items():
        if changes:
            yield ""
            rows = ((span(c.start, c.end), *_place(c)) for c in changes[: limit or None])
            yield Table((f"tokens {kind}", *_PLACE_COLUMNS), rows)
            yield from more(len(changes), limit, "runs")
    for kind, names in (("began", difference.began), ("ended", difference.ended)):
        if names:
            yield f"holders that {kind}: {_names(names, limit or len(names))}"


def of_block(steps: Sequence[BlockStep], clock_start: float) -> View:
    rows = [(*event_row(s.event, clock_start), s.phase.value, s.num_holders) for s in steps]
    yield Table((*EVENT_COLUMNS, "then", "holders"), rows) if rows else "no event touches it"


def of_request(life: RequestLife, clock_start: float) -> View:
    for explanation in life.explanations:
        yield from of_explanation(explanation)
        yield ""
    rows = [event_row(event, clock_start) for event in life.events]
    yield Table(EVENT_COLUMNS, rows) if rows else "its events are in a missing part of the log"
    if not life.is_released:
        yield "it was never released"


def of_explanation(answer: Explanation) -> View:
    who = "the prompt" if answer.request is None else f"request {answer.request}"
    yield (
        f"{who} ({scope_text(answer.scope)}) at event {answer.event}: "
        f"{answer.num_reused_tokens:,} of {answer.num_tokens:,} tokens reused"
    )
    parts: list[tuple[int, int, str, object]] = [
        (m.start, m.end, m.cause, m) for m in answer.misses
    ]
    parts += [(*part, "-", "reused after all, by skipping ahead") for part in answer.skipped]
    parts.sort(key=lambda part: part[0])
    rows = ((span(start, end), f"{end - start:,}", *why) for start, end, *why in parts)
    yield Table(("tokens", "count", "cause", "why"), rows)
    if answer.divergence:
        yield from _of_divergence(answer.divergence)
    if answer.num_loaded_tokens > parts[0][0]:
        loaded = span(parts[0][0], answer.num_loaded_tokens)
        yield f"the KV of tokens {loaded} was to be copied in, not computed"
    yield from map(str, answer.store_notes)
    if not answer.counted:
        yield "this admission is left out of the hit rate"
    if others := [str(event) for event in answer.admissions if event != answer.event]:
        yield f"it was also admitted at event {_names(others, 10)}; choose with --at"


def _of_divergence(divergence: Divergence) -> View:
    yield str(divergence)
    if text := divergence.text:
        yield f"  both:    {text.before!r}"
        yield f"  this:    {text.own!r}"
        yield f"  earlier: {text.other!r}"


def of_holdings(holdings: Holdings, limit: int) -> View:
    holders, in_bytes = holdings.holders, holdings.num_bytes is not None
    held = f"{holdings.num_held_blocks:,} of {holdings.num_blocks:,} blocks"
    if in_bytes:
        held = f"{size(holdings.num_held_bytes)} of {size(holdings.num_bytes)}"
    yield (
        f"after event {holdings.event}: {held} held by {len(holders):,} sequences, "
        "of which the log never releases "
        f"{sum(holder.released_at is None for holder in holders):,}"
    )
    rows = [
        (
            *(h.request, h.sequence, h.kind, scope_text(h.scope), _moment(h, h.since_event)),
            *(duration(h.age_seconds), f"{h.num_blocks:,}", f"{h.num_unshared_blocks:,}"),
            *[size(h.num_bytes), size(h.num_unshared_bytes)] * in_bytes,
            *(_moment(h, h.last_event), "never" if h.released_at is None else h.released_at),
        )
        for h in holders[: limit or None]
    ]
    if rows:
        who = ("request", "sequence", "kind", "scope")
        sizes = ("blocks", "unshared", *["bytes", "unshared bytes"] * in_bytes)
        yield Table((*who, "since", "age", *sizes, "last event", "released"), rows)
    yield from more(len(holders), limit, "holders")


def _moment(holder: Holder, event: int) -> str:
    """Of one that began in a missing part of the log, only that part's end is known."""
    is_bound = holder.age_seconds is None and event == holder.since_event
    return f"by {event}" if is_bound else str(event)


def _what(event: ev.Event) -> str:
    match event:
        case ev.Admitted():
            length, scope = len(event.tokens) // TOKEN_BYTES, scope_text(event.scope)
            terms = "" if event.max_reuse is None else f" of at most {event.max_reuse:,}"
            terms += f", {event.num_loaded_tokens:,} loaded" * bool(event.num_loaded_tokens)
            terms += ", not counted" * (event.reason == "request" and not event.counted)
            if event.num_matched_tokens > event.num_reused_tokens:
                terms += f", KV for {event.num_matched_tokens:,}"
            terms += f", {len(event.boundaries):,} boundaries" * bool(event.boundaries)
            if event.expected_after is not None:
                terms += f", expected since event {event.expected_after}"
            return f"{length:,} tokens, {event.num_reused_tokens:,} reused{terms}, {scope}"
        case ev.Created() if arena := event.layout.arena:
            return f"{arena.num_chunks:,} chunks of {bytes_text(arena.chunk_bytes)}"
        case ev.Created():
            groups = event.layout.groups
            sizes = " + ".join(f"{groups[space[0]].num_blocks:,}" for space in event.layout.spaces)
            return f"{sizes} blocks of {event.layout.tokens_per_block} tokens"
        case ev.Forked():
            return f"sequence {event.sequence} from {event.parent}"
        case ev.Finished() | ev.Detached():
            return f"sequence {event.sequence}"
        case ev.Copied():
            what = f"{event.num_tokens} tokens" if event.num_tokens else "the state"
            return f"{what} from block {event.source} to {event.target}"
        case ev.Checkpointed():
            copy = f", a copy of {event.source}" * (event.source != event.target)
            length = len(event.tokens) // TOKEN_BYTES
            return f"the state after {length:,} tokens in block {event.target}{copy}"
        case ev.Relocated():
            return f"{_blocks(event.blocks)} to {_blocks(event.targets)}"
        case ev.Granted() | ev.Surrendered():
            return f"chunks {_blocks(event.chunks)}" + " on the host" * (event.tier is Tier.HOST)
        case ev.QuotaSet():
            return _quota_text(event.quota)
        case ev.Resized():
            return f"to {event.num_chunks:,} chunks"
        case ev.Moved():
            return f"{_blocks(event.blocks)} to {event.tier.name.lower()} {_blocks(event.targets)}"
        case ev.Deduplicated() | ev.Advanced() | ev.Promoted():
            return f"{_blocks(event.blocks)} for the cached {_blocks(event.cached)}"
        case ev.Stored(written=False):
            return f"{_blocks(event.blocks)}, to be written"
        case ev.Reserved():
            return f"{sum(event.firm):,} blocks firm and {sum(event.claims):,} claimed"
        case ev.Bridged():
            return f"{len(event.tokens) // TOKEN_BYTES:,} tokens behind the window"
        case ev.Rematched():
            return f"{event.num_skipped_tokens:,} more tokens reused"
        case ev.Forgotten() if not event.tokens:
            return "everything" if event.extent == "all" else f"all of {scope_text(event.scope)}"
        case ev.StoreFailed():
            return f"from token {event.first_token:,} on: {STORE_FAULTS[event.cause]}"
        case ev.StoreEvent():
            return f"tokens {span(event.first_token, len(event.tokens) // TOKEN_BYTES)}"
        case ev.Reprioritized():
            return f"{_blocks(event.blocks)} to priority {event.priority}"
    blocks = _blocks(event.blocks)  # type: ignore[attr-defined]
    return f"{blocks} on the host" if event.tier is Tier.HOST else blocks


def _quota_text(quota: Quota) -> str:
    terms = [f"a floor of {quota.floor_tokens:,} tokens"] * bool(quota.floor_tokens)
    if terms and quota.lapse_after is not None:
        terms[0] += f" that lapses after {quota.lapse_after:,g} s"
    if quota.max_held_tokens is not None:
        terms.append(f"a limit of {quota.max_held_tokens:,} tokens")
    tenant = quota.label or ("no salt" if quota.salt is None else f"salt={quota.salt}")
    return f"{tenant}: {' and '.join(terms) or 'no floor or limit'}"


def _place(run: TreeRun | Change, without_blocks: str = "gone") -> tuple[object, ...]:
    tokens = " ".join(map(str, run.first_tokens[:3])) + " +media" * bool(getattr(run, "media", 0))
    tier = without_blocks if run.tier is None else run.tier.name.lower()
    tier = tier if getattr(run, "written", True) else "scheduled"
    return tokens, scope_text(run.scope), run.group, tier, _blocks(run.blocks)


def _blocks(blocks: Blocks) -> str:
    """Such as `7 [0-5 9]`: how many, and then which."""
    if not blocks:
        return "0"
    ids = np.sort(np.frombuffer(blocks, np.int32))
    edges = [0, *(np.flatnonzero(np.diff(ids) != 1)[:_MOST_RANGES] + 1).tolist(), len(ids)]
    ranges = [span(int(ids[a]), int(ids[b - 1]) + 1) for a, b in pairwise(edges)]
    ranges[_MOST_RANGES:] = ["..."] if len(ranges) > _MOST_RANGES else []
    return f"{len(ids):,} [{' '.join(ranges)}]"


def _names(names: Sequence[str], limit: int = _MOST_NAMES) -> str:
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest:,} more" if rest > 0 else "")
