"""Putting the layers over a cache's policies, when it first has a waiting request or a quota."""

from functools import partial

from kvstate.model.terms import Tier
from kvstate.planning.line import WaitingLine
from kvstate.policies.adaptive import Adaptive
from kvstate.policies.builtin import sibling_of
from kvstate.policies.floors import Floors, Occasion
from kvstate.policies.layer import Layer
from kvstate.policies.wanted import WantedLast
from kvstate.state import LiveState
from kvstate.state.policy import EvictionPolicy


def stack_layers(state: LiveState, occasion: Occasion) -> None:
    """Floors lie outside, since a flooding tenant's own queue must not break through them."""
    line = occasion.line
    for groups in state.rivals:
        policies = []
        for tier, policy in zip(Tier, groups[0].space.policies):
            while isinstance(policy, Layer):
                policy = policy.dissolve()
            runs = [r for g in groups for r in g.tree.runs.values() if r.offered and r.tier is tier]
            new_policy = partial(_shelf_policy, policy, state, line)
            if line is not None:
                policy = WantedLast(policy, runs, state, line)
            if state.tenants is not None and tier is Tier.DEVICE:
                indices = [group.index for group in groups]
                policy = Floors(policy, runs, indices, state.tenants, new_policy, occasion)
            policies.append(policy)
        for group in groups:
            group.space.policies = group.tree.policies = policies


def reconsider(state: LiveState, salt: str | None) -> None:
    """The tenant's quota has changed, so what was kept under the old one is judged anew."""
    for groups in state.rivals:
        if isinstance(floors := groups[0].space.policies[Tier.DEVICE], Floors):
            floors.give_back_all(salt)
        if isinstance(learner := groups[0].space.observer, Adaptive):
            tenant = state.tenants and state.tenants.by_salt.get(salt)
            learner.learn_apart(salt, max(tenant.floors[g.index] for g in groups) if tenant else 0)


def _shelf_policy(
    policy: EvictionPolicy, state: LiveState, line: WaitingLine | None, salt: str | None
) -> EvictionPolicy:
    sibling = sibling_of(policy.apart.get(salt, policy) if isinstance(policy, Adaptive) else policy)
    return sibling if line is None else WantedLast(sibling, (), state, line)
