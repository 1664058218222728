"""Planning an admission. One plan answers both "will it fit?" and "take the blocks"."""

from operator import add
from typing import NamedTuple

from msgspec import Struct

from kvstate.arguments import check_flag
from kvstate.errors import InvalidArgument, OutOfBlocks, QuotaExceeded, Refusal, RequestTooLarge
from kvstate.model.terms import check_count
from kvstate.planning import capacity
from kvstate.planning.capacity import Budget
from kvstate.planning.hits import GroupHit, Hit, group_hit
from kvstate.planning.prompt import Prompt
from kvstate.planning.quotas import check_limit
from kvstate.planning.room import (
    check_available,
    check_room,
    check_size,
    num_not_firm,
    promised_blocks,
    tighter,
)
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.kinds import blocks_for
from kvstate.state.tenants import Tenant


class Terms(Struct, frozen=True):
    """How a request asks to be admitted."""

    chunk: int | None = None
    budget: Budget | None = None
    num_unnamed: int = 0
    num_loaded: int = 0
    headroom: int = 0
    exact: bool = False  # the chunk may not be shortened


PLAIN = Terms()


def terms_of(
    chunk: int | None, budget: Budget | None, unnamed: int, loaded: int, headroom: int, exact: bool
) -> Terms:
    exact = exact is not False and check_flag("exact_chunk", exact)
    if chunk is None and budget is None and unnamed is loaded is headroom is PLAIN.headroom:
        return PLAIN  # the defaults themselves; whatever only equals 0 is checked below
    if budget is not None and not isinstance(budget, Budget):
        raise InvalidArgument(f"reserve must be a Budget, not {type(budget).__name__}")
    return Terms(
        None if chunk is None else check_count("chunk_tokens", chunk, 1),
        budget,
        check_count("unnamed_tokens", unnamed),
        check_count("loaded_tokens", loaded),
        check_count("headroom", headroom),
        exact,
    )


class Claim(NamedTuple):
    """One group's part of a reservation."""

    firm: int
    claim: int
    decode_claim: int


class AdmissionPlan(Struct):
    prompt: Prompt
    terms: Terms
    hit: Hit
    length: int  # the prompt's tokens that get blocks now
    num_blocks: int  # the length of each attention group's table
    hits: list[GroupHit]  # by group, as are the claims
    claims: list[Claim]
    refusal: Refusal | None = None
    promised: list[int] | None = None  # afterwards: firm and claimed blocks, and the headroom


