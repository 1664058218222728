"""Planning an admission. One plan answers both "will it fit?" and "take the blocks"."""

from typing import NamedTuple

from msgspec import Struct

from kvstate.arguments import check_flag
from kvstate.errors import InvalidArgument, OutOfBlocks, RequestTooLarge
from kvstate.model.terms import check_count
from kvstate.planning import capacity
from kvstate.planning.capacity import Budget
from kvstate.planning.hits import GroupHit, Hit, group_hit
from kvstate.planning.prompt import Prompt
from kvstate.planning.room import check_room
from kvstate.state import LiveState
from kvstate.state.group import Group
from kvstate.state.kinds import blocks_for
from kvstate.state.space import BlockSpace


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
    num_blocks: int  # the length of each table
    hits: list[GroupHit]  # by group, as are the claims
    claims: list[Claim]
    refusal: OutOfBlocks | None = None


def plan_admission(state: LiveState, prompt: Prompt, hit: Hit, terms: Terms) -> AdmissionPlan:
    length = prompt.length
    resumes_at = hit.num_tokens if hit.num_tokens > terms.num_loaded else terms.num_loaded
    if terms.chunk is not None:
        least = resumes_at + state.layout.kv_lookahead
        end = hit.num_tokens + terms.chunk
        if not terms.exact:
            end = _end_of_first_chunk(state, prompt, hit, terms.chunk)
        length = min(length, max(least, end))
    num_blocks = -(-(length + terms.num_unnamed) // state.size)
    plan = AdmissionPlan(prompt, terms, hit, length, num_blocks, [], [])
    for group in state.groups:
        plan.hits.append(group_hit(group, hit, group.kind.first_needed(resumes_at)))
        if terms.budget is not None:
            plan.claims.append(_claim(group, plan, terms.budget, state.layout.kv_lookahead))
    for space, groups in state.spaces.items():
        problem = _check_room(state, space, groups, plan)
        if problem is not None or terms.chunk is not None:
            problem = _check_size(space, groups, plan) or problem
        if plan.refusal is None or isinstance(problem, RequestTooLarge):
            plan.refusal = problem
    return plan


def num_taken(groups: list[Group], plan: AdmissionPlan) -> int:
    """The available blocks that the plan uses up. Matched idle ones are about to be held."""
    count = 0
    for group in groups:
        hit = plan.hits[group.index]
        count += plan.num_blocks - hit.end + hit.num_on_host + hit.num_idle
    return count


def _end_of_first_chunk(state: LiveState, prompt: Prompt, hit: Hit, chunk: int) -> int:
    """A hit shifts the chunks. Where a window has no room for that, they stay as with no hit."""
    start, shift = hit.num_tokens, state.layout.kv_lookahead
    for space, groups in state.spaces.items() if state.moving_groups and start % chunk else ():
        peak = sum(
            capacity.chunked_peak(g.kind, start, prompt.length, chunk, shift) for g in groups
        )
        if peak > space.capacity:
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


def _check_size(
    space: BlockSpace, groups: list[Group], plan: AdmissionPlan
) -> RequestTooLarge | None:
    """Could the space serve the request if it held nothing else?"""
    now = in_the_end = 0
    for group in groups:
        if plan.claims:
            now += plan.claims[group.index].firm + plan.claims[group.index].claim
        else:
            now += plan.num_blocks - plan.hits[group.index].first
        if plan.terms.chunk is not None and not group.kind.evicts_interior:
            in_the_end += blocks_for(plan.prompt.length, group.size)
    if now > space.capacity or in_the_end > space.capacity:
        return RequestTooLarge(max(now, in_the_end), space.capacity, space.groups[0])
    return None


def _check_room(
    state: LiveState, space: BlockSpace, groups: list[Group], plan: AdmissionPlan
) -> OutOfBlocks | None:
    needed, available = num_taken(groups, plan) + plan.terms.headroom, space.num_available
    if needed > available:
        num_idle = sum(plan.hits[group.index].num_idle for group in groups)
        return OutOfBlocks(needed - num_idle, available - num_idle, space.groups[0])
    if not (plan.claims or state.ledger.reservations):
        return None
    num_new, firmly_held = plan.terms.headroom, []
    for group in groups:
        hit, claim = plan.hits[group.index], plan.claims[group.index] if plan.claims else None
        if claim and group.kind.evicts_interior:
            num_new += claim.claim
        else:
            num_new += (claim.firm + claim.claim if claim else plan.num_blocks) - hit.end
            firmly_held += hit.whole_blocks
    return check_room(state, space, num_new, firmly_held)
