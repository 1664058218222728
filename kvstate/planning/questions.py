"""The questions that a live cache and a replay of its log both answer, by the same code."""

from collections.abc import Callable, Iterable
from typing import TypeVar, TypeVarTuple

from kvstate.arguments import Tokens, check_length, check_lengths, check_list, pack_tokens
from kvstate.errors import InvalidArgument, InvalidTokens
from kvstate.model import Layout, Media, ReuseScope, Snapshot
from kvstate.model.terms import check_count
from kvstate.planning import capacity
from kvstate.planning.admission import PLAIN, AdmissionPlan, Terms, plan_admission, terms_of
from kvstate.planning.capacity import Budget
from kvstate.planning.hits import Lookup, find_hit, hit_in, prompt_in
from kvstate.planning.prompt import Prompt, prompt_of
from kvstate.planning.room import room_in_each_group
from kvstate.state import LiveState

Answer = TypeVar("Answer")
Arguments = TypeVarTuple("Arguments")


class CacheQuestions:
    def __init__(self, state: LiveState, max_tokens: int) -> None:
        self._state = state
        self._max_tokens = max_tokens

    @property
    def layout(self) -> Layout:
        """The sizes and rules that follow from the configuration."""
        return self._state.layout

    @property
    def num_available_blocks(self) -> int:
        """The blank and idle device blocks of all groups. Ids that groups share count once.

        Reservations are not taken off. With `memory_bytes`, it is what the attention groups could
        take beside the reservations if each took as many.
        """
        if self._state.arenas:
            return max(0, room_in_each_group(self._state)) * len(self._state.attention)
        return sum(space.num_available for space in self._state.spaces)

    @property
    def memory_bytes(self) -> int | None:
        """The present budget on the device, in whole chunks. It is `None` with `num_blocks`."""
        return next((arena.num_chunks * arena.chunk_bytes for arena in self._state.arenas), None)

    @property
    def num_cached_blocks(self) -> int:
        """The blocks in the tree, held or not, over all groups and tiers."""
        return sum(sum(group.tree.num_cached) for group in self._state.groups)

    def snapshot(self) -> Snapshot:
        """Return the tree and its holders as they are now. This takes a pass over the tree."""
        return self._read(self._state.snapshot)

    def match(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        max_reuse: int | None = None,
    ) -> int:
        """Return how many tokens `admit` would reuse, which is at most all but one."""
        prompt = self._prompt(tokens, scope, media, max_reuse)
        return self._read(find_hit, self._state, prompt, prompt.reusable).num_tokens

    def lookup(
        self,
        tokens: Tokens,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        max_reuse: int | None = None,
    ) -> Lookup:
        """Find the hit as `match` does, in a form that saves `can_admit` and `admit` that work.

        They take the result in place of all four of these arguments.
        """
        return self._read(Lookup, self._state, self._prompt(tokens, scope, media, max_reuse))

    def can_admit(
        self,
        tokens: Tokens | Lookup,
        scope: ReuseScope | None = None,
        *,
        media: Iterable[Media] = (),
        chunk_tokens: int | None = None,
        reserve: Budget | None = None,
        max_reuse: int | None = None,
        unnamed_tokens: int = 0,
        loaded_tokens: int = 0,
        headroom: int = 0,
        exact_chunk: bool = False,
    ) -> bool:
        """Return whether `admit` with these arguments would succeed.

        Like `can_append` and `available_tokens`, it first applies the deadlines that have passed.
        So all three count as commands, and belong on the thread that drives the manager.
        """
        request = self._request(tokens, scope, media, max_reuse)
        terms = terms_of(
            chunk_tokens, reserve, unnamed_tokens, loaded_tokens, headroom, exact_chunk
        )
        self._catch_up()
        return self._read(self._plan, request, terms).refusal is None

    def blocks_needed(
        self,
        prompt_length: int,
        *,
        max_new_tokens: int = 0,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
    ) -> tuple[int, ...]:
        """Return, for each group, the most blocks that such a request holds at once.

        This assumes that it reuses nothing, and that each of its steps is committed.
        """
        length = check_count("prompt_length", prompt_length, 1)
        budget = Budget(max_new_tokens, beam_width, draft_tokens, extra_tokens)
        groups, shift = self._state.groups, self._state.layout.kv_lookahead
        return tuple(capacity.peak_blocks(group.kind, length, budget, shift) for group in groups)

    def available_tokens(
        self,
        *,
        beam_width: int = 1,
        draft_tokens: int = 0,
        extra_tokens: int = 0,
        beside: Iterable[int] = (),
    ) -> int:
        """Return the largest n such that a new prompt of every length up to n fits now.

        `beside` lists the lengths of other such prompts that must fit at the same time.
        """
        budget, size = Budget(0, beam_width, draft_tokens, extra_tokens), self._state.size
        lengths = check_lengths(beside)
        taken = capacity.batch_blocks(lengths, budget, size)
        num_states = (len(lengths) + 1) * capacity.num_states(budget)
        self._catch_up()
        num_blocks = self._read(room_in_each_group, self._state, num_states) - taken
        longest = capacity.longest_prompt(num_blocks, budget, size)
        return max(0, min(longest, self._max_tokens - budget.lookahead))

    def _read(self, question: Callable[[*Arguments], Answer], *arguments: *Arguments) -> Answer:
        return question(*arguments)

    def _catch_up(self) -> None:
        """Before a question about room, a live cache applies the deadlines that have passed."""

    def _prompt(
        self,
        tokens: Tokens,
        scope: ReuseScope | None,
        media: Iterable[Media] = (),
        max_reuse: int | None = None,
    ) -> Prompt:
        packed = pack_tokens(tokens, self._max_tokens)
        return prompt_of(self._state.layout, packed, scope, media, max_reuse)

    def _request(
        self,
        tokens: Tokens | Lookup,
        scope: ReuseScope | None,
        media: Iterable[Media],
        max_reuse: int | None,
    ) -> Prompt | Lookup:
        if not isinstance(tokens, Lookup):
            packed = pack_tokens(tokens, self._max_tokens)
            return prompt_of(self._state.layout, packed, scope, media, max_reuse)
        has_media = media is not None and check_list("Media(start, end, digest)", media)
        if scope is not None or has_media or max_reuse is not None:
            raise InvalidArgument("a lookup has its own scope, media and max_reuse; leave them out")
        return tokens

    def _plan(self, request: Prompt | Lookup, terms: Terms) -> AdmissionPlan:
        state = self._state
        if isinstance(request, Prompt):
            prompt, hit = request, find_hit(state, request, request.reusable)
        else:
            prompt, hit = prompt_in(request, state), hit_in(request)
        if not prompt.tokens:
            raise InvalidTokens("a prompt needs at least one token")
        if terms is not PLAIN:
            check_count("loaded_tokens", terms.num_loaded, 0, prompt.num_keys)
            planned = terms.budget and terms.budget.max_new_tokens + terms.budget.lookahead
            check_length(prompt.length + max(planned or 0, terms.num_unnamed), self._max_tokens)
        return plan_admission(state, prompt, hit, terms)
