"""The answers about a stretch of the log: the summary and the live view."""

from datetime import UTC, datetime

from kvstate.inspection.misses import MEANINGS, Cause, duration_text
from kvstate.inspection.questions.holders import Holdings
from kvstate.inspection.questions.live import Moment
from kvstate.inspection.questions.scopes import ScopeUse
from kvstate.inspection.questions.summary import Period, Summary, Tally
from kvstate.inspection.scopes import scope_text
from kvstate.inspection.views.parts import Table, View, duration, more, size, span
from kvstate.model import ReuseScope

_LEVELS = "".join(map(chr, range(0x2581, 0x2589)))  # bars from one eighth to eight


def of_summary(summary: Summary, limit: int) -> View:
    yield f"events {summary.first_event} to {summary.last_event}: {_hits(summary)}"
    if summary.requests:
        causes = sorted(summary.misses.items(), key=lambda pair: -pair[1])
        rows = (
            (cause, f"{count:,}", f"{count / summary.prompt_tokens:.1%}", MEANINGS[Cause(cause)])
            for cause, count in causes
            if count
        )
        yield from ("", Table(("cause", "tokens", "of all", "meaning"), rows), "")
        columns = ("events", "from", "hit rate", "largest causes", "peak held", "evicted after")
        yield Table(columns, map(_period_row, summary.periods))
        yield f"times count from {_date(summary.wall_time)}"
    yield from _of_scopes(summary, limit)
    yield from _of_breaks(summary, limit)
    yield from ("", *_of_occupancy(summary))
    removed = ", ".join(f"{cause} {count:,}" for cause, count in summary.removed.items())
    yield (
        f"cached blocks: {summary.cached_before:,} + {sum(summary.stored.values()):,} stored - "
        f"{sum(summary.removed.values()):,} removed = {summary.cached_after:,}"
        + (removed and f" ({removed})")
    )
    yield from _of_ages(summary)
    for title, tallies in (
        ("missed the most that had been seen", summary.costliest_misses),
        ("evicted the most that was then missed", summary.costliest_evictors),
    ):
        if tallies:
            yield f"{title}: {', '.join(map(_tally, tallies))}"


def of_moment(moment: Moment, limit: int) -> View:
    recent = moment.recent
    state = "the log has ended" if moment.is_last else "waiting for more"
    yield f"event {recent.last_event} at {_date(moment.wall_time)}; {state}"
    yield f"the last {duration_text(moment.window)}: {_hits(recent)}"
    if recent.requests:
        course = (_LEVELS[min(7, int(8 * period.hit_rate))] for period in recent.periods)
        yield f"hit rate {''.join(course)}  missed: {_largest_causes(recent, 3)}"
    yield from (*_of_occupancy(recent), *_of_ages(recent))
    yield from _of_holders(moment.holdings, limit)
    yield from _of_breaks(recent, limit)  # before the long tables, since a screen cuts off the end
    yield from _of_scopes(recent, limit)


def _hits(summary: Summary) -> str:
    if not summary.requests:
        return "0 requests"
    return (
        f"{summary.requests:,} requests reused {summary.reused_tokens:,} of "
        f"{summary.prompt_tokens:,} tokens, a hit rate of {summary.hit_rate:.1%}"
    )


def _of_holders(holdings: Holdings, limit: int) -> View:
    rows = [
        (
            *(h.request, h.kind, scope_text(h.scope), duration(h.age_seconds)),
            f"{h.num_blocks:,} blocks" if h.num_bytes is None else size(h.num_bytes),
        )
        for h in holdings.largest_first().holders[: limit or None]
    ]
    if rows:
        title = f"largest of {len(holdings.holders):,} holders"
        yield from ("", Table((title, "kind", "scope", "age", "holds"), rows))


