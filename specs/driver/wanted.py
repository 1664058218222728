"""Which blocks the waiting requests want, worked out from the model."""

from collections.abc import Sequence
from typing import NamedTuple

from kvstate import Expectation
from kvstate.model import Event, Evicted, ModelState, Moved, Phase, Tier
from kvstate.model.quotas import competitors
from kvstate.model.terms import TOKEN_BYTES, media_by_block
from specs.driver import blocks
from specs.driver.labels import keyed
from specs.driver.shadow import Prompt


class Waiter(NamedTuple):
    prompt: Prompt
    rank: int
    handle: Expectation


def spared_by(model: ModelState, event: Event, waiting: Sequence[Waiter]) -> set[tuple[int, int]]:
    """If the event takes a wanted block off the device: the groups and positions of the idle ones
    that could have gone instead, since no waiting prompt shares even their first token.
    """
    if event.reason != "pressure" or not isinstance(event, Evicted | Moved):
        return set()
    if (event.tier is Tier.HOST) != isinstance(event, Moved):
        return set()
    taken = {model.groups[event.group].position_of[block] for block in event.blocks}
    if not any(taken & set(_used(model, event.group, waiter.prompt)) for waiter in waiting):
        return set()
    pool = next(pool for pool in competitors(model.layout) if event.group in pool)
    return {
        (index, position)
        for index in pool
        for position, block in model.groups[index].block_at.items()
        if block in blocks.ids(model.layout, index)
        and blocks.phase(model, index, block) is Phase.IDLE
        and not any(_meets(model, index, position, waiter.prompt) for waiter in waiting)
    }


def _path(model: ModelState, index: int, prompt: Prompt) -> tuple[bytes, list[int]]:
    """The prompt's keys, and its positions from the root on."""
    keys, media = keyed(prompt[0], prompt[2], model.layout.kv_lookahead)
    tree, size = model.groups[index].tree, model.layout.tokens_per_block
    root = tree.root(prompt[1])
    return keys, [root, *tree.follow(root, keys, media_by_block(media, size))]


def _used(model: ModelState, index: int, prompt: Prompt) -> list[int]:
    """The positions of the hit's whole blocks, or of its state."""
    hit, size = blocks.hit_of(model, prompt), model.layout.tokens_per_block
    first = model.layout.groups[index].first_needed_block(hit, size)
    if index == model.layout.recurrent:
        first = max(0, hit - 1) // size
    return _path(model, index, prompt)[1][1 + first : 1 + hit // size]


def _meets(model: ModelState, index: int, position: int, prompt: Prompt) -> bool:
    tree, (keys, path) = model.groups[index].tree, _path(model, index, prompt)
    if (parent := tree.one.parent[position]) not in path:
        return False
    return keys.startswith(tree.tokens_at(position)[:TOKEN_BYTES], path.index(parent) * tree.width)
