"""From a stream's evidence to findings: what is proven, what is a hint, and which fault it fits."""

from collections.abc import Iterator
from typing import Final

from kvstate.audit.ledger import Evidence, Group, Ledger, Place, Subject
from kvstate.audit.results import Finding, Kind, KnownFault, PoolUse, StreamSummary
from kvstate.audit.streams import Stream

_PROOFS: Final = ("leak", "broken_rule")
_MESSAGES: Final[dict[Kind, str]] = {
    "leak": "{detail}, with no event missing since they were stored; the excess peaks at {count:,}",
    "broken_rule": "{detail}",
    "over_capacity": "{detail}, but the capacity is an estimate, or some may hold no slot",
    "orphans": "a block is {detail} ({count:,} in all); routers cannot reach what is below it",
    "repeated_stores": "a block that is still live is stored again ({count:,} in all)",
    "unknown_removals": "a block that is not live is removed ({count:,} in all)",
    "unknown_events": "the event type {detail} is unknown ({count:,} in all); it counts as a gap",
    "gap": "a gap: {unit} {detail} never came ({count:,} in all); proofs start afresh after it",
    "late_start": "the capture starts mid-stream, at {unit} {detail}; earlier blocks are unknown",
    "restart": "a restart: {unit} {detail} ({count:,} in all); earlier blocks count as gone",
    "out_of_order": "{unit} {detail} ({count:,} in all); it counts as a gap",
}


def findings_of(stream: Stream) -> Iterator[tuple[Place, Finding]]:
    ledger = stream.ledger
    for subject, evidence in ledger.evidence.items():
        if not _is_beside_the_point(subject, ledger):
            yield evidence.place, _finding(stream, subject, evidence)


def summary_of(stream: Stream) -> StreamSummary:
    ledger, tiers = stream.ledger, []
    for group in ledger.groups.values():
        orphans = group.lineage.orphans() if ledger.dialect.has_lineage else None
        tiers += [
            announced.summary(group.name, tier, orphans) for tier, announced in group.tiers.items()
        ]
    pools = (
        PoolUse(group=p.group, tier=p.tier, capacity=p.capacity, live=p.num_live, peak=p.peak)
        for p in ledger.pools.values()
    )
    return StreamSummary(
        topic=stream.topic,
        rank=stream.rank,
        events=stream.num_events,
        starts_mid_stream=stream.starts_mid_stream,
        gaps=stream.num_gaps,
        missing=stream.num_missing,
        restarts=stream.num_restarts,
        clears=ledger.num_clears,
        repeated_messages=stream.num_repeats,
        pools=tuple(pools),
        tiers=tuple(tiers),
    )


def _is_beside_the_point(subject: Subject, ledger: Ledger) -> bool:
    if subject.kind == "over_capacity":
        return subject._replace(kind="leak") in ledger.evidence
    return subject.kind == "orphans" and not _full_groups(subject, ledger)


def _finding(stream: Stream, subject: Subject, evidence: Evidence) -> Finding:
    unit, place = stream.ledger.dialect.unit, evidence.place
    message = _MESSAGES[subject.kind].format(
        detail=evidence.detail, count=evidence.count, unit=unit
    )
    return Finding(
        level="proof" if subject.kind in _PROOFS else "hint",
        kind=subject.kind,
        event=place.event,
        batch=place.batch,
        line=place.line,
        topic=stream.topic,
        rank=stream.rank,
        group=subject.group,
        tier=subject.tier,
        count=evidence.count,
        fits=_known_fault(subject, stream),
        message=message,
    )


def _known_fault(subject: Subject, stream: Stream) -> KnownFault | None:
    ledger = stream.ledger
    if subject.kind == "gap" or (subject.kind == "over_capacity" and stream.num_gaps):
        return "dropped events"
    if subject.kind not in ("leak", "orphans", "repeated_stores") or not ledger.dialect.has_lineage:
        return None
    lineages = [group.lineage for group in _full_groups(subject, ledger)]
    cut = sum(lineage.cut_branches for lineage in lineages)
    superseded = sum(lineage.superseded_leaves for lineage in lineages)
    if cut and cut >= superseded:
        return "silent descendants"
    if subject.kind == "orphans":
        return "silent leaf takeover" if superseded else None
    if subject.kind == "leak" and _never_removes(subject, ledger):
        return "dropped events"
    return "silent leaf takeover"


def _never_removes(subject: Subject, ledger: Ledger) -> bool:
    """Whether the pool is exceeded by more than takeovers explain, without a single removal."""
    assert subject.tier is not None
    if any(announced.removed for announced in ledger.pools[subject.group, subject.tier].parts):
        return False
    num_followed = sum(group.lineage.younger_siblings for group in _full_groups(subject, ledger))
    return ledger.evidence[subject].count > num_followed


def _full_groups(subject: Subject, ledger: Ledger) -> list[Group]:
    groups = ledger.groups.values()
    return [g for g in groups if not g.is_windowed and subject.group in (None, g.name)]
