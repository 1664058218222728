"""Where a hit on this prompt is likely to end, so that a state or a window is worth keeping."""

from collections.abc import Sequence
from math import lcm

from kvstate.model.terms import TOKEN_BYTES
from kvstate.planning.admission import AdmissionPlan
from kvstate.planning.prompt import Prompt
from kvstate.state import LiveState
from kvstate.state.policy import Stops
from kvstate.state.search import media_starts, walk


def choose_checkpoints(
    state: LiveState, plan: AdmissionPlan, boundaries: Sequence[int], alignment: int
) -> tuple[int, ...]:
    """The policies choose, from the fork, the end and the caller's boundaries."""
    prompt, step = plan.prompt, lcm(state.size, alignment)
    fork, end = _fork(state, prompt), max(0, min(prompt.num_keys, prompt.length - 1))
    stops = Stops(plan.hit.num_tokens, fork, end, tuple(boundaries), step)
    chosen = {at - at % step for policy in state.policies for at in policy.checkpoints(stops)}
    for item in reversed(prompt.key_media) if state.layout.whole_media else ():
        inside = {at for at in chosen if item.start < at < item.end}
        chosen = chosen - inside | {item.start - item.start % step for _ in inside}
    resumes_at = max(plan.hit.num_tokens, plan.terms.num_loaded - 1)
    return tuple(sorted(at for at in chosen if resumes_at < at <= prompt.num_keys))


def _fork(state: LiveState, prompt: Prompt) -> int:
    """Where the prompt leaves the tree that forgets least."""
    tree = min(state.attention, key=lambda group: group.kind.evicts_interior).tree
    if (root := tree.roots.get(prompt.scope)) is None:
        return 0
    starts, limit = media_starts(prompt.key_media, state.size), prompt.num_keys // state.size
    return walk(root, prompt.keys, limit, starts, state.size * TOKEN_BYTES)[1] * state.size
