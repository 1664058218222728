"""What all commands share."""

from array import array
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from kvstate.config import CacheConfig
from kvstate.manager.decoding import NextSlots
from kvstate.manager.journal import Journal, Pool
from kvstate.manager.sequence import Pin, Running
from kvstate.manager.stats import Counters
from kvstate.model import Admitted, Media, ReuseScope
from kvstate.model.events import Reason
from kvstate.model.terms import TOKEN_BYTES, GroupLayout, media_by_block
from kvstate.policies.builtin import BUILT_IN
from kvstate.policies.guard import GuardedPolicy
from kvstate.policies.lru import LeastRecentlyUsed
from kvstate.state import LiveState
from kvstate.state.policy import EvictionPolicy, PolicyFactory
from kvstate.state.tree import DEVICE

if TYPE_CHECKING:
    from kvstate.manager.reservations import Reservation


class Core:
    def __init__(
        self,
        config: CacheConfig,
        pool: Pool | None,
        policy: PolicyFactory | None,
        clock: Callable[[], float],
    ) -> None:
        def device_policy(group: GroupLayout) -> EvictionPolicy:
            if policy is None:
                return BUILT_IN[config.policy](group, config.tokens_per_block)
            return GuardedPolicy(policy(group, config.tokens_per_block), self._policy_failed)

        layout = config.layout
        policies = [(device_policy(group), LeastRecentlyUsed()) for group in layout.groups]
        self.config = config
        self.block_size = config.tokens_per_block
        self.block_bytes = config.tokens_per_block * TOKEN_BYTES
        self.state = LiveState(layout, policies)
        self.groups = self.state.groups
        self.windowed = [group for group in self.groups if group.layout.window is not None]
        # Plain LRU needs no hooks, so it is spared the cost of their arguments.
        self.learners = [
            (group, device)
            for group, (device, _) in zip(self.groups, policies, strict=True)
            if type(device) is not LeastRecentlyUsed
        ]
        self.journal = Journal(self.state, config.verify, pool, clock)
        self.running: dict[int, Running] = {}
        self.reservations: dict[Reservation, None] = {}  # a set with a stable order
        self.pins: dict[str, Pin] = {}
        self.has_deadlines = False  # whether any priority or pin was ever given a duration
        self.next_pin_deadline = inf  # no later than that of any pin
        self.next_slots = NextSlots(len(self.groups), self.block_size, config.max_tokens)
        self.counters = Counters()
        self._next_sequence = 0

    def new_sequence_id(self) -> int:
        self._next_sequence += 1
        return self._next_sequence

    def begin(
        self,
        kind: Reason,
        name: str | None,
        scope: ReuseScope,
        prompt: bytes,
        media: tuple[Media, ...],
        num_reused: int,
        storing: bool,
    ) -> Running:
        """Start a sequence that holds nothing yet. Without a name it is called by its number."""
        journal, number = self.journal, self.new_sequence_id()
        stamp = (self.state.last_event + 1, journal.now, name or str(number), number, kind)
        journal.emit(Admitted(*stamp, 0, DEVICE, scope, prompt, media, num_reused, storing))
        running = self.running[number] = Running(
            number,
            number,
            self.state.holders[number],
            prompt,
            array("I"),  # appends twice as fast as "i"
            self.block_size,
            len(prompt) // TOKEN_BYTES,
            num_reused,
            num_reused,
            media,
            media_by_block(media, self.block_size) if media else {},
        )
        return running

    def _policy_failed(self, policy: object, error: Exception) -> None:
        self.journal.note_failure(policy, error)
