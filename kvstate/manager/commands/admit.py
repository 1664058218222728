"""Admitting a request: it holds its hit, and gets blocks for the rest."""

from kvstate.manager.commands import tables
from kvstate.manager.commands.evict import make_room, release_subtrees, set_aside
from kvstate.manager.commands.retain import expire_hit, renew_retention
from kvstate.manager.commands.schedule import await_writers
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Admitted, LeafFreed, Reserved
from kvstate.planning.admission import AdmissionPlan, num_taken
from kvstate.planning.hits import GroupHit
from kvstate.planning.retention import Retention, steps_of
from kvstate.state.group import Group
from kvstate.state.sequence import Actor, SequenceState
from kvstate.state.space import BlockSpace
from kvstate.state.tree import DEVICE, HOST


def admit(
    journal: Journal,
    roster: Roster,
    plan: AdmissionPlan,
    name: str | None,
    storing: bool,
    counted: bool,
    retention: Retention | None,
) -> Progress:
    """Without a name, the request is called by its number."""
    state, prompt, terms, num_reused = journal.state, plan.prompt, plan.terms, plan.hit.num_tokens
    number = roster.new_id()
    if state.has_deadlines:
        expire_hit(journal, plan.hit)
    steps = () if retention is None else steps_of(retention, prompt.length, state.size)
    storing &= prompt.length >= state.layout.kv_lookahead  # or its first key is not complete
    journal.emit(
        Admitted, Actor(number, name or str(number)), "request", 0, DEVICE,
        prompt.scope, prompt.keys, prompt.key_media, num_reused, storing,
        counted, steps, None, prompt.max_reuse, terms.num_loaded,
    )  # fmt: skip
    sequence = state.sequences[number]
    progress = roster.begin(sequence, prompt, plan.length, num_reused)
    progress.num_loaded = terms.num_loaded
    if terms.num_unnamed:
        progress.add(b"", terms.num_unnamed)
    if num_reused:
        await_writers(progress, plan.hit)
    if plan.claims:
        firm, claims, decode_claims = zip(*plan.claims)
        journal.emit(Reserved, sequence, "request", 0, DEVICE, firm, claims, decode_claims)
    for space in state.spaces:
        if space.observer is not None:
            space.observer.admitted(prompt.scope, prompt.keys, prompt.key_media, num_reused)
    for space, groups in state.spaces.items():
        _take_blocks(journal, space, groups, sequence, plan)
    return progress


def _take_blocks(
    journal: Journal,
    space: BlockSpace,
    groups: list[Group],
    sequence: SequenceState,
    plan: AdmissionPlan,
) -> None:
    """A partly matching block is copied. It is in the way if the device cannot hold both."""
    in_the_way = []
    is_tight = (
        plan.hit.num_tokens % groups[0].size and num_taken(groups, plan) == space.num_available
    )
    for group in groups:
        hit = plan.hits[group.index]
        stretches = hit.stretches
        if is_tight and hit.partial and hit.partial.tier is DEVICE and not hit.partial.holders:
            in_the_way.append(group)
            stretches = [
                (at, blocks[: hit.end - at], tier) for at, blocks, tier in stretches if at < hit.end
            ]
        if stretches:
            tables.reuse(journal, group, sequence, stretches, "request")
    taken_over = []
    for group in in_the_way:
        if _make_way(journal, group, sequence, plan.hits[group.index]):
            taken_over.append(group)
    if len(groups) > 1:  # while the copies' sources are held, so that none is given out again
        hits = [plan.hits[group.index] for group in groups]
        total = sum(plan.num_blocks - hit.end + hit.num_on_host for hit in hits) - len(taken_over)
        make_room(journal, space, min(total, space.num_available), sequence)
    for group in groups:
        hit = plan.hits[group.index]
        start = hit.end + (hit.partial is not None)
        copies = hit.partial is not None and group not in taken_over
        if hit.num_on_host:
            tables.onboard(journal, group, sequence, hit, hit.end, "request")
        make_room(journal, space, plan.num_blocks - start + copies, sequence)
        if copies:
            tables.copy_block(journal, group, sequence, plan.hit.num_tokens, "partial")
        tables.allocate(journal, group, sequence, start, plan.num_blocks - start, "request")
        if sequence.retention or journal.state.has_deadlines:
            reused = sequence.tables[group.index].blocks[hit.first : hit.end]
            renew_retention(journal, group, sequence, hit.first, reused)


def _make_way(journal: Journal, group: Group, sequence: SequenceState, hit: GroupHit) -> bool:
    """Hold the partly matching block on the host, or else take it over and return True."""
    block = set_aside(journal, group, hit.stretches[-1][1][-1], hit.end, sequence)
    tier = group.space.tier_of(block[0])
    tables.reuse(journal, group, sequence, [(hit.end, block, tier)], "request")
    if tier is HOST:
        return False
    run = group.tree.run_of(block[0])
    if not group.kind.evicts_interior:
        release_subtrees(journal, group, run.children.values(), run.end, sequence, "partial")
    journal.emit(LeafFreed, sequence, "partial", group.index, DEVICE, block)
    return True