def _of_scopes(summary: Summary, limit: int) -> View:
    if all(use.scope == ReuseScope() for use in summary.scopes):
        return
    has_aliases = any(use.alias != use.scope.salt for use in summary.scopes)
    rows = (
        (
            *(scope_text(use.scope), *[use.alias or "-"] * has_aliases, f"{use.requests:,}"),
            *(f"{use.hit_rate:.1%}" if use.requests else "-", _largest_causes(use) or "-"),
            _cached(use, summary),
            *(f"{use.stored_blocks:,}", f"{use.evicted_blocks:,}"),
        )
        for use in summary.scopes[: limit or None]
    )
    columns = ("requests", "hit rate", "largest causes", "cached", "blocks stored", "evicted")
    yield from ("", Table(("scope", *["alias"] * has_aliases, *columns), rows))
    yield from more(len(summary.scopes), limit, "scopes")
    pairs = [
        (
            "no request" if pair.evictor is None else scope_text(pair.evictor),
            *(scope_text(pair.scope), f"{pair.num_blocks:,}", f"{pair.num_missed_tokens:,}"),
        )
        for pair in summary.displacements[: limit or None]
    ]
    if pairs:
        yield from ("", Table(("room for", "taken from", "blocks", "tokens then missed"), pairs))
        yield from more(len(summary.displacements), limit, "pairs")


def _of_breaks(summary: Summary, limit: int) -> View:
    rows = [
        (
            *(span(place.first_token, place.last_token + 1), f"{place.requests:,}"),
            _share(place.num_matching_tokens, summary.prompt_tokens),
            place.request,
            *([f"{t.before!r} + {t.own!r}, not {t.other!r}"] if (t := place.text) else []),
        )
        for place in summary.breaks[: limit or None]
    ]
    if rows:
        columns = ("prompts change at token", "requests", "would have matched after it", "such as")
        yield from ("", Table((*columns, *["text"] * bool(summary.breaks[0].text)), rows))


def _of_occupancy(summary: Summary) -> View:
    if m := summary.memory:
        host = f"; host {size(m.on_host)} of {size(m.host_bytes)}" if m.host_bytes else ""
        yield (
            f"memory: {size(m.held)} held (peak {size(m.peak_held)}), {size(m.idle)} idle "
            f"and {size(m.blank)} blank of {size(m.num_bytes)}{host}"
        )
    for g in summary.occupancy:
        host = f"; host {g.on_host:,} of {g.host_blocks:,}" if g.host_blocks else ""
        name = f"group{'s' * (g.num_groups > 1)} {span(g.group, g.group + g.num_groups)}"
        yield (
            f"{name}: {g.held:,} held (peak {g.peak_held:,}), {g.idle:,} idle and "
            f"{g.blank:,} blank of {g.num_blocks:,} blocks{host}"
        )


def _of_ages(summary: Summary) -> View:
    if ages := summary.eviction_ages:
        names = ("least", "p10", "median", "p90", "most")
        figures = (f"{name} {duration_text(getattr(ages, name))}" for name in names)
        yield f"idle when evicted: {', '.join(figures)}"


def _largest_causes(part: Summary | Period | ScopeUse, count: int = 2) -> str:
    largest = sorted(part.misses.items(), key=lambda pair: -pair[1])[:count]
    return ", ".join(f"{cause} {n / part.prompt_tokens:.0%}" for cause, n in largest if n)


def _period_row(period: Period) -> tuple[object, ...]:
    return (
        f"{period.first_event}-{period.last_event}",
        *(duration_text(period.time), f"{period.hit_rate:.1%}", _largest_causes(period)),
        *(f"{period.peak_held_share:.0%}", duration(period.median_eviction_age)),
    )


def _cached(use: ScopeUse, summary: Summary) -> str:
    if use.cached_bytes is None:
        return _share(use.cached_blocks, summary.cached_after)
    whole = sum(other.cached_bytes or 0 for other in summary.scopes)
    return f"{size(use.cached_bytes)} ({use.cached_bytes / max(1, whole):.0%})"


def _share(part: int, whole: int) -> str:
    return f"{part:,} ({part / max(1, whole):.0%})"


def _date(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):  # an engine's own clock may not be in seconds
        return "an unknown date"


def _tally(tally: Tally) -> str:
    return f"{tally.request or 'no request'} ({tally.num_tokens:,})"
