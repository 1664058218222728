"""Choices that would be legal either way, so that no rule of the model judges them."""

from collections import Counter

from kvstate.model import Admitted, Copied, Evicted, Moved, Phase, Released, Tier
from tests.stateful.histories import history


def evictable(group, tier):
    """Idle blocks that nothing in their tier depends on."""
    in_tier = {p: b for p, b in group.block_at.items() if group.layout.tier_of(b) is tier}
    parents = {group.edge_of[p][0] for p in in_tier} if group.layout.window is None else ()
    return [b for p, b in in_tier.items() if group.phase[b] is Phase.IDLE and p not in parents]


def uses_lru(driver):
    return driver.config.policy == "lru" and not driver.interior


def test_each_victim_has_the_lowest_priority_and_has_been_idle_longest():
    contested = Counter()
    for seed in range(50):
        let_go_at, partial_hits = {}, set()
        for state, event in history(seed, 60, uses_lru):
            group = state.groups[event.group]
            if isinstance(event, Admitted):
                if event.num_reused_tokens % state.layout.tokens_per_block:
                    partial_hits = {event.sequence}
            elif isinstance(event, (Released, Copied)):
                for block in event.blocks if isinstance(event, Released) else [event.source]:
                    let_go_at[event.group, group.position_of[block]] = event.number
            elif isinstance(event, (Evicted, Moved)) and event.reason == "pressure":
                victim = event.blocks[-1]
                tier = group.layout.tier_of(victim)
                if tier is Tier.DEVICE and event.sequence in partial_hits:
                    continue  # the partly matching block may have to make way for its own copy
                rank = {
                    block: (
                        group.retention[block][0],
                        let_go_at[event.group, group.position_of[block]],
                    )
                    for block in evictable(group, tier)
                }
                assert rank[victim] == min(rank.values()), event
                contested[tier] += len(set(rank.values())) > 1
    assert min(contested[Tier.DEVICE], contested[Tier.HOST]) >= 10
