"""How many blocks a request needs. Arithmetic only: asking and allocating both use it.

Beams share the blocks that the prompt fills. Its partial block and all later ones are per beam.
With `kv_lookahead`, commits lag by `shift` tokens, and so do windows.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from kvstate.model.terms import check_count
from kvstate.state.kinds import GroupKind, Recurrent, blocks_for


@dataclass(frozen=True, slots=True)
class Budget:
    """How far a request may grow beyond its prompt. Give it to `admit` as `reserve`."""

    max_new_tokens: int = 0
    beam_width: int = 1
    draft_tokens: int = 0  # the most that one step of speculative decoding proposes
    extra_tokens: int = 0  # KV slots that some speculation methods need past the drafts

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "beam_width", "draft_tokens", "extra_tokens"):
            count = check_count(name, getattr(self, name), least=int(name == "beam_width"))
            object.__setattr__(self, name, count)  # a plain int, if it was numpy's

    @property
    def lookahead(self) -> int:
        """The tokens that each beam has past its last real one."""
        return self.draft_tokens + self.extra_tokens


def num_states(budget: Budget) -> int:
    """Each beam's recurrent state, and with drafts one more for each token of a step."""
    return budget.beam_width * (2 + budget.lookahead if budget.lookahead else 1)


def blocks_per_beam(prompt_length: int, added: int, size: int) -> int:
    return blocks_for(prompt_length % size + added, size)


def prefill_blocks(prompt_length: int, budget: Budget, size: int) -> int:
    """Blocks held with the whole prompt and the lookahead, before anything is committed."""
    per_beam = blocks_per_beam(prompt_length, budget.lookahead, size)
    return prompt_length // size + budget.beam_width * per_beam


def batch_blocks(prompt_lengths: Iterable[int], budget: Budget, size: int) -> int:
    return sum(prefill_blocks(length, budget, size) for length in prompt_lengths)


def decode_blocks(kind: GroupKind, prompt_length: int, budget: Budget, shift: int) -> int:
    """The most blocks held at any decode step, if each step is committed before the next."""
    size = kind.size
    num_shared = prompt_length // size

    def held(num_committed: int, length: int) -> int:
        first = kind.first_needed(max(0, num_committed - shift))
        per_beam = blocks_for(length, size) - max(first, num_shared)
        return max(0, num_shared - first) + budget.beam_width * per_beam

    if not budget.max_new_tokens:
        return held(prompt_length, prompt_length + budget.lookahead)
    # Use rises only at a step that opens a block, and each such step uses no less than the last.
    last = prompt_length + budget.max_new_tokens - 1
    opening = max(prompt_length, last - (last + budget.lookahead) % size)
    return max(held(step, step + 1 + budget.lookahead) for step in (prompt_length, opening))


def peak_blocks(kind: GroupKind, prompt_length: int, budget: Budget, shift: int) -> int:
    """The most blocks that the request holds at once, from admission to completion."""
    if isinstance(kind, Recurrent):
        return num_states(budget)
    decoding = decode_blocks(kind, prompt_length, budget, shift)
    return max(prefill_blocks(prompt_length, budget, kind.size), decoding)


def chunked_peak(kind: GroupKind, start: int, end: int, chunk: int, shift: int, ahead: int) -> int:
    """The most blocks held while tokens `[start, end)` are committed chunk by chunk.

    Each chunk has slots for `ahead` tokens more.
    """
    # Steps that begin at one offset within a block hold no fewer as time goes on.
    steps = range(start, end, chunk)[-kind.size - 1 :]
    return max(
        blocks_for(min(step + chunk, end) + ahead, kind.size)
        - kind.first_needed(max(start, step - shift))
        for step in steps
    )


def longest_prompt(num_blocks: int, budget: Budget, size: int) -> int:
    """The largest n such that `prefill_blocks` fits for every length from 1 to n."""

    def first_misfit(remainder: int) -> int:
        tails = budget.beam_width * blocks_per_beam(remainder, budget.lookahead, size)
        return (max(0, num_blocks - tails + 1) * size + remainder) or size

    # Within a block, use steps up at one remainder only; 1 stands in for the empty prompt.
    return min(map(first_misfit, {0, 1 % size, (1 - budget.lookahead) % size})) - 1
