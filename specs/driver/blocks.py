"""What the driver reads of the reference model's blocks and tree."""

from collections.abc import Sequence

from kvstate.model import Layout, ModelState, Phase, Tier, expected_hit
from kvstate.model.lookup import whole_block_hit
from kvstate.model.terms import TOKEN_BYTES
from specs.driver.labels import keyed
from specs.driver.shadow import Prompt


def ids(layout: Layout, group: int, tier: Tier = Tier.DEVICE) -> range:
    """Those that may be handed out."""
    sizes = layout.groups[group]
    if tier is Tier.HOST:
        return range(sizes.num_blocks, sizes.num_ids)
    return range(layout.reserved_blocks, sizes.num_blocks)


def space_of(layout: Layout, group: int) -> range:
    return range(len(layout.groups)) if layout.shared_blocks else range(group, group + 1)


def holders(model: ModelState, group: int, block: int) -> int:
    return int(model.groups[group].holders[block])


def phase(model: ModelState, group: int, block: int) -> Phase:
    return model.groups[group].phase[block]


def phases(model: ModelState, group: int, tier: Tier = Tier.DEVICE) -> list[Phase]:
    """Of each of `ids`. In an arena, of those in the group's own chunks."""
    own: Sequence[int] = ids(model.layout, group, tier)
    if per_chunk := model.layout.groups[group].per_chunk:
        own = [block for block in own if model.owners[block // per_chunk] == group]
    return list(map(model.groups[group].phase.__getitem__, own))


def num_available(model: ModelState, group: int) -> int:
    found = phases(model, group)
    return found.count(Phase.BLANK) + found.count(Phase.IDLE)


def num_cached_tokens(model: ModelState, group: int, block: int) -> int:
    position = model.groups[group].position_of[block]
    return 0 if position is None else len(model.groups[group].edge_of[position][1]) // TOKEN_BYTES


def hit_of(model: ModelState, prompt: Prompt, max_reuse: int | None = None) -> int:
    keys, media = keyed(prompt[0], prompt[2], model.layout.kv_lookahead)
    return expected_hit(model, keys, prompt[1], media, max_reuse=max_reuse)


def whole_blocks_of(model: ModelState, prompt: Prompt, hit: int) -> Sequence[list[int | None]]:
    """By attention group, the hit's whole blocks. Behind a window there may be none."""
    keys, media = keyed(prompt[0], prompt[2], model.layout.kv_lookahead)
    attention = model.groups[: model.layout.recurrent]
    paths = whole_block_hit(model.layout, attention, prompt[1], keys[: hit * TOKEN_BYTES], media)
    return [list(map(group.block_at.get, path)) for group, path in zip(model.groups, paths)]
