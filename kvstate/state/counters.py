"""Running totals of what the events have done."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import get_args

from kvstate.model import events as ev
from kvstate.model.terms import TOKEN_BYTES
from kvstate.state.kinds import blocks_for
from kvstate.state.run import Run

AGE_BOUNDS = (0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 21600.0, float("inf"))  # seconds
FOR_LACK_OF_ROOM = ("pressure", "partial")  # the reasons for which a removal is an eviction


@dataclass(slots=True)
class Counters:
    requests: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    offloaded_blocks: int = 0
    onboarded_blocks: int = 0
    evicted_blocks: int = 0  # those that left the cache for lack of room, from either tier
    eviction_age_sum: float = 0.0  # the seconds that evicted blocks had been idle, added up
    eviction_ages: dict[float, int] = field(default_factory=lambda: dict.fromkeys(AGE_BOUNDS, 0))
    """Evicted blocks by how long they had been idle, under each bucket's upper bound in seconds."""
    stateless_tokens: int = 0  # their KV matched, but no recurrent state was cached after them
    relocated_blocks: int = 0  # blocks that were moved within a tier, to empty a chunk
    store_saved_blocks: int = 0
    store_loaded_tokens: int = 0
    store_lost_blocks: int = 0  # those that were known to be in a store, and then found missing
    store_failures: dict[str, int] = field(  # by cause
        default_factory=lambda: dict.fromkeys(get_args(ev.StoreFault), 0)
    )

    def count_store_event(self, event: ev.StoreEvent, tokens_per_block: int) -> None:
        num_tokens = len(event.tokens) // TOKEN_BYTES - event.first_token
        match event:
            case ev.Saved():
                self.store_saved_blocks += blocks_for(num_tokens, tokens_per_block)
            case ev.Loaded():
                self.store_loaded_tokens += num_tokens
            case ev.Forgotten():
                self.store_lost_blocks += blocks_for(num_tokens, tokens_per_block)
            case ev.StoreFailed():
                self.store_failures[event.cause] += 1

    def count_eviction(self, num_blocks: int, now: float, run: Run) -> None:
        age = now - run.idle_since
        self.evicted_blocks += num_blocks
        self.eviction_age_sum += num_blocks * age
        self.eviction_ages[AGE_BOUNDS[bisect_left(AGE_BOUNDS, age)]] += num_blocks