def plan_admission(state: LiveState, prompt: Prompt, hit: Hit, terms: Terms) -> AdmissionPlan:
    length = prompt.length
    resumes_at = hit.num_tokens if hit.num_tokens > terms.num_loaded else terms.num_loaded
    if terms.chunk is not None:
        least = resumes_at + state.layout.kv_lookahead
        end = hit.num_tokens + terms.chunk
        if not terms.exact:
            end = _end_of_first_chunk(state, prompt, hit, terms.chunk, terms.num_unnamed)
        length = min(length, max(least, end))
    num_blocks = -(-(length + terms.num_unnamed) // state.size)
    plan = AdmissionPlan(prompt, terms, hit, length, num_blocks, [], [])
    for group in state.attention:
        plan.hits.append(own := group_hit(group, hit, group.kind.first_needed(resumes_at)))
        own.stop = num_blocks
        if terms.budget is not None:
            plan.claims.append(_claim(group, plan, terms.budget, state.layout.kv_lookahead))
    if state.recurrent is not None:
        _plan_state(state.recurrent, plan, resumes_at)
    plan.refusal = _check_room(state, plan)
    if plan.refusal is not None or terms.chunk is not None:
        plan.refusal = _check_size(state, plan) or plan.refusal
    if state.tenants is not None and (tenant := state.tenants.by_salt.get(prompt.scope.salt)):
        most = max(tenant.held) + (prompt.length + terms.num_unnamed) // state.size + 1
        may_pass = most > tenant.limit or plan.claims or state.ledger.reservations
        if may_pass and not isinstance(plan.refusal, RequestTooLarge):
            plan.refusal = _check_limit(state, tenant, plan) or plan.refusal
    return plan


def num_taken(groups: list[Group], plan: AdmissionPlan) -> int:
    """The available blocks that the plan uses up. Matched idle ones are about to be held."""
    count = 0
    for group in groups:
        hit = plan.hits[group.index]
        count += hit.stop - hit.end + hit.num_on_host + hit.num_idle
    return count


def _plan_state(group: Group, plan: AdmissionPlan, resumes_at: int) -> None:
    """One private state: a copy of the hit's, unless the engine will load a later one."""
    first = group.kind.first_needed(resumes_at)
    is_loaded = resumes_at > plan.hit.num_tokens
    plan.hits.append(own := GroupHit(first, first, []) if is_loaded else group_hit(group, plan.hit))
    own.stop = first + 1
    if plan.terms.budget is not None:
        count = capacity.num_states(plan.terms.budget)
        plan.claims.append(Claim(0, count, count))


def _end_of_first_chunk(state: LiveState, prompt: Prompt, hit: Hit, chunk: int, ahead: int) -> int:
    """A hit shifts the chunks. Where a window has no room for that, they stay as with no hit."""
    start, shift = hit.num_tokens, state.layout.kv_lookahead
    if state.moving_groups and start % chunk:
        peaks = [
            space.has_states
            or sum(
                capacity.chunked_peak(g.kind, start, prompt.length, chunk, shift, ahead)
                for g in groups
            )
            for space, groups in state.spaces.items()
        ]
        if check_size(state, peaks):
            return start + chunk - start % chunk
    return start + chunk


def _claim(group: Group, plan: AdmissionPlan, budget: Budget, shift: int) -> Claim:
    kind, size, length = group.kind, group.size, plan.prompt.length
    first = plan.hits[group.index].first
    prefill = capacity.prefill_blocks(length, budget, size) - first
    if plan.terms.chunk is not None:
        tails = budget.beam_width * capacity.blocks_per_beam(length, budget.lookahead, size)
        prefill = min(prefill, kind.most_in_view(plan.terms.chunk + shift) + tails)
    decode = capacity.decode_blocks(kind, length, budget, shift)
    firm = 0 if kind.evicts_interior else plan.length // size
    return Claim(firm, max(prefill, decode, plan.num_blocks - first) - firm, decode - firm)


def _check_size(state: LiveState, plan: AdmissionPlan) -> RequestTooLarge | None:
    """Could the cache serve the request if it held nothing else?"""
    now, in_the_end = [], []
    for group, hit in zip(state.groups, plan.hits):
        claim = plan.claims[group.index] if plan.claims else None
        now.append(claim.firm + claim.claim if claim else hit.stop - hit.first)
        keeps_all = plan.terms.chunk is not None and not group.kind.evicts_interior
        in_the_end.append(blocks_for(plan.prompt.length, group.size) * keeps_all)
    if state.arenas:  # where the other groups, too, take from the same memory to the end
        in_the_end = [count or 1 for count in in_the_end]
    totals = [
        [sum(each[index] for index in s.groups) for s in state.spaces] for each in (now, in_the_end)
    ]
    refusals = filter(None, (check_size(state, each) for each in totals))
    return max(refusals, key=lambda refusal: refusal.needed_bytes or refusal.needed, default=None)


def _check_limit(state: LiveState, tenant: Tenant, plan: AdmissionPlan) -> QuotaExceeded | None:
    needed, peak = [], 0
    for group, hit in zip(state.attention, plan.hits):
        claim = plan.claims[group.index] if plan.claims else None
        own = claim.firm + claim.claim if claim else hit.stop - hit.first
        if group.kind.evicts_interior:
            num_shared = 0 if claim else hit.end - hit.first - hit.num_idle - hit.num_on_host
        else:
            num_shared = hit.end - hit.num_idle - hit.num_on_host
            peak = max(peak, blocks_for(plan.prompt.length, group.size))  # after its last chunk
        needed.append(own - num_shared)
        peak = max(peak, own)
    return check_limit(state, tenant, needed, peak)


def _check_room(state: LiveState, plan: AdmissionPlan) -> OutOfBlocks | None:
    needed, headroom = [], plan.terms.headroom
    for space, groups in state.spaces.items():
        needed.append(num_taken(groups, plan) + (0 if space.has_states else headroom))
    if refusal := check_available(state, needed):
        num_idle = sum(
            plan.hits[index].num_idle for index in state.groups[refusal.group].space.groups
        )
        refusal = OutOfBlocks(
            refusal.needed - num_idle, max(0, refusal.available - num_idle), refusal.group
        )
    # In an arena each group gets the chunks for its headroom, or new blocks might anchor them.
    if not (plan.claims or state.ledger.reservations or (headroom and state.arenas)):
        return refusal
    needed = [
        _num_promised(state, groups, plan) + (0 if space.has_states else headroom)
        for space, groups in state.spaces.items()
    ]
    plan.promised = list(map(add, promised_blocks(state), needed))
    return tighter(refusal, check_room(state, needed))


def _num_promised(state: LiveState, groups: list[Group], plan: AdmissionPlan) -> int:
    num_new, firmly_held = 0, []
    for group in groups:
        hit, claim = plan.hits[group.index], plan.claims[group.index] if plan.claims else None
        if claim and group.kind.evicts_interior:
            num_new += claim.claim
        else:
            num_new += (claim.firm + claim.claim if claim else hit.stop) - hit.end
            firmly_held += hit.whole_blocks
    return num_new + num_not_firm(state, groups[0].space, firmly_held)
