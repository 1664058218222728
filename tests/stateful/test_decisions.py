"""Choices that would be legal either way, and the paths that tiny caches do not take."""

from collections import Counter

from kvstate.model import Copied, Evicted, Moved, Phase, Released, Tier
from specs.fuzz import play
from specs.shrink import shrink
from tests.stateful.histories import history

THRESHOLDS = (
    "state.tree._FEW_BLOCKS",
    "state.tree._MOST_CHILDREN_SCANNED",
    "state.search._SHORT_BYTES",
    "manager.decoding._FIRST_CAPACITY",
    "router.projection._FEW_REMOVALS",
    "router.hashes._FEW_BLOCKS",
    "router.encoding._FEW_TOKEN_BYTES",
)


def test_the_code_for_long_runs_and_wide_nodes_keeps_every_check(monkeypatch):
    for name in THRESHOLDS:
        monkeypatch.setattr(f"kvstate.{name}", 1)
    for seed in range(100, 112):
        case, failure = play(seed, light=seed % 2)
        assert failure is None, f"{failure}\n{shrink(case, failure)}"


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
        let_go_at = {}
        for state, event in history(seed, 60, uses_lru):
            group = state.groups[event.group]
            if isinstance(event, (Released, Copied)):
                for block in event.blocks if isinstance(event, Released) else [event.source]:
                    let_go_at[event.group, group.position_of[block]] = event.number
            elif isinstance(event, (Evicted, Moved)) and event.reason == "pressure":
                victim = event.blocks[-1]
                tier = group.layout.tier_of(victim)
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
