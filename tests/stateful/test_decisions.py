"""Choices that would be legal either way, so that no rule of the model judges them."""

from collections import Counter

from kvstate.model import (
    Admitted,
    Checkpointed,
    Copied,
    Evicted,
    Moved,
    Phase,
    Released,
    Relocated,
    Stored,
    Tier,
)
from tests.stateful.histories import history


def evictable(group, tier):
    """Idle blocks that nothing in their tier depends on."""
    in_tier = {p: b for p, b in group.block_at.items() if group.layout.tier_of(b) is tier}
    parents = {group.edge_of[p][0] for p in in_tier} if group.kind.needs_ancestors else ()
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


def test_in_an_arena_the_victim_is_the_worst_of_all_groups_wherever_it_lies():
    def wanted(driver):
        return uses_lru(driver) and driver.layout.arena and len(driver.layout.groups) > 1

    num_contested = 0
    for seed in range(30):
        let_go_at, passed, has_hit = {}, {}, None
        for state, event in history(seed, 50, wanted, hybrid=True):
            index = event.group
            if isinstance(event, Admitted):
                has_hit = event.sequence if event.num_reused_tokens else None
            elif isinstance(event, Stored):
                is_sparse = state.layout.sparse_windows and state.layout.groups[index].window
                passed |= {(index, b): is_sparse and not event.replaced for b in event.blocks}
            elif isinstance(event, (Released, Copied, Checkpointed)):
                field = "source" if isinstance(event, Copied) else "target"
                for block in (
                    event.blocks if isinstance(event, Released) else [getattr(event, field)]
                ):
                    let_go_at[index, block] = event.number
                    passed[index, block] = passed.get((index, block)) and event.reason == "window"
            elif isinstance(event, (Moved, Relocated)):
                for old, new in zip(event.blocks, event.targets):
                    for facts in (let_go_at, passed):
                        facts[index, new] = facts.get((index, old))
            is_victim = isinstance(event, (Evicted, Moved)) and event.reason == "pressure"
            if is_victim and (event.sequence or 0) != has_hit:  # a hit may be in its own way
                rank = {
                    (g, b): (group.retention[b][0], not passed[g, b], let_go_at[g, b])
                    for g, group in enumerate(state.groups)
                    for b in evictable(group, Tier.DEVICE)
                }
                if (victim := (index, event.blocks[-1])) in rank:
                    assert rank[victim] == min(rank.values()), event
                    num_contested += len({group for group, _ in rank}) > 1
    assert num_contested >= 20
