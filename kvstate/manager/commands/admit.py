"""Admitting a request: it holds its hit, and gets blocks for the rest."""

from kvstate.manager.commands import tables
from kvstate.manager.commands.evict import make_room, make_room_for_all, release_subtrees, set_aside
from kvstate.manager.commands.retain import expire_hit, renew_retention
from kvstate.manager.commands.schedule import await_writers
from kvstate.manager.journal import Journal
from kvstate.manager.progress import Progress, Roster
from kvstate.model import Admitted, LeafFreed, Reserved
from kvstate.planning.admission import AdmissionPlan, num_taken
from kvstate.planning.checkpoints import choose_checkpoints
from kvstate.planning.hits import GroupHit
from kvstate.planning.retention import Retention, steps_of
from kvstate.planning.room import check_available
from kvstate.planning.waiting import Hint
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.sequence import Actor, SequenceState
from kvstate.state.tree import DEVICE, HOST


def admit(
    journal: Journal,
    roster: Roster,
    plan: AdmissionPlan,
    name: str | None,
    storing: bool,
    counted: bool,
    retention: Retention | None,
    boundaries: tuple[int, ...],
    hint: Hint | None,
) -> Progress:
    """Without a name, the request is called by its number."""
    state, prompt, terms, num_reused = journal.state, plan.prompt, plan.terms, plan.hit.num_tokens
    number = roster.new_id()
    if state.has_deadlines:
        expire_hit(journal, plan.hit)
    steps = () if retention is None else steps_of(retention, prompt.length, state.size)
    storing &= prompt.length >= state.layout.kv_lookahead  # or its first key is not complete
    expected_after, rank = (None, 0) if hint is None else hint.since
    journal.emit(
        Admitted, Actor(number, name or str(number)), "request", 0, DEVICE,
        prompt.scope, prompt.keys, prompt.key_media, num_reused, storing,
        counted, steps, None, prompt.max_reuse, terms.num_loaded, plan.hit.num_matched,
        boundaries, expected_after, rank,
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
    for observer in state.observers:
        observer.admitted(prompt.scope, prompt.keys, prompt.key_media, num_reused)
    if state.has_checkpoints:
        alignment = getattr(journal.config.groups[-1], "alignment", 1)
        progress.checkpoints = choose_checkpoints(state, plan, boundaries, alignment)
    for groups in state.rivals:
        _take_blocks(journal, groups, sequence, plan)
    return progress


def _take_blocks(
    journal: Journal, groups: list[Group], sequence: SequenceState, plan: AdmissionPlan
) -> None:
    """A partly matching block, or a state, is copied. It is in the way if both do not fit."""
    state = journal.state
    in_the_way = _in_the_way(state, groups, plan) if plan.hit.num_tokens else []
    for group in groups:
        hit = plan.hits[group.index]
        stretches = hit.stretches
        if group in in_the_way:
            stretches = [
                (at, blocks[: hit.end - at], tier) for at, blocks, tier in stretches if at < hit.end
            ]
        if stretches:
            tables.reuse(journal, group, sequence, stretches, "request")
    taken_over = []
    for group in in_the_way:
        if _make_way(journal, group, sequence, plan.hits[group.index]):
            taken_over.append(group)
    if len(groups) > 1 or state.arenas:
        _make_room_at_once(journal, groups, sequence, plan, taken_over)
    for group in groups:
        hit = plan.hits[group.index]
        start = hit.end + (hit.partial is not None)
        copies = hit.partial is not None and group not in taken_over
        if hit.num_on_host:
            tables.onboard(journal, group, sequence, hit, hit.end, "request")
        make_room(journal, group.space, hit.stop - start + copies, sequence)
        if copies:
            if group is state.recurrent:
                source = sequence.tables[group.index].blocks[hit.end :]
                renew_retention(journal, group, sequence, hit.end, source)
            tables.copy_block(journal, group, sequence, plan.hit.num_tokens, "partial")
        tables.allocate(journal, group, sequence, start, hit.stop - start, "request")
        if sequence.retention or state.has_deadlines:
            reused = sequence.tables[group.index].blocks[hit.first : hit.end]
            renew_retention(journal, group, sequence, hit.first, reused)


def _needs_both(hit: GroupHit) -> bool:
    """Whether the copy's source takes up a block that would otherwise be available."""
    return hit.partial is not None and hit.partial.tier is DEVICE and not hit.partial.holders


def _in_the_way(state: LiveState, groups: list[Group], plan: AdmissionPlan) -> list[Group]:
    """The groups that have no room for a copy beside its source."""
    copying = [group for group in groups if _needs_both(plan.hits[group.index])]
    if not (copying and state.arenas):  # where one copy's source makes room for the next copy
        is_tight = copying and num_taken(groups, plan) == groups[0].space.num_available
        return copying if is_tight else []
    needed, found = [num_taken([group], plan) for group in groups], []
    for group in reversed(copying):  # a state first, since the whole hit rests on it
        needed[group.index] += 1
        if check_available(state, needed, plan.promised):
            needed[group.index] -= 1
            found.append(group)
    return found


def _make_room_at_once(
    journal: Journal,
    groups: list[Group],
    sequence: SequenceState,
    plan: AdmissionPlan,
    taken_over: list[Group],
) -> None:
    """While the copies' sources are held, so that none is given out again."""
    hits = [(plan.hits[group.index], group in taken_over) for group in groups]
    needed = [hit.stop - hit.end + hit.num_on_host - is_taken for hit, is_taken in hits]
    if journal.state.arenas:
        held = [table.blocks[table.first :] for table in sequence.tables]
        make_room_for_all(journal, needed, sequence, plan.promised, held)
    else:
        make_room(
            journal, groups[0].space, min(sum(needed), groups[0].space.num_available), sequence
        )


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
